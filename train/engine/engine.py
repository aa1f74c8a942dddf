"""What the loop sees of the engine: train a step, evaluate, and read or restore the state."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megapos.data.batch import Batch
from megapos.optim.schedule import rate_factor
from megapos.parallel.grid import Grid

from ..settings.config import Config
from . import model as models
from . import state
from .backend import Backend
from .buckets import make_buckets, publish
from .description import describe, find_blocks
from .gatherer import Gatherer
from .gradients import Gradients
from .stage import Stage
from .update import Update


class Engine:
    """A rank's share of the model and of its optimizer. All ranks call every method together.

    Args:
        weights: full tensors to start from, by name. None draws initial ones.

    Attributes:
        parameters: each parameter of this rank, by the piece of it that the rank updates.
    """

    def __init__(
        self, config: Config, grid: Grid, device: torch.device, weights: Mapping[str, Any] | None = None
    ) -> None:
        self.config, self.grid, self.device = config, grid, device
        _connect(grid, device)

        # Describe the whole model, and keep this pipeline stage's part.
        self.model = model = models.construct(config, grid.tensor)
        descriptions, blocks = describe(model, config), find_blocks(model)
        self.parameter_count = sum(
            math.prod(descriptions[name].shard.shape) for name, _ in model.named_parameters()
        )
        at_both_ends = models.keep_own_stage(model, descriptions, config, grid)

        # Put its weights into buckets on the device.
        own = [descriptions[name] for name, _ in model.named_parameters()]
        buckets = make_buckets(own, at_both_ends, grid, config.parallel.zero_stage, device)
        self.parameters = models.materialize(model, buckets, weights, config.train.seed, device)
        for bucket in buckets:
            bucket.make_copies_equal()
        publish(buckets)
        if config.train.compile:
            models.compile_blocks(model, config)

        # Hook into the passes, and hand them to DeepSpeed.
        gradients = Gradients(buckets, self.parameters, config)
        gatherer = (
            Gatherer(blocks, buckets, self.parameters, gradients) if config.parallel.zero == 3 else None
        )
        self.update = Update(gradients, config, grid, device)
        self._stage = Stage(model, self.update, gatherer)
        self._backend = Backend(self._stage, self.update, config, grid, device)

    def rate_factor(self, step: int) -> float:
        optim = self.config.optim
        shape: dict[str, Any] = {
            "schedule": optim.schedule,
            "decay_share": optim.decay_share,
            "floor": optim.floor,
        }
        return rate_factor(step, self.config.train.steps, warmup=optim.warmup, **shape)

    def train_step(self, step: int, batches: Sequence[Batch]) -> Tensor:
        """Train on this rank's micro-batches. Returns the loss, the gradient norm and 1 if it was skipped."""
        self.update.set_rate(self.rate_factor(step))
        self._stage.batches = iter(batches)
        self._backend.train_step()
        return self.update.outcome

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch], count: int) -> float:
        """The mean loss over all ranks' targets. Each rank brings `count` micro-batches."""
        self._stage.batches = iter(batches)
        self._backend.evaluate(count)
        dist.all_reduce(self.update.tally)
        loss, targets = self.update.tally.tolist()
        self.update.tally.zero_()
        return loss / max(targets, 1)

    def has_finite_weights(self) -> bool:
        broken = torch.zeros((), device=self.device)
        for piece in self.parameters:
            if piece.description.trains:
                broken += ~piece.in_kept(piece.bucket.master).sum().isfinite()
        dist.all_reduce(broken)
        return not broken.item()

    def full_tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """This rank's share of the state, whole: `model` or `optimizer`, a name, and a copy on the host."""
        return state.full_tensors(self.model, list(self.parameters), self.update)

    def load_optimizer(self, tensors: Mapping[str, Any]) -> None:
        state.load_optimizer(self.update, tensors)


def _connect(grid: Grid, device: torch.device) -> None:
    """Use each group while the GPU is still empty.

    NCCL takes memory of its own at a group's first collective, and again at its first all-to-all. Left to
    the first checkpoint, that could fail on a GPU that training has filled.
    """
    for group in (dist.group.WORLD, grid.tensor, grid.data, grid.stage, grid.ends):
        if group is not None and group.size() > 1:
            dist.all_reduce(torch.zeros(1, device=device), group=group)
    if (size := grid.stage.size()) > 1:
        received, sent = torch.zeros(2, size, device=device)
        dist.all_to_all_single(received, sent, [1] * size, [1] * size, group=grid.stage)
