# Two tensor ranks where they fit, and data ranks on the remaining GPUs.
tensor: 0
