# @package _global_
# Fine-tunes a model from the hub, which brings its own architecture and tokenizer.
model: {init_from: openai-community/gpt2, context: 256, dropout: 0.1}
optim: {lr: 5.0e-5, warmup: 20, weight_decay: 0.01}
train: {steps: 500, global_batch: 16, eval_every: 100}
