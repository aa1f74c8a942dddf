"""Tensor-parallel layers, and the pieces of a transformer built from them."""
