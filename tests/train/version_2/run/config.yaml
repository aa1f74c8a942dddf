model:
  kind: gpt
  vocab_size: 258
  context: 8
  max_positions: 8
  layers: 1
  hidden: 8
  heads: 2
  kv_heads: 2
  head_dim: 4
  mlp_hidden: 32
  position: sinusoid
  position_base: 10000.0
  sinusoid_amplitude: 0.15
  norm: layer
  norm_eps: 1.0e-05
  post_norm: false
  qk_norm: false
  activation: gelu
  bias: true
  tied: true
  token_types: 0
  dropout: 0.1
  attention_dropout: 0.0
  init_std: 0.06
  embedding_std: 0.06
  zero_init: false
  init_from: null
  _target_: null
  args: {}
  parts: {}
  freeze: []
data:
  train: corpus.txt
  val: null
  val_fraction: null
  val_samples: null
  tokenizer: null
  end_of_text: null
  text_key: text
  isolate_documents: null
  mask_rate: 0.15
  cache_dir: cache
  format: null
  special_tokens: parse
  start_token: true
  token_dtype: null
optim:
  name: adamw
  lr: 0.006
  weight_decay: 0.1
  no_decay: []
  clip: 1.0
  warmup: 2
  schedule: cosine
  decay_share: 1.0
  floor: 0.1
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  momentum: 0.95
  adamw_lr_scale: 1.0
  embedding_lr_scale: 1.0
  _target_: null
  args: {}
parallel:
  tensor: 1
  data: 1
  pipeline: 1
  sequence: false
  zero: 0
train:
  steps: 4
  stop_at: 2
  global_batch: 4
  micro_batch: 4
  seed: 0
  device: cpu
  precision: fp32
  compile: false
  recompute: false
  log_every: 1
  eval_every: 400
  max_skipped: 50
  sample_tokens: 0
checkpoint:
  every: 400
  keep: 2
launch:
  timeout: 1800.0
  restarts: 0
  shared_memory: true
log:
  tensorboard: false
  wandb: null
  profile: 0
run_dir: null
