"""Builds the model that a config names, cuts out a rank's pipeline stage, and compiles it."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megapos.layers.architecture import Architecture
from megapos.layers.head import VocabParallelHead
from megapos.layers.named_draws import named_draws, works_on_meta
from megapos.models.contract import Pipelined, pipeline_obstacle, takes_keyword
from megapos.optim.patterns import matching_parameters
from megapos.parallel.grid import Grid, Group
from megapos.tasks.registry import task_for

from ..settings.config import Config, load_target
from ..settings.costs import stage_layers
from .description import Description, find_blocks


def model_class(config: Config) -> Any:
    if config.model._target_:
        return load_target(config.model._target_)
    return task_for(config.task, config.model).model_class(config.model)


def _optional_keywords(config: Config) -> dict[str, tuple[str, Any]]:
    """The constructor's keywords that this run needs, with the setting that asks for each, and its value."""
    parts = {
        name: partial(load_target(part["_target_"]), **part.get("args", {}))
        for name, part in config.model.parts.items()
    }
    keywords = {
        "sequence_parallel": ("parallel.sequence", config.parallel.sequence),
        "recompute": ("train.recompute", config.train.recompute),
        "parts": ("model.parts", parts),
    }
    return {keyword: (setting, value) for keyword, (setting, value) in keywords.items() if value}


def layout_obstacle(config: Config) -> str | None:
    """Why the model's class cannot be trained with these settings, or None if it can."""
    cls = model_class(config)
    name = config.model._target_ or cls.__name__
    if config.parallel.pipeline > 1 and (obstacle := pipeline_obstacle(cls)):
        return f"a pipeline cannot cut {name}: {obstacle}; use parallel.pipeline=1"
    for keyword, (setting, _) in _optional_keywords(config).items():
        if not takes_keyword(cls, keyword):
            return f"{setting} needs a model that takes `{keyword}=`, and {name} does not; leave it off"
    return None


def construct(config: Config, group: Group, *, on_meta: bool = False) -> nn.Module:
    """The whole model, with what `model.freeze` names frozen.

    A class that `works_on_meta` takes no memory yet. Any other may set its weights in any way it likes, so
    it is built on the host. `on_meta` builds every class without memory, for those who need only its shapes.
    """
    if obstacle := layout_obstacle(config):
        raise ValueError(obstacle)
    cls, settings = model_class(config), config.model
    architecture = Architecture(
        **{field.name: getattr(settings, field.name) for field in fields(Architecture)}
    )
    options = {keyword: value for keyword, (_, value) in _optional_keywords(config).items()}
    with (
        nullcontext() if on_meta else named_draws(config.train.seed),
        torch.device("meta" if on_meta or works_on_meta(cls) else "cpu"),
    ):
        model = cls(architecture, group=group, **options, **settings.args)

    untrained = model.untrained_parameters() if hasattr(model, "untrained_parameters") else []
    for parameter in [*untrained, *matching_parameters(model, settings.freeze, "model.freeze")]:
        parameter.requires_grad_(False)
    if settings.freeze and not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(f"model.freeze={settings.freeze} leaves nothing to train; narrow it")
    return model


def keep_own_stage(
    model: nn.Module, descriptions: Mapping[str, Description], config: Config, grid: Grid
) -> list[Description]:
    """Drop what belongs to other pipeline stages. Returns what is left, in the order of the forward pass.

    Several stages may hold one parameter, such as a tied table. They list those in the same order.
    """
    if grid.stage_count == 1:
        return [descriptions[name] for name, _ in model.named_parameters()]
    index, is_last = grid.stage_index, grid.stage_index == grid.stage_count - 1
    cast(Pipelined, model).keep_stage(stage_layers(config)[index], first=index == 0, last=is_last)
    kept = [descriptions[name] for name, _ in model.named_parameters()]
    names_by_stage = _by_stage({description.name for description in kept}, grid)

    holders = {
        description: tuple(stage for stage, names in enumerate(names_by_stage) if description.name in names)
        for description in descriptions.values()
    }
    if lost := [description.name for description, stages in holders.items() if not stages]:
        raise ValueError(f"no pipeline stage keeps {lost[0]}; use parallel.pipeline=1")
    for stages in sorted({stages for stages in holders.values() if len(stages) > 1}):
        grid.across_stages(stages)  # all ranks must make each group, and in one order
    alone = [description for description in kept if len(holders[description]) == 1]
    shared = [
        replace(one, stages=stages) for one, stages in holders.items() if len(stages) > 1 and index in stages
    ]
    return [*alone, *shared] if is_last else [*shared, *alone]


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    buffers = dict(model.named_buffers(remove_duplicate=False))
    return {name: buffers[name] for name in model.state_dict(keep_vars=True) if name in buffers}


def buffers_to_write(model: nn.Module, grid: Grid) -> set[str]:
    """The names of those that this stage puts into a checkpoint. Of several holders, the last one does."""
    own = set(saved_buffers(model))
    return own.difference(*_by_stage(own, grid)[grid.stage_index + 1 :]) if grid.stage_count > 1 else own


def _by_stage(value: Any, grid: Grid) -> list[Any]:
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, value)
    return everyones[:: grid.stage.size()]


def compile_blocks(model: nn.Module, config: Config) -> None:
    """Blocks are alike, so they share one graph. Their hooks, which gather weights, stay outside it."""
    for module in model.modules():
        if isinstance(module, VocabParallelHead) and config.train.device == "cuda":
            module.compiled = True  # on the CPU, the head's eager passes are the faster ones
    blocks = find_blocks(model).values()
    for block in blocks:
        block.forward = torch.compile(block.forward, dynamic=False)
    if not blocks:
        model.compile()
