"""Weight-decay groups, gradient clipping, Muon and the learning-rate schedule."""
