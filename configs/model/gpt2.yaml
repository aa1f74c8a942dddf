# GPT-2 124M as published, but with attention dropout off. The vocabulary is the tokenizer's.
layers: 12
hidden: 768
heads: 12
context: 1024
position: learned
activation: gelu_tanh
dropout: 0.1
