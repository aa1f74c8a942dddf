"""Describes each parameter once. Buckets, optimizers, checkpoints and the planner all read this."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import nn

from megapos.optim.decay import weight_decay_groups
from megapos.optim.hidden import hidden_matrices, token_table
from megapos.parallel.shard import GroupModule, Shard, parameter_shards

from ..settings.config import Config

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, eq=False)
class Description:
    """One parameter of the whole model.

    Attributes:
        names: a tied parameter has several. Checkpoints use the first.
        dtype: the type in which the forward pass gets it.
        block: the index of the one block that holds it, or None.
        is_partial: it is replicated, and its layer says that each tensor rank computes only a part of its
            gradient. `partial_gradients.py` finds the same for all other parameters.
        may_see_slices: it is in a block and in no part, so under sequence parallelism it sees some tokens.
        loaded_from: its name in the weights that the run starts from, or None if it starts fresh.
        is_borrowed: it is frozen, and checkpoints leave it to the base that it was loaded from.
        stages: the pipeline stages that hold it, if there are several.
    """

    names: tuple[str, ...]
    shard: Shard
    dtype: torch.dtype
    block: int | None
    trains: bool
    decays: bool
    takes_muon: bool
    is_token_table: bool
    is_partial: bool
    may_see_slices: bool
    loaded_from: str | None
    is_borrowed: bool
    stages: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return self.names[0]


def describe(
    model: nn.Module,
    config: Config,
    weights: Collection[str] = (),
    optimizer_state: Collection[str] = (),
    base: Collection[str] = (),
) -> dict[str, Description]:
    """The description under each of a parameter's names. The model must not be cut into stages yet.

    Args:
        weights, optimizer_state: the names of the saved tensors that the run starts from.
        base: those of the weights that need not be saved again while they are frozen.
    """
    modules, shards = list(model.modules()), parameter_shards(model)
    layers = [module for module in modules if isinstance(module, GroupModule)]
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)

    groups = weight_decay_groups(model, 1.0, exclude=config.optim.no_decay)
    decayed = {parameter for group in groups if group["weight_decay"] for parameter in group["params"]}
    for_muon = _for_muon(model, config, optimizer_state) if config.optim.name == "muon" else set()
    table = token_table(model, config.model.vocab_size)
    partial = {parameter for layer in layers for parameter in layer.partial_parameters()}
    borrowed = {p for p, aliases in names.items() if aliases[0] in base and not p.requires_grad}
    narrow = {p for p in _can_have_16_bits(layers) if p.requires_grad or p in borrowed}
    in_parts = {p for one in modules if getattr(one, "sees_all_tokens", False) for p in one.parameters()}
    prefixes = [f"{name}." for name in find_blocks(model)]

    def only_block(aliases: list[str]) -> int | None:
        holders = (i for i, prefix in enumerate(prefixes) if all(name.startswith(prefix) for name in aliases))
        return next(holders, None)

    found = {}
    for parameter, aliases in names.items():
        description = Description(
            names=tuple(aliases),
            shard=shards[parameter],
            dtype=DTYPES[config.train.precision] if parameter in narrow else parameter.dtype,
            block=only_block(aliases),
            trains=parameter.requires_grad,
            decays=parameter in decayed,
            takes_muon=parameter in for_muon,
            is_token_table=parameter is table,
            is_partial=parameter in partial,
            may_see_slices=only_block(aliases) is not None and parameter not in in_parts,
            loaded_from=next((name for name in aliases if name in weights), None),
            is_borrowed=parameter in borrowed,
        )
        found.update(dict.fromkeys(aliases, description))
    return found


def _for_muon(model: nn.Module, config: Config, optimizer_state: Collection[str]) -> set[nn.Parameter]:
    """A run that is resumed leaves each parameter with the optimizer that has its state."""
    if optimizer_state:
        matrices = [(name, p) for name, p in model.named_parameters() if p.dim() == 2]
        return {parameter for name, parameter in matrices if f"{name}/momentum" in optimizer_state}
    if not (chosen := hidden_matrices(model, config.model.vocab_size)):
        raise ValueError(f"{type(model).__name__} trains no hidden matrix for optim=muon; use optim=adamw")
    return set(chosen)


def _can_have_16_bits(layers: list[GroupModule]) -> set[nn.Parameter]:
    """The matrices of megapos's layers, which work with weights of any type.

    Vectors are too small to matter. Another module might count on fp32, so it is left to autocast. `max_norm`
    changes a table in place, which its master would miss. The exact values must be kept somewhere: a trained
    matrix has a master, and a borrowed one has its base.
    """
    matrices = {
        parameter
        for layer in layers
        for name, parameter in layer.named_parameters(recurse=False)
        if name in layer.shards and parameter.dim() > 1
    }
    renormalized = {layer.weight for layer in layers if getattr(layer, "max_norm", None) is not None}
    return {p for p in matrices if p.dtype == torch.float32 and p not in renormalized}


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The members of the model's list `blocks`, or else of its largest list. Lists inside are opened too."""
    lists = nn.ModuleList | nn.ModuleDict

    def members(prefix: str, container: nn.Module) -> dict[str, nn.Module]:
        found: dict[str, nn.Module] = {}
        for key, child in container.named_children():
            name = f"{prefix}.{key}" if prefix else key
            found |= members(name, child) if isinstance(child, lists) else {name: child}
        return found

    containers = [pair for pair in model.named_modules() if isinstance(pair[1], lists | nn.Sequential)]
    named = [pair for pair in containers if pair[0] == "blocks"]
    largest = max(
        named or containers, key=lambda pair: sum(p.numel() for p in pair[1].parameters()), default=None
    )
    return {} if largest is None else members(*largest)
