"""Between the pieces that ranks hold and the full tensors that a checkpoint has."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megapos.parallel.exchange import Exchange

from .update import Update
from .zero import Piece

LOSS_SCALE = ("loss_scale", "clean_steps")


def full_tensors(
    model: nn.Module, pieces: Sequence[Piece], update: Update
) -> Iterator[tuple[str, str, Tensor]]:
    """Yield each tensor on exactly one rank of the job. A parameter's optimizer state is named `NAME/KEY`."""
    scattered = [("model", piece.name, piece, piece.owned(piece.held)) for piece in pieces]
    buffers = dict(model.named_buffers(remove_duplicate=False))
    whole = [("model", name, buffers[name]) for name in model.state_dict() if name in buffers]
    for optimizer, members in update.assignments:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for weight, piece in zip(weights, members, strict=True):
            for key, value in optimizer.state.get(weight, {}).items():
                name = f"{piece.name}/{key}"
                if isinstance(value, Tensor) and value.shape == weight.shape:
                    scattered.append(("optimizer", name, piece, value))
                elif isinstance(value, Tensor) and (not value.dim() or dist.get_world_size() == 1):
                    whole += [("optimizer", name, value)] * piece.primary
                elif value is not None:
                    raise ValueError(
                        f"{type(optimizer).__name__} cannot be saved: its state {key!r} is neither a scalar "
                        "tensor nor shaped like its parameter; use an elementwise optimizer"
                    )
    if update.is_scaled and update.grid.stage_index == 0:
        whole += [("optimizer", name, getattr(update, name)) for name in LOSS_SCALE]

    # The last stage's copy of a tied weight has no owner in its stage.
    owned = torch.tensor([piece.primary for _, _, piece, _ in scattered], device=update.device).int()
    dist.all_reduce(owned, group=update.grid.stage)
    scattered = [entry for entry, count in zip(scattered, owned.tolist(), strict=True) if count]
    shards, spans = [entry[2].shard for entry in scattered], [entry[2].span for entry in scattered]
    exchange = Exchange(shards, spans, update.grid.stage, update.device)
    for index, full in exchange.gather([entry[3] for entry in scattered]):
        yield *scattered[index][:2], full.to("cpu", copy=True)
    if update.grid.stage.rank() == 0:
        yield from ((kind, name, tensor.to("cpu", copy=True)) for kind, name, tensor in whole)


def load_optimizer(update: Update, tensors: Mapping[str, Any]) -> None:
    """Give each rank its pieces of the saved optimizer state, without communication."""
    saved: dict[str, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        parameter, _, key = name.rpartition("/")
        saved.setdefault(parameter, {})[key] = tensor
    for optimizer, members in update.assignments:
        states = {
            index: {key: _own_part(tensor, piece) for key, tensor in saved.get(piece.name, {}).items()}
            for index, piece in enumerate(members)
        }
        optimizer.load_state_dict({**optimizer.state_dict(), "state": {i: s for i, s in states.items() if s}})
    for name in LOSS_SCALE:
        if update.is_scaled and name in tensors:
            getattr(update, name).copy_(tensors[name][...])


def _own_part(stored: Any, piece: Piece) -> Tensor:
    if stored.shape != piece.shard.shape:
        return stored[...].clone()
    own = piece.shard.take(stored).flatten()[piece.span.start : piece.span.stop]
    return own.view_as(piece.owned(piece.held)).to(piece.held.device, copy=True)
