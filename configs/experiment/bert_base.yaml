# @package _global_
# BERT-base with the published batch, rate and length, on masked LM alone.
defaults:
  - override /model: bert_base
  - override /data: bert_tokens

optim: {lr: 1.0e-4, warmup: 10000, weight_decay: 0.01, betas: [0.9, 0.999], eps: 1.0e-6, schedule: linear, floor: 0.0}
train: {steps: 1000000, global_batch: 256, log_every: 100, eval_every: 5000}
checkpoint: {every: 10000}
