# @package _global_
# What `speedrun` is compared with: GPT-2's design and AdamW, at the sizes and rates of nanoGPT's CPU recipe.
defaults:
  - override /model: gpt2

data: {val_fraction: 0.1}
model: {layers: 4, hidden: 128, heads: 4, context: 64, bias: false, activation: gelu, dropout: 0.0}
parallel: {tensor: 1, data: 2}
optim: {lr: 1.0e-3, warmup: 100, betas: [0.9, 0.99]}
train: {steps: 2000, global_batch: 12, device: cpu, eval_every: 0, sample_tokens: 0}
log: {tensorboard: false}
