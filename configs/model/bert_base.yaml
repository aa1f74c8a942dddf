# BERT-base as published, but with attention dropout off. The vocabulary is the tokenizer's.
kind: bert
layers: 12
hidden: 768
heads: 12
context: 512
position: learned
post_norm: true
norm_eps: 1.0e-12
token_types: 2
dropout: 0.1
