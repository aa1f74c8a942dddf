"""Makes sure that a user's constructor builds the same model on every number of tensor ranks.

A constructor that calls `nn.init.normal_(layer.weight)` on a sharded layer sees only a shard. Every rank
would draw the same values for it, and one process would draw others. So such a class is built a second time,
whole, and each rank keeps its share of that.

A plain parameter or buffer counts as replicated. One that is sized for a rank's own heads is refused.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from megapos.layers.init import is_as_drawn
from megapos.parallel.shard import named_shards

from ..settings.config import Config
from .model import construct, saved_buffers


def match_one_process(model: nn.Module, config: Config, loaded: Collection[str]) -> None:
    """All ranks call it. `loaded` names the parameters whose initial values do not matter."""
    if all(parameter.is_meta for parameter in model.parameters()):
        return  # no constructor of the user's has run
    alone = dist.new_subgroups(group_size=1)[0]
    shards = named_shards(model)
    fresh = {name: p for name, p in model.named_parameters() if name not in loaded and not p.is_meta}
    is_changed = any(shards[name].size > 1 and not is_as_drawn(p) for name, p in fresh.items())
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, is_changed)
    whole = None
    if not any(everyones):
        with suppress(Exception):  # the constructor may need real values
            whole = construct(config, alone, on_meta=True)
    if whole is None:
        whole = construct(config, alone)
    _require_same_shapes(model, whole)
    if any(everyones):
        _copy_values(model, whole, fresh)


def _require_same_shapes(model: nn.Module, whole: nn.Module) -> None:
    def shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
        buffers = {name: tuple(buffer.shape) for name, buffer in saved_buffers(module).items()}
        return {name: shard.shape for name, shard in named_shards(module).items()} | buffers

    ours, theirs = shapes(model), shapes(whole)
    if different := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        name = different[0]
        raise ValueError(
            f"{name} has shape {ours.get(name)} on a tensor rank and {theirs.get(name)} in one process, but "
            "only megapos's layers can be split. Keep it whole and slice it where it is used, or register a "
            "buffer with persistent=False, or use parallel.tensor=1"
        )


@torch.no_grad()
def _copy_values(model: nn.Module, whole: nn.Module, fresh: Mapping[str, nn.Parameter]) -> None:
    shards, buffers = named_shards(model), dict(whole.named_buffers())
    for name, parameter in fresh.items():
        parameter.copy_(shards[name].take(whole.get_parameter(name)))
    for name, buffer in model.named_buffers():  # a random one may have been drawn after those shards
        if not buffer.is_meta and name in buffers and buffers[name].shape == buffer.shape:
            buffer.copy_(buffers[name])
