"""Cuts a model into pipeline stages, and finds what several of them hold."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from torch import nn

from megapos.models.contract import Pipelined
from megapos.parallel.grid import Grid

from ..settings.config import Config
from ..settings.costs import stage_layers
from .description import Description
from .model import saved_buffers


def keep_own_stage(
    model: nn.Module, descriptions: Mapping[str, Description], config: Config, grid: Grid
) -> tuple[list[Description], set[str]]:
    """Drop what belongs to other stages.

    Returns:
        The parameters that are left, in the order of the forward pass. Stages that hold the same ones, such
        as a tied table, list those in the same order.
        The names of the buffers that this stage puts into a checkpoint. Of several holders, the last does.
    """
    index, count = grid.stage_index, grid.stage_count
    stages = [model if stage == index else _skeleton(model) for stage in range(count)]
    for stage, layers in enumerate(stage_layers(config)) if count > 1 else ():
        cast(Pipelined, stages[stage]).keep_stage(layers, first=stage == 0, last=stage == count - 1)

    held = [dict.fromkeys(descriptions[name] for name, _ in stage.named_parameters()) for stage in stages]
    holders = {
        description: tuple(stage for stage in range(count) if description in held[stage])
        for description in descriptions.values()
    }
    if lost := [description.name for description, holding in holders.items() if not holding]:
        raise ValueError(f"no pipeline stage keeps {lost[0]}; use parallel.pipeline=1")
    shared = [replace(one, stages=holding) for one, holding in holders.items() if len(holding) > 1]
    for description in shared:
        grid.across_stages(description.stages)  # all ranks must make each group, and in one order

    alone = [description for description in held[index] if len(holders[description]) == 1]
    shared = [description for description in shared if index in description.stages]
    buffers = set(saved_buffers(model)).difference(*map(saved_buffers, stages[index + 1 :]))
    return [*alone, *shared] if index == count - 1 else [*shared, *alone], buffers


def _skeleton(module: nn.Module) -> nn.Module:
    """A copy of the tree of modules that shares their tensors, so that it can be cut at no cost."""
    copy = object.__new__(type(module))
    children = {name: None if child is None else _skeleton(child) for name, child in module._modules.items()}
    vars(copy).update(
        vars(module), _modules=children, _parameters=dict(module._parameters), _buffers=dict(module._buffers)
    )
    return copy
