# Pre-norm and rotary positions, with which a model this small starts to learn within a minute.
kind: bert
position: rotary
token_types: 2
init_std: 0.06
