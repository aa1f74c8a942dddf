# @package _global_
# GPT-2 124M: 10 billion tokens, half a million a step, with GPT-3's settings for this size.
defaults:
  - override /model: gpt2
  - override /data: gpt2_tokens

model:
  dropout: 0.0
optim: {lr: 6.0e-4, warmup: 700}
train: {steps: 19073, global_batch: 512, eval_every: 250}
checkpoint: {every: 1000}
