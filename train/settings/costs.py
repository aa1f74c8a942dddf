"""What a model costs, from its settings alone: parameters, arithmetic, and so where to cut a pipeline."""

from megapos.layers.architecture import Architecture

from .config import Config


def block_weights(shape: Architecture) -> int:
    """The elements of one block's matrices."""
    attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    return shape.hidden * (attention + (3 if shape.activation == "swiglu" else 2) * shape.mlp_hidden)


def block_flops(shape: Architecture) -> int:
    """Forward and backward operations of one block for one token. Causal attention counts half."""
    keys = shape.context // 2 if shape.kind == "gpt" else shape.context
    return 6 * block_weights(shape) + 12 * shape.heads * shape.head_dim * keys


def head_flops(config: Config) -> float:
    shape = config.model
    if shape.kind == "gpt":
        return 6 * shape.hidden * shape.vocab_size
    return 6 * shape.hidden * (shape.vocab_size + shape.hidden) * config.data.mask_rate


def token_flops(config: Config) -> float:
    """The operations that the model needs for one token. Recomputation does not count."""
    return config.model.layers * block_flops(config.model) + head_flops(config)


def stage_layers(config: Config) -> list[range]:
    """The blocks of each pipeline stage, so that the slowest stage is as fast as can be.

    The last stage starts out with the head's cost, and may end up with no block at all.
    """
    stages = config.parallel.pipeline
    head = head_flops(config) / block_flops(config.model)
    counts = [0] * stages
    for _ in range(config.model.layers):
        loads = [*counts[:-1], counts[-1] + head]
        counts[loads.index(min(loads))] += 1
    return [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(stages)]
