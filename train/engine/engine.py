"""What the loop sees of the engine: train a step, evaluate, and read or restore the state."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megapos.data.batch import Batch
from megapos.models.loss import Totals, means
from megapos.optim.schedule import learning_rate_factor
from megapos.parallel.grid import Grid

from ..settings.config import Config
from . import state
from .backend import Backend
from .buckets import Bucket, Piece, make_buckets, publish
from .description import Description, describe, find_blocks
from .gatherer import Gatherer
from .gradients import Gradients
from .model import construct
from .own_init import match_one_process
from .pipeline import keep_own_stage
from .stage import Stage
from .update import Update
from .weights import materialize, require_complete, require_in_buckets, source_notes


class Engine:
    """A rank's share of the model and of its optimizer. All ranks call every method together.

    Args:
        weights: full tensors to start from, by name. None draws initial ones.
        optimizer_state: the same for the optimizer, if a run is resumed.
        base: under LoRA, the names of the `weights` that stay frozen, and that checkpoints leave out.

    Attributes:
        parameters: each parameter of this rank, by the piece of it that the rank updates.
        parameter_count: of the whole model.
        borrowed: the names of the whole model's parameters that `full_tensors` leaves out.
        notes: sentences for the run's header.
    """

    def __init__(
        self,
        config: Config,
        grid: Grid,
        device: torch.device,
        weights: Mapping[str, Any] | None = None,
        optimizer_state: Mapping[str, Any] | None = None,
        base: Collection[str] | None = None,
    ) -> None:
        self.config, self.grid, self.device = config, grid, device
        _connect(grid, device)
        self.model = construct(config, grid.tensor, base=base)
        if grid.tensor.size() > 1:
            match_one_process(self.model, config, loaded=weights or ())
        descriptions = describe(self.model, config, weights or (), optimizer_state or (), base or ())
        self.borrowed = {one.name for one in descriptions.values() if one.is_borrowed}
        self.parameter_count = _element_count(descriptions.values())
        self.notes = [
            *_frozen_notes(descriptions, config),
            *self._check_weights(descriptions, weights, is_resumed=optimizer_state is not None),
        ]
        own, self._buffers = keep_own_stage(self.model, descriptions, config, grid)
        buckets, self.parameters = self._place_weights(own, weights or {})
        self.update, self._stage = self._hook_into_passes(buckets)
        self._backend = Backend(self._stage, self.update, config, grid, device)
        if optimizer_state is not None:
            state.load_optimizer(self.update, optimizer_state)

    def _check_weights(
        self, descriptions: Mapping[str, Description], weights: Mapping[str, Any] | None, is_resumed: bool
    ) -> list[str]:
        """Compare the whole model with the weights that it starts from. Returns what to tell the user."""
        if weights is None:
            return []
        if is_resumed:
            require_complete(self.model, descriptions, weights)
            return []
        return list(source_notes(self.model, descriptions, weights))

    def _place_weights(
        self, own: Sequence[Description], weights: Mapping[str, Any]
    ) -> tuple[list[Bucket], dict[Piece, nn.Parameter]]:
        """Put this pipeline stage's weights into buckets on the device."""
        buckets = make_buckets(own, self.grid, self.config.parallel.zero_level, self.device)
        parameters = materialize(self.model, buckets, weights, self.config.train.seed, self.device)
        for bucket in buckets:
            bucket.make_copies_equal()
        publish(buckets)
        return buckets, parameters

    def _hook_into_passes(self, buckets: Sequence[Bucket]) -> tuple[Update, Stage]:
        """The optimizer and the module that DeepSpeed is given."""
        gradients, gatherer = Gradients(buckets, self.parameters, self.config), None
        if self.config.parallel.zero == 3:
            gatherer = Gatherer(find_blocks(self.model), buckets, self.parameters, gradients)
        update = Update(gradients, self.config, self.grid, self.device)
        return update, Stage(self.model, self.parameters, update, gatherer)

    def close(self) -> None:
        """End the training. Without this, the weights and the gradients stay until the process ends."""
        self.update.gradients.close()

    def learning_rate_factor(self, step: int) -> float:
        optim = self.config.optim
        shape: dict[str, Any] = {
            "schedule": optim.schedule,
            "decay_share": optim.decay_share,
            "floor": optim.floor,
        }
        return learning_rate_factor(step, self.config.train.steps, warmup=optim.warmup, **shape)

    def train_step(self, step: int, batches: Sequence[Batch]) -> Tensor:
        """Train on this rank's micro-batches. Returns the loss, the gradient norm and 1 if it was skipped."""
        self.update.set_learning_rate(self.learning_rate_factor(step))
        self._stage.batches = ((batch, True) for batch in batches)
        self._backend.train_step()
        require_in_buckets(self.parameters)
        return self.update.outcome

    def step_metrics(self) -> dict[str, float]:
        """The last step's loss, auxiliary loss and the model's own metrics. The host waits for them."""
        return _means_over_ranks(self.update.last_totals)

    @torch.no_grad()
    def evaluate(self, rounds: Iterable[tuple[int, Iterable[tuple[Batch, bool]]]]) -> dict[str, float]:
        """The same over all ranks' batches.

        Args:
            rounds: how many batches of one size each rank brings, and those, each with whether it counts.
        """
        for count, batches in rounds:
            self._stage.batches = iter(batches)
            self._backend.evaluate(count)
        return _means_over_ranks(self.update.take_totals())

    def has_finite_weights(self) -> bool:
        broken = torch.zeros((), device=self.device)
        for piece in self.parameters:
            if piece.description.trains:
                broken += ~piece.in_kept(piece.bucket.master).sum().isfinite()
        dist.all_reduce(broken)
        return not broken.item()

    def full_tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """This rank's share of the state, whole: `model` or `optimizer`, a name, and a copy on the host."""
        return state.full_tensors(self.model, list(self.parameters), self._buffers, self.update)


def _element_count(descriptions: Iterable[Description]) -> int:
    return sum(math.prod(one.shard.shape) for one in set(descriptions))


def _frozen_notes(descriptions: Mapping[str, Description], config: Config) -> Iterator[str]:
    if config.lora.rank or config.model.freeze:
        trained = _element_count(one for one in descriptions.values() if one.trains)
        yield f"Trains  {trained:,} of the parameters ({trained / _element_count(descriptions.values()):.2%})"


def _means_over_ranks(totals: Totals) -> dict[str, float]:
    """Ranks may have different metrics, as pipeline stages do."""
    everyones: list[Any] = [totals.read()] * dist.get_world_size()
    if len(everyones) > 1:
        dist.all_gather_object(everyones, everyones[0])
    sums: Counter[str] = Counter()
    for theirs in everyones:
        sums.update(theirs)
    return means(sums)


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
