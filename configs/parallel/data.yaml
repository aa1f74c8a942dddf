# Data ranks alone, sharing the optimizer: the fastest layout while the model fits one GPU.
tensor: 1
pipeline: 1
zero: 1
