"""Builds a rank's share of the model, and gives it its first weights."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import torch
from torch import nn

from megapos.layers.architecture import Architecture
from megapos.layers.init import reset_by_name, seeded
from megapos.models.bert import BERT
from megapos.models.gpt import GPT
from megapos.models.transformer import Transformer
from megapos.parallel.grid import Grid, Group
from megapos.parallel.shard import Shard, named_shards

from ..settings.config import Config, load_target
from ..settings.costs import stage_layers


def construct(config: Config, group: Group) -> nn.Module:
    """The whole model. Ours is on the meta device; a user's class may set its weights in any way it likes."""
    shape = Architecture(**{field.name: getattr(config.model, field.name) for field in fields(Architecture)})
    switches = {"sequence_parallel": config.parallel.sequence, "recompute": config.train.recompute}
    options: dict[str, Any] = {"group": group} | {name: True for name, on in switches.items() if on}
    if config.model._target_ is None:
        with torch.device("meta"):
            return (GPT if shape.kind == "gpt" else BERT)(shape, **options)
    with seeded(torch.device("cpu"), config.train.seed):
        model = load_target(config.model._target_)(shape, **options, **config.model.args)
    if config.parallel.pipeline > 1 and not isinstance(model, Transformer):
        raise ValueError(
            f"parallel.pipeline can cut only a subclass of GPT or BERT, not {config.model._target_}"
        )
    return model


def tied_names(model: nn.Module) -> set[str]:
    """The second and later names of parameters that have several."""
    return set(named_shards(model)) - set(dict(model.named_parameters()))


def keep_own_stage(model: nn.Module, config: Config, grid: Grid) -> None:
    if isinstance(model, BERT):
        model.pooler.requires_grad_(False)  # no loss reaches it, and weight decay would erase it
    if isinstance(model, Transformer):
        stage, last = grid.stage_index, grid.stage_count - 1
        # The lookup's few rows can be added to the head's gradient, with no table of zeros in between.
        meets_head = config.model.tied and grid.stage_count == 1 and config.model._target_ is None
        model.embeddings.tokens.sparse = meets_head and config.train.device == "cpu"
        model.keep_stage(stage_layers(config)[stage], first=stage == 0, last=stage == last)


@torch.no_grad()
def materialize(
    model: nn.Module,
    config: Config,
    device: torch.device,
    weights: Mapping[str, Any] | None,
    tied: set[str],
    finish: Callable[[nn.Module], None],
) -> None:
    """Put the model on the device a part at a time, with `weights` or else with initial ones.

    `finish` is given each part when it is ready, so that ZeRO-3 can partition it before the next is made.
    """
    shards = named_shards(model)
    ours = config.model._target_ is None
    for prefix, part in model.parts() if ours and isinstance(model, Transformer) else [("", model)]:
        # Not `to_empty`, which would wipe a weight that is tied to an earlier part's.
        part._apply(lambda t: torch.empty_like(t, device=device) if t.is_meta else t.to(device))
        if weights is None and ours:
            reset_by_name(part, config.train.seed, prefix)
        for name, tensor in part.state_dict(prefix=prefix and f"{prefix}.").items():
            if weights is not None and name not in tied:
                shard = shards.get(name, Shard(tuple(tensor.shape)))
                if name not in weights or tuple(weights[name].shape) != shard.shape:
                    raise ValueError(f"the saved weights have no {name} of shape {shard.shape}")
                tensor.copy_(shard.take(weights[name]))
        finish(part)


def compile_blocks(model: nn.Module) -> None:
    """Blocks are alike, so they share one graph. A model of another kind is compiled whole."""
    if not isinstance(model, Transformer):
        model.compile()
        return
    for block in model.blocks.values():
        block.compile(dynamic=False)
    if model.is_last_stage:  # on the CPU, the head's eager passes are the faster ones
        model.head.compiled = model.head.weight.is_cuda
