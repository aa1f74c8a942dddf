"""Between the pieces that ranks hold and the full tensors that a checkpoint has."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from megapos.parallel.exchange import Exchange

from .buckets import Piece
from .model import saved_buffers
from .update import Update

LOSS_SCALE = ("loss_scale", "clean_steps")


def full_tensors(
    model: nn.Module, pieces: Sequence[Piece], update: Update
) -> Iterator[tuple[str, str, Tensor]]:
    """Yield each tensor on exactly one rank of the job. A parameter's optimizer state is named `NAME/KEY`."""
    grid = update.grid

    def is_saved_here(piece: Piece) -> bool:
        return not (piece.bucket.kind.at_both_ends and grid.stage_index > 0)

    scattered = [
        ("model", piece.description.name, piece, piece.in_kept(piece.bucket.master).float())
        for piece in filter(is_saved_here, pieces)
    ]
    whole = [("model", name, buffer) for name, buffer in saved_buffers(model).items()]
    for optimizer, members in update.assignments:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for weight, piece in zip(weights, members, strict=True):
            for key, value in optimizer.state.get(weight, {}).items() if is_saved_here(piece) else ():
                name = f"{piece.description.name}/{key}"
                if isinstance(value, Tensor) and value.shape == weight.shape and key != "step":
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

    owners = [piece for _, _, piece, _ in scattered]
    exchange = Exchange([p.description.shard for p in owners], [p.holdings() for p in owners], grid.stage)
    for index, full in exchange.gather([held for _, _, _, held in scattered]):
        yield *scattered[index][:2], full.to("cpu", copy=True)
    if grid.stage.rank() == 0:
        yield from ((kind, name, tensor.to("cpu", copy=True)) for kind, name, tensor in whole)


def load_optimizer(update: Update, tensors: Mapping[str, Any]) -> None:
    """Give each rank its pieces of the saved optimizer state. It reads no more, and sends nothing."""
    saved: dict[str, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        parameter, _, key = name.rpartition("/")
        saved.setdefault(parameter, {})[key] = tensor
    for optimizer, members in update.assignments:
        states = {
            index: {
                key: _own_part(key, stored, piece) for key, stored in saved[piece.description.name].items()
            }
            for index, piece in enumerate(members)
            if piece.description.name in saved
        }
        optimizer.load_state_dict({**optimizer.state_dict(), "state": states})
    for name in LOSS_SCALE:
        if update.is_scaled and name in tensors:
            getattr(update, name).copy_(tensors[name][...])


def _own_part(key: str, stored: Any, piece: Piece) -> Tensor:
    shard, master = piece.description.shard, piece.in_kept(piece.bucket.master)
    if stored.shape != shard.shape or key == "step":  # a parameter may be a scalar, as `step` is
        return stored[...].clone()
    return shard.take_span(stored, piece.span).view_as(master).to(master.device, copy=True)
