# Inherits all of megapos's config, and swaps one part of each block.
defaults:
  - megapos
  - _self_

model:
  parts:
    mlp:
      _target_: mixture.Mixture
      args: {experts: 4, balance: 0.01}
train:
  steps: 200
