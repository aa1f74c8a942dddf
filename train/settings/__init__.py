"""The schema, Hydra, what a model costs and what the machine has."""
