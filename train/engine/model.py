"""Builds a rank's share of the model, and moves its first weights into the buckets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from megapos.layers.architecture import Architecture
from megapos.layers.embedding import VocabParallelEmbedding
from megapos.layers.init import reset_by_name, seeded
from megapos.models.bert import BERT
from megapos.models.gpt import GPT
from megapos.models.transformer import Transformer
from megapos.parallel.grid import Grid, Group
from megapos.parallel.shard import GroupModule

from ..settings.config import Config, load_target
from ..settings.costs import stage_layers
from .buckets import Bucket, Piece
from .description import Description, find_blocks


def construct(config: Config, group: Group) -> nn.Module:
    """The whole model. Ours is on the meta device; a user's class may set its weights in any way it likes."""
    shape = Architecture(**{field.name: getattr(config.model, field.name) for field in fields(Architecture)})
    switches = {"sequence_parallel": config.parallel.sequence, "recompute": config.train.recompute}
    options: dict[str, Any] = {"group": group} | {name: True for name, on in switches.items() if on}
    model: nn.Module
    if config.model._target_ is None:
        with torch.device("meta"):
            model = (GPT if shape.kind == "gpt" else BERT)(shape, **options)
    else:
        with seeded(torch.device("cpu"), config.train.seed):
            model = load_target(config.model._target_)(shape, **options, **config.model.args)
    if config.parallel.pipeline > 1 and not isinstance(model, Transformer):
        raise ValueError(
            f"parallel.pipeline can cut only a subclass of GPT or BERT, not {config.model._target_}"
        )
    if isinstance(model, BERT):
        model.pooler.requires_grad_(False)  # no loss reaches it, and weight decay would erase it
    return model


def keep_own_stage(
    model: nn.Module, descriptions: Mapping[str, Description], config: Config, grid: Grid
) -> set[str]:
    """Drop what belongs to other pipeline stages. Returns the parameters that both ends still hold."""
    if not isinstance(model, Transformer):
        return set()
    stage, last = grid.stage_index, grid.stage_count - 1
    model.keep_stage(stage_layers(config)[stage], first=stage == 0, last=stage == last)
    kept = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    shared = [descriptions[name] for name in sorted(kept) if not kept.issuperset(descriptions[name].names)]
    for description in shared:
        if not description.is_token_table or stage not in (0, last):
            raise ValueError(
                f"{' and '.join(description.names)} are one parameter, but "
                f"parallel.pipeline={grid.stage_count} puts them on different stages; only the token table "
                "can be shared, so use parallel.pipeline=1"
            )
    return {description.name for description in shared}


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    buffers = dict(model.named_buffers(remove_duplicate=False))
    return {name: buffers[name] for name in model.state_dict(keep_vars=True) if name in buffers}


@torch.no_grad()
def materialize(
    model: nn.Module,
    buckets: Sequence[Bucket],
    weights: Mapping[str, Any] | None,
    seed: int,
    device: torch.device,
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
    for prefix, module in _children_first(model, ""):
        is_blank = any(parameter.is_meta for parameter in module.parameters(recurse=False))
        # Not `to_empty`, which would wipe a weight that is tied to an earlier module's.
        module._apply(lambda t: torch.empty_like(t, device=device) if t.is_meta else t.to(device))
        if is_blank and weights is None:
            reset_by_name(module, seed, prefix)
        for name, parameter in module.named_parameters(prefix, recurse=False):
            piece, view = places[name]
            if piece not in parameters:
                _fill_master(piece, parameter, weights)
                parameter.data, parameters[piece] = view, parameter
        if isinstance(module, GroupModule):
            module.sums_partial_gradients = False
        if isinstance(module, VocabParallelEmbedding):  # the residual stream stays in fp32
            module.output_dtype = places[f"{prefix}.weight".lstrip(".")][0].bucket.master.dtype
    for name, buffer in saved_buffers(model).items() if weights is not None else ():
        buffer.copy_(_stored(weights, name, tuple(buffer.shape))[...])
    return parameters


def _children_first(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield from _children_first(child, f"{prefix}.{name}" if prefix else name)
    yield prefix, module


def _fill_master(piece: Piece, parameter: Tensor, weights: Mapping[str, Any] | None) -> None:
    master, shard, span = piece.in_kept(piece.bucket.master), piece.description.shard, piece.span
    if weights is None:
        values = parameter.flatten()[span.start : span.stop]
    else:
        values = shard.take_span(_stored(weights, piece.description.name, shard.shape), span)
    master.copy_(values.view_as(master))


def _stored(weights: Mapping[str, Any] | None, name: str, shape: tuple[int, ...]) -> Any:
    if weights is None or name not in weights or tuple(weights[name].shape) != shape:
        raise ValueError(f"the saved weights have no {name} of shape {shape}")
    return weights[name]


def compile_blocks(model: nn.Module, config: Config) -> None:
    """Blocks are alike, so they share one graph. Their hooks, which gather weights, stay outside it."""
    if isinstance(model, Transformer):
        blocks = list(model.blocks.values())
        if model.is_last_stage:  # on the CPU, the head's eager passes are the faster ones
            model.head.compiled = config.train.device == "cuda"
    else:
        blocks = list(find_blocks(model).values()) if config.parallel.zero == 3 else []
        if not blocks:
            model.compile()
    for block in blocks:
        block.forward = torch.compile(block.forward, dynamic=False)
