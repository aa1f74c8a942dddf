# @package _global_
# A 1.3B GPT: 26 billion tokens, a million a step.
defaults:
  - override /model: gpt2
  - override /data: gpt2_tokens

model: {layers: 24, hidden: 2048, heads: 16, context: 2048, position: rotary, dropout: 0.0}
optim: {lr: 2.0e-4, warmup: 375}
train: {steps: 25000, global_batch: 512, eval_every: 500}
checkpoint: {every: 1000}
