# Inherits all of megapos's config, and plugs in a model and an optimizer.
defaults:
  - megapos
  - _self_

model:
  _target_: mixer.Mixer
  args: {window: 4}
optim:
  _target_: torch.optim.RMSprop
  args: {alpha: 0.95}
train:
  steps: 200
