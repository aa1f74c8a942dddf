"""The Hydra config tree."""
