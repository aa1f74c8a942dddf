"""What a GPT or a BERT costs, from its settings alone: weights, arithmetic, and where to cut a pipeline."""

from megapos.layers.architecture import Architecture

from .config import Config

FLOPS_A_WEIGHT = 6  # for a token: a product and a sum, once in the forward pass and twice in the backward
LAYERS_AVERAGED = 1024  # so that an absurd `model.layers` is refused quickly


def block_weights(architecture: Architecture) -> int:
    """The elements of one block's matrices."""
    attention_width = 2 * (architecture.heads + architecture.kv_heads) * architecture.head_dim
    mlp_matrices = 3 if architecture.is_gated else 2
    return architecture.hidden * (attention_width + mlp_matrices * architecture.mlp_hidden)


def keys_seen(architecture: Architecture, layer: int) -> float:
    """How many keys a token of a full sample attends to in that layer, on average."""
    context = architecture.context
    window = min(architecture.window_of(layer) or context, context)
    on_one_side = window - window**2 / (2 * context)  # tokens near the sample's end have fewer
    return on_one_side if architecture.is_causal else 2 * on_one_side


def block_flops(architecture: Architecture) -> int:
    """Forward and backward operations for one token, in the average block."""
    layers = range(min(architecture.layers, LAYERS_AVERAGED))
    keys = sum(keys_seen(architecture, layer) for layer in layers) / len(layers)
    keys_and_values = 2 * keys * architecture.heads * architecture.head_dim
    return round(FLOPS_A_WEIGHT * (block_weights(architecture) + keys_and_values))


def predicted_share(config: Config) -> float:
    """The share of the tokens that reach the head."""
    if config.model.labels:
        return 1 / config.model.context
    return 1 if config.model.is_causal else config.data.mask_rate


def head_flops(config: Config) -> float:
    """The same for the head. A BERT's has a square matrix before its outputs."""
    model = config.model
    outputs = len(model.labels) or model.vocab_size
    rows = outputs if model.is_causal else outputs + model.hidden
    return FLOPS_A_WEIGHT * model.hidden * rows * predicted_share(config)


def token_flops(config: Config) -> float:
    """The operations that the model needs for one token. Activation checkpointing does not count."""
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
