"""Moves a model's first weights, drawn or loaded, into the buckets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megapos.layers.embedding import VocabParallelEmbedding
from megapos.layers.named_draws import children_first, fill_blank
from megapos.models.base import is_adapter
from megapos.parallel.shard import GroupModule

from .buckets import Bucket, Piece
from .description import Description
from .model import saved_buffers

LISTED = 12  # names in one note


@torch.no_grad()
def materialize(
    model: nn.Module, buckets: Sequence[Bucket], weights: Mapping[str, Any], seed: int, device: torch.device
) -> dict[Piece, nn.Parameter]:
    """Fill the masters, from `weights` or with initial ones, and make each parameter a view of its bucket.

    It goes a module at a time, so that the device never holds more than one module's extra weights.
    """
    places = {
        name: (piece, view)
        for bucket in buckets
        for piece, view in zip(bucket.pieces, bucket.views, strict=True)
        for name in piece.description.names
    }
    parameters: dict[Piece, nn.Parameter] = {}
    for prefix, module in children_first(model):
        own = [places[name][0] for name, _ in module.named_parameters(prefix, recurse=False)]
        has_fresh = any(piece.description.loaded_from is None for piece in own)
        fill_blank(module, prefix, device, seed if has_fresh else None)
        for name, parameter in module.named_parameters(prefix, recurse=False):
            piece, view = places[name]
            if piece not in parameters:
                _fill_master(piece, parameter, weights)
                parameter.data, parameters[piece] = view, parameter
        if isinstance(module, GroupModule):
            module.sums_partial_gradients = False
        if isinstance(module, VocabParallelEmbedding):  # the residual stream stays in fp32
            module.output_dtype = own[0].bucket.master.dtype
    for name, buffer in saved_buffers(model).items():
        if name in weights:
            buffer.copy_(_stored(weights, name, tuple(buffer.shape))[...])
    return parameters


def _fill_master(piece: Piece, parameter: Tensor, weights: Mapping[str, Any]) -> None:
    master, shard, span = piece.in_kept(piece.bucket.master), piece.description.shard, piece.span
    if piece.description.loaded_from is None:
        values = parameter.flatten()[span.start : span.stop]
    else:
        values = shard.take_span(_stored(weights, piece.description.loaded_from, shard.shape), span)
    master.copy_(values.view_as(master))


def _stored(weights: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> Any:
    if (found := tuple(weights[name].shape)) != shape:
        raise ValueError(
            f"{name} has shape {shape}, but {found} in the saved weights; rename it to start it fresh"
        )
    return weights[name]


def require_in_buckets(parameters: Mapping[Piece, nn.Parameter]) -> None:
    """A parameter whose `.data` was replaced would never see an update again."""
    with torch._C.DisableTorchFunctionSubclass():  # under ZeRO-3, looking at it would count as a use
        for piece, parameter in parameters.items():
            if parameter.untyped_storage() is not piece.bucket.weights.untyped_storage():
                raise ValueError(
                    f"the model assigns to the `.data` of {piece.description.name}, which cuts it off "
                    "from the optimizer; compute with a changed copy as in `self.scale.clamp(max=5)`"
                )


def require_complete(
    model: nn.Module, descriptions: Mapping[str, Description], weights: Mapping[str, Any]
) -> None:
    """A run that is resumed must be the same model."""
    fresh, unused = _mismatch(model, descriptions, weights)
    if fresh or unused:
        problem = f"has no {_listed(fresh)}" if fresh else f"has {_listed(unused)}, which the model lacks"
        raise ValueError(
            f"the checkpoint {problem}; restore the model's class, or use a new run_dir with model.init_from"
        )


def source_notes(
    model: nn.Module, descriptions: Mapping[str, Description], weights: Mapping[str, Any]
) -> Iterator[str]:
    """Sentences on how the model differs from `model.init_from`."""
    if all(description.loaded_from is None for description in descriptions.values()):
        raise ValueError(
            f"the model has none of the weights of model.init_from, such as {next(iter(weights))}; "
            f"its own have names such as {next(iter(descriptions))}"
        )
    fresh, unused = _mismatch(model, descriptions, weights)
    if fresh := [name for name in fresh if not is_adapter(name)]:
        yield f"New, and so not loaded but freshly initialised: {', '.join(fresh)}"
    if unused:
        yield f"In model.init_from but not in this model: {_listed(unused)}"


def _mismatch(
    model: nn.Module, descriptions: Mapping[str, Description], weights: Mapping[str, Any]
) -> tuple[list[str], list[str]]:
    """The names that only the model has, and those that only the weights have."""
    buffers = saved_buffers(model)
    fresh = [name for name, one in descriptions.items() if one.loaded_from is None and name == one.name]
    fresh += [name for name in buffers if name not in weights]
    return fresh, [name for name in weights if name not in descriptions and name not in buffers]


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:LISTED]) + (f" and {len(names) - LISTED} more" if len(names) > LISTED else "")
