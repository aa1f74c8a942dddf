# @package _global_
# The quickest way to a low loss on a small corpus, on two CPU cores. See docs/performance.md.
defaults:
  - override /model: gpt_modern
  - override /optim: muon

data: {val_fraction: 0.1}
model:
  layers: 2
  hidden: 96
  heads: 3
  mlp_hidden: 192
  activation: relu2  # about as good as SwiGLU, and quicker without compiling
  context: 64
  position_base: 30.0  # wavelengths to suit the short context
  init_std: 0.05
parallel: {tensor: 1, data: 2}
optim: {lr: 0.05, momentum: 0.88, adamw_lr_scale: 0.16, weight_decay: 0.02}
train: {steps: 230, global_batch: 24, device: cpu, eval_every: 0, sample_tokens: 0}
log: {tensorboard: false}
