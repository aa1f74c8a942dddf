# GPT-2's size with what learns faster: see docs/performance.md. It goes well with optim=muon.
layers: 12
hidden: 768
heads: 12
context: 1024
position: rotary
norm: rms
qk_norm: true
activation: swiglu
bias: false
tied: false
embedding_std: 0.2
zero_init: true
