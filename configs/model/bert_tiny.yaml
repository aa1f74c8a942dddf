# BERT's design at a size for a CPU. Sinusoids give it a sense of position sooner than a learned table does.
kind: bert
layers: 2
post_norm: true
token_types: 2
init_std: 0.06
