"""Builds the model that a config names, and compiles it."""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megapos.layers.architecture import Architecture
from megapos.layers.head import VocabParallelHead
from megapos.layers.named_draws import named_draws, works_on_meta
from megapos.models.contract import pipeline_obstacle, takes_keyword
from megapos.models.lora import add_lora
from megapos.optim.patterns import matching_parameters
from megapos.parallel.grid import Group
from megapos.tasks.registry import task_for

from ..settings.config import Config, load_target
from .description import find_blocks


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


def construct(
    config: Config, group: Group, *, on_meta: bool = False, base: Collection[str] | None = None
) -> nn.Module:
    """The whole model, with its adapters, and with what `model.freeze` names frozen.

    A class that `works_on_meta` takes no memory yet. Any other may set its weights in any way it likes, so
    it is built on the host. `on_meta` builds every class without memory, for those who need only its shapes.
    `base` names the weights that LoRA freezes, and by default all.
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

    if config.lora.rank:
        _add_adapters(model, config, base)
    untrained = model.untrained_parameters() if hasattr(model, "untrained_parameters") else []
    for parameter in [*untrained, *matching_parameters(model, settings.freeze, "model.freeze")]:
        parameter.requires_grad_(False)
    if settings.freeze and not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(f"model.freeze={settings.freeze} leaves nothing to train; narrow it")
    return model


def _add_adapters(model: nn.Module, config: Config, base: Collection[str] | None) -> None:
    """They are blank, to be drawn by name. What the base lacks trains beside them, as does a task's head."""
    lora, head = config.lora, task_for(config.task, config.model).head_modules
    new = [
        parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
        and (name.partition(".")[0] in head or (base is not None and name not in base))
    ]
    add_lora(model, lora.rank, lora.alpha, lora.targets, device="meta")
    for parameter in [*new, *matching_parameters(model, lora.train, "lora.train")]:
        parameter.requires_grad_(True)


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    buffers = dict(model.named_buffers(remove_duplicate=False))
    return {name: buffers[name] for name in model.state_dict(keep_vars=True) if name in buffers}


def compile_blocks(model: nn.Module, config: Config) -> None:
    """Blocks are alike, so they share one graph. Their hooks, which gather weights, stay outside it."""
    for module in model.modules():
        if isinstance(module, VocabParallelHead) and config.train.device == "cuda":
            module.compiled = True  # on the CPU, the head's eager passes are the faster ones
    blocks = find_blocks(model).values()
    # With None, the second length that a block sees gives it a graph for all lengths.
    dynamic = None if task_for(config.task, config.model).runs_end_to_end else False
    for block in blocks:
        block.forward = torch.compile(block.forward, dynamic=dynamic)
    if not blocks:
        model.compile()
