# One process.
tensor: 1
data: 1
