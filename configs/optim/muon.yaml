# Muon for the hidden matrices and AdamW for the rest, at a flat rate that then falls linearly to zero.
name: muon
lr: 0.02
adamw_lr_scale: 0.15
embedding_lr_scale: 8
betas: [0.8, 0.95]
weight_decay: 0.01
warmup: 0
schedule: linear
decay_share: 0.6
floor: 0.0
