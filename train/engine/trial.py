"""Forward passes before the first step, which show how a model uses its parameters, and change nothing."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megapos.models.loss import Loss, Totals
from megapos.parallel.grid import Grid

from .buckets import Piece
from .partial_gradients import LayoutError, is_partial, trace

Pass = Callable[[], tuple[Tensor | None, Loss]]
"""Runs a pipeline stage on a batch. Returns the next stage's input, if any, and its share of the loss."""


@contextmanager
def without_effect(model: nn.Module, training: bool) -> Iterator[None]:
    """Set the model's mode, and afterwards put back that and its buffers, such as running statistics."""
    states = [(module, module.training, dict(module._buffers)) for module in model.modules()]
    values = {buffer: buffer.clone() for buffer in model.buffers()}
    model.train(training)
    yield
    for module, mode, buffers in states:
        module.training = mode
        module._buffers.update(buffers)
    for buffer, value in values.items():
        buffer.detach().copy_(value)


def find_partial_gradients(
    run: Pass, parameters: Mapping[Piece, nn.Parameter], grid: Grid, sequence_parallel: bool
) -> set[Piece]:
    """The replicated parameters whose gradients the tensor ranks must sum. All of a stage's ranks call it."""
    with torch.enable_grad():  # through `checkpoint`, the graph is made but no activation is kept
        stream, loss = checkpoint(run, use_reentrant=False, preserve_rng_state=False)
    totals = Totals(loss.total.device)
    totals.add(loss)
    roots = [(stream, sequence_parallel), (loss.total, False), (loss.auxiliary, False)]
    described = {parameter: piece.description for piece, parameter in parameters.items()}
    own = trace([root for root in roots if isinstance(root[0], Tensor)], described, sequence_parallel)  # type: ignore[arg-type]

    everyones: list[Any] = [None] * grid.stage.size()
    dist.all_gather_object(everyones, (own, totals.read()), grid.stage)
    first = grid.data.rank() * grid.tensor.size()
    _require_same_sums([sums for _, sums in everyones[first : first + grid.tensor.size()]], sequence_parallel)
    traced = {name: partial for theirs, _ in everyones for name, partial in theirs.items()}
    replicated = [piece for piece in parameters if piece.description.shard.size == 1]
    return {piece for piece in replicated if is_partial(piece.description, traced, sequence_parallel)}


def _require_same_sums(by_tensor_rank: list[dict[str, float]], sequence_parallel: bool) -> None:
    """Only the first tensor rank's loss and metrics are counted, so the others must have the same."""
    for name in sorted(set().union(*by_tensor_rank)):
        values = [sums.get(name, 0.0) for sums in by_tensor_rank]
        if all(map(math.isfinite, values)) and not math.isclose(min(values), max(values), rel_tol=1e-3):
            problem = (
                f"the tensor ranks disagree on a batch's {name}, from {min(values):g} to {max(values):g}"
            )
            raise LayoutError(problem, sequence_parallel)
