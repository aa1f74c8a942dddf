# GPT-2 355M.
defaults:
  - gpt2
  - _self_

layers: 24
hidden: 1024
heads: 16
