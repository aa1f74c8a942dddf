# On GPUs, the fastest layout that fits. On CPU, two tensor ranks where the heads allow it.
tensor: 0
