# @package _global_
# The quickest way to a low loss on a small corpus, on a CPU. See docs/performance.md.
defaults:
  - override /model: gpt_modern
  - override /optim: muon

data: {val_fraction: 0.1}
model: {layers: 4, hidden: 128, heads: 4, context: 64, embedding_std: 1.0}
parallel: {tensor: 1}
optim: {lr: 0.03, momentum: 0.9, adamw_lr_scale: 0.27, embedding_lr_scale: 12, weight_decay: 0.0}
train: {steps: 150, global_batch: 24, eval_every: 0, sample_tokens: 0}
log: {tensorboard: false}
