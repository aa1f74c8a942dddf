"""Between the pieces that ranks hold and the full tensors that a checkpoint has."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from megapos.parallel.exchange import Exchange
from megapos.parallel.grid import Grid
from megapos.parallel.shard import Shard

from .buckets import Bucket, Piece
from .model import saved_buffers
from .update import Update

LOSS_SCALE = ("loss_scale", "clean_steps")


def full_tensors(
    model: nn.Module, pieces: Sequence[Piece], buffers: Collection[str], update: Update
) -> Iterator[tuple[str, str, Tensor]]:
    """Yield each tensor on exactly one rank of the job. A parameter's optimizer state is named `NAME/KEY`."""
    grid = update.grid
    scattered = [
        ("model", piece.description.name, piece, piece.in_kept(piece.bucket.master).float())
        for piece in pieces
        if _is_saved_here(piece) and not piece.description.is_borrowed
    ]
    whole = [("model", name, buffer) for name, buffer in saved_buffers(model).items() if name in buffers]
    for optimizer, members in update.assignments:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        scalars = _scalar_keys(
            (p.description.shard, optimizer.state.get(w, {})) for w, p in zip(weights, members, strict=True)
        )
        for weight, piece in zip(weights, members, strict=True):
            for key, value in optimizer.state.get(weight, {}).items() if _is_saved_here(piece) else ():
                name = f"{piece.description.name}/{key}"
                if isinstance(value, Tensor) and value.shape == weight.shape and key not in scalars:
                    scattered.append(("optimizer", name, piece, value))
                elif isinstance(value, Tensor) and (not value.dim() or dist.get_world_size() == 1):
                    whole.append(("optimizer", name, value))
                elif value is not None:
                    raise ValueError(
                        f"{type(optimizer).__name__} cannot be saved: its state {key!r} is neither a scalar "
                        "tensor nor shaped like its parameter; use an elementwise optimizer"
                    )
    if update.is_scaled and grid.stage_index == 0:
        whole += [("optimizer", name, getattr(update, name)) for name in LOSS_SCALE]

    for index, full in _gathered([(piece, held) for _, _, piece, held in scattered], grid):
        yield *scattered[index][:2], full
    if grid.stage.rank() == 0:
        yield from ((kind, name, tensor.to("cpu", copy=True)) for kind, name, tensor in whole)


def full_gradients(sums: Mapping[Bucket, Tensor], grid: Grid) -> Iterator[tuple[str, Tensor]]:
    """Yield each parameter's summed gradient on exactly one rank of the job."""
    held = [(p, p.in_kept(sums[bucket])) for bucket in sums for p in bucket.pieces if _is_saved_here(p)]
    return ((held[index][0].description.name, full) for index, full in _gathered(held, grid))


def _scalar_keys(states: Iterable[tuple[Shard, Mapping[str, Any]]]) -> set[str]:
    """The entries of an optimizer's state that are one number. A scalar parameter's shapes do not tell."""
    entries = (entry for shard, state in states if shard.shape for entry in state.items())
    return {"step", *(key for key, value in entries if getattr(value, "shape", None) == ())}


def _is_saved_here(piece: Piece) -> bool:
    """Of several pipeline stages that hold it, the first one saves it."""
    stages = piece.description.stages
    return not stages or stages[0] == piece.bucket.grid.stage_index


def _gathered(held: Sequence[tuple[Piece, Tensor]], grid: Grid) -> Iterator[tuple[int, Tensor]]:
    """The indices and the full tensors, on the host, that fall to this rank of the stage."""
    exchange = Exchange([p.description.shard for p, _ in held], [p.holdings() for p, _ in held], grid.stage)
    for index, full in exchange.gather([tensor for _, tensor in held]):
        yield index, full.to("cpu", copy=True)


def load_optimizer(update: Update, tensors: Mapping[str, Any]) -> None:
    """Give each rank its pieces of the saved optimizer state. It reads no more, and sends nothing."""
    saved: dict[str, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        parameter, _, key = name.rpartition("/")
        saved.setdefault(parameter, {})[key] = tensor
    for optimizer, members in update.assignments:
        scalars = _scalar_keys((p.description.shard, saved.get(p.description.name, {})) for p in members)
        states = {
            index: {
                key: _own_part(stored, piece, key in scalars)
                for key, stored in saved[piece.description.name].items()
            }
            for index, piece in enumerate(members)
            if piece.description.name in saved
        }
        optimizer.load_state_dict({**optimizer.state_dict(), "state": states})
    for name in LOSS_SCALE:
        if update.is_scaled and name in tensors:
            getattr(update, name).copy_(tensors[name][...])


def _own_part(stored: Any, piece: Piece, is_scalar: bool) -> Tensor:
    shard, master = piece.description.shard, piece.in_kept(piece.bucket.master)
    if stored.shape != shard.shape or is_scalar:
        return stored[...].clone()
    return shard.take_span(stored, piece.span).view_as(master).to(master.device, copy=True)
