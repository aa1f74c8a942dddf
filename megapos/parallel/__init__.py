"""Process groups, differentiable collectives and shard descriptions."""
