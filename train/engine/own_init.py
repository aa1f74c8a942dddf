"""Makes the initial weights that a class sets itself the same on every number of tensor ranks.

A constructor that calls `nn.init.normal_(layer.weight)` on a sharded layer sees only a shard. Every rank
would draw the same values for it, and one process would draw others. So such a class is built a second time,
whole, and each rank keeps its share of that.
"""

from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from megapos.layers.init import is_as_drawn
from megapos.parallel.shard import named_shards

from ..settings.config import Config
from .model import construct


@torch.no_grad()
def redo_changed_shards(model: nn.Module, config: Config, loaded: Collection[str]) -> None:
    """All ranks call it. `loaded` names the parameters whose initial values do not matter."""
    shards, own = named_shards(model), dict(model.named_parameters())
    fresh = {name: p for name, p in own.items() if name not in loaded and not p.is_meta}
    is_changed = any(shards[name].size > 1 and not is_as_drawn(p) for name, p in fresh.items())
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, is_changed)
    if not any(everyones):
        return
    whole = construct(config, dist.new_subgroups(group_size=1)[0])
    values, buffers = dict(whole.named_parameters()), dict(whole.named_buffers())
    for name, parameter in fresh.items():
        if name not in values or values[name].shape != shards[name].shape:
            raise ValueError(
                f"{name} has another shape in one process; split it with megapos's layers, or use "
                "parallel.tensor=1"
            )
        parameter.copy_(shards[name].take(values[name]))
    for name, buffer in model.named_buffers():  # a random one may have been drawn after those shards
        if not buffer.is_meta and name in buffers and buffers[name].shape == buffer.shape:
            buffer.copy_(buffers[name])
