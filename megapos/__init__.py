"""Model-parallel layers and models."""
