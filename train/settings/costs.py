"""What a model costs, from its settings alone: parameters, arithmetic, and so where to cut a pipeline."""

from megapos.layers.architecture import Architecture

from .config import Config

LAYERS_AVERAGED = 1024  # so that an absurd `model.layers` is refused quickly


def block_weights(shape: Architecture) -> int:
    """The elements of one block's matrices."""
    attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    return shape.hidden * (attention + (3 if shape.is_gated else 2) * shape.mlp_hidden)


def keys_seen(architecture: Architecture, layer: int) -> float:
    """How many keys a token of a full sample attends to in that layer, on average."""
    context = architecture.context
    window = min(architecture.window_of(layer) or context, context)
    on_one_side = window - window**2 / (2 * context)  # tokens near the sample's end have fewer
    return on_one_side if architecture.kind == "gpt" else 2 * on_one_side


def block_flops(architecture: Architecture) -> int:
    """Forward and backward operations for one token, in the average block."""
    layers = range(min(architecture.layers, LAYERS_AVERAGED))
    keys = sum(keys_seen(architecture, layer) for layer in layers) / len(layers)
    return 6 * block_weights(architecture) + round(12 * architecture.heads * architecture.head_dim * keys)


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
