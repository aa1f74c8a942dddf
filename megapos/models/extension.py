"""Gives a trained model a longer context, other rotary positions, new tokens or another head."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from megapos.layers.architecture import TRAINING_SETTINGS, Architecture
from megapos.models.classifier import modules_from_language_model
from megapos.models.stacked import Stacked

SIZES = ("vocab_size", "max_positions")
BASES = ("position_base", "window_position_base")
SCALING = (
    "rotary_scaling",
    "rotary_factor",
    "rotary_original_positions",
    "rotary_slow_turns",
    "rotary_fast_turns",
    "rotary_amplitude",
)
CHANGEABLE = (*SIZES, *BASES, *SCALING, "labels", "mean_pooling")
"""The settings in which a model may differ from the one whose weights it starts from."""

TOKEN_TABLES = ("embeddings.tokens.weight", "head.weight", "head.bias")
POSITION_TABLE = "embeddings.positions.weight"
ROWS_AT_A_TIME = 4096


def extended(trained: Architecture, changes: Mapping[str, Any]) -> Architecture:
    """A completed architecture with new values for `context` and any of `CHANGEABLE`.

    A longer context brings as many positions. A new kind of rotary scaling stretches the positions that the
    model had without scaling over those that it has now, unless `changes` says otherwise.

    >>> trained = Architecture(vocab_size=9, position="rotary", context=64).completed()
    >>> longer = extended(trained, {"context": 256, "rotary_scaling": "yarn"})
    >>> longer.max_positions, longer.rotary_original_positions, longer.rotary_factor
    (256, 64, 4.0)
    """
    for name, value in changes.items():
        old = getattr(trained, name)
        if name in SIZES and value < old:
            raise ValueError(
                f"model.{name}={value} contradicts the trained model, which has {old}; it can only grow"
            )
        if name in BASES and value != old and trained.position != "rotary":
            raise ValueError(
                f"model.{name}={value} contradicts the trained model, whose positions are "
                f"{trained.position} and not rotary; leave it unset"
            )
    derived: dict[str, Any] = {"max_positions": max(trained.max_positions, changes.get("context", 0))}
    if (scaling := changes.get("rotary_scaling", trained.rotary_scaling)) != trained.rotary_scaling:
        derived |= {name: getattr(Architecture, name) for name in SCALING}
        if scaling != "none":
            derived["rotary_original_positions"] = trained.rotary_original_positions or trained.max_positions
    return replace(trained, **derived | dict(changes)).completed()


def is_extension(architecture: Architecture, of: Architecture) -> bool:
    """Whether a model of the first architecture can have started from the weights of the second."""
    may_differ = {*CHANGEABLE, *TRAINING_SETTINGS, "sinusoid_amplitude"}
    fixed = [field.name for field in fields(Architecture) if field.name not in may_differ]
    has_shrunk = any(getattr(architecture, name) < getattr(of, name) for name in SIZES)
    return not has_shrunk and all(getattr(architecture, name) == getattr(of, name) for name in fixed)


def extended_tensors(
    tensors: Mapping[str, Any], trained: Architecture, architecture: Architecture
) -> Mapping[str, Any]:
    """The full tensors of a `trained` model, with the rows that `architecture` adds to its tables.

    The old rows stay, so the old tokens keep their logits at the old positions. Nothing is drawn at random.

    - A new token gets the mean row. Its logit is then the mean logit, and it takes almost no probability from
      the others. A row of zeros could take all of it, since a model's logits may all lie far below zero.
    - New positions repeat the learned ones, so that neighbours relate to each other as they did.
    - With other labels, the old head is left out, and the caller must start the new one fresh.
    """
    tensors = dict(tensors)
    if architecture.labels != trained.labels:
        left_out = {"classifier"}
        if architecture.labels:
            left_out |= {"head", "transform", "pooler"}.difference(modules_from_language_model(architecture))
        tensors = {name: tensor for name, tensor in tensors.items() if name.partition(".")[0] not in left_out}
    if new_tokens := architecture.vocab_size - trained.vocab_size:
        for name in tensors.keys() & TOKEN_TABLES:
            mean = _mean_row(tensors[name])
            tensors[name] = Stacked([tensors[name], mean.expand(new_tokens, *mean.shape)])
    if architecture.max_positions > trained.max_positions and POSITION_TABLE in tensors:
        table = tensors[POSITION_TABLE][...]
        positions = torch.arange(trained.max_positions, architecture.max_positions, device=table.device)
        repeated = table[trained.position_offset + positions % trained.max_positions]
        tensors[POSITION_TABLE] = Stacked([table, repeated])
    return tensors


def _mean_row(table: Any) -> Tensor:
    """It is summed in float64, so that the number of a rank's threads does not change it."""
    rows = table.shape[0]
    chunks = (table[start : min(start + ROWS_AT_A_TIME, rows)] for start in range(0, rows, ROWS_AT_A_TIME))
    total = torch.stack([chunk.sum(0, dtype=torch.float64) for chunk in chunks]).sum(0)
    return (total / rows).float()
