# @package _global_
# The README's picture: one fp32 experiment with dropout, to be run on several layouts.
model: {dropout: 0.1}
parallel: {tensor: 1}
train: {steps: 300, precision: fp32, device: cpu, log_every: 5, eval_every: 100, sample_tokens: 0}
