"""One weight update, the same under every ZeRO level, precision and pipeline."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.profiler import record_function

from megapos.models.loss import Totals
from megapos.optim.clipping import clip_factor, squared_norm
from megapos.parallel.grid import Grid

from ..settings.config import Config
from .buckets import Bucket, publish
from .gradients import Gradients
from .optimizers import build_optimizers

INITIAL_LOSS_SCALE, GROWTH_INTERVAL = 2.0**16, 1000


class Update(torch.optim.Optimizer):
    """The optimizer that DeepSpeed steps. It drives the real ones, which update the fp32 masters.

    Backward passes run on summed losses times `loss_factor`, before anyone knows how many targets the step
    has. One all-reduce then brings together the loss, that count and the gradient norm. Dividing by the
    count, undoing the loss scale and clipping make a single factor, which the fused optimizers apply as
    they read the gradient; and they skip a non-finite step by a flag. The host never waits for any of it.

    Attributes:
        anchor: the only parameter that DeepSpeed sees. It never changes.
        totals, last_totals: this rank's sums over its micro-batches, in this step and in the one before.
        on_gradients: if set, it is shown each step's summed gradients before they are used.
        outcome: the last step's loss, gradient norm before clipping, and 1 if it was skipped.
    """

    def __init__(self, gradients: Gradients, config: Config, grid: Grid, device: torch.device) -> None:
        self.anchor = nn.Parameter(torch.zeros(1, device=device))
        super().__init__([self.anchor], {"lr": 0.0})
        self.gradients, self.config, self.grid, self.device = gradients, config, grid, device
        pieces = [piece for bucket in gradients.buckets for piece in bucket.pieces]
        self.assignments = build_optimizers(pieces, config, grid.stage)
        self.totals, self.last_totals = Totals(device), Totals(device)
        self.on_gradients: Callable[[Mapping[Bucket, Tensor]], None] | None = None
        self.outcome = torch.zeros(3, device=device)
        self.is_scaled = config.train.precision == "fp16"
        self.loss_scale = torch.full((), INITIAL_LOSS_SCALE if self.is_scaled else 1.0, device=device)
        self.clean_steps = torch.zeros((), dtype=torch.int32, device=device)

    @property
    def loss_factor(self) -> Tensor:
        """Once DeepSpeed has divided by the number of micro-batches, this is the same on every layout.

        So a token's gradients have the same size everywhere, and fp16 overflows at the same steps.
        """
        return self.loss_scale * (self.config.micro_batches / self.config.step_tokens)

    def set_learning_rate(self, factor: float) -> None:
        for optimizer, _ in self.assignments:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * factor

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        with record_function("reduction"):
            sums = self.gradients.finish()
            if self.on_gradients is not None:
                self.on_gradients(sums)
            own = self.take_totals().sums
            totals = torch.stack([own["loss"], own["count"], self._own_squares(sums)])
            if dist.get_world_size() > 1:
                dist.all_reduce(totals)
        with record_function("update"):
            self._apply(sums, *totals)

    def take_totals(self) -> Totals:
        """Start new totals, and return those so far."""
        self.last_totals, self.totals = self.totals, Totals(self.device)
        return self.last_totals

    def _apply(self, sums: dict[Bucket, Tensor], loss: Tensor, count: Tensor, squared: Tensor) -> None:
        count = count.masked_fill(count == 0, 1)
        divisor = self.loss_scale * count / self.config.step_tokens
        norm = squared.sqrt() / divisor
        skipped = (~norm.isfinite()).float()
        if self.config.optim.clip:
            divisor = divisor / clip_factor(norm, self.config.optim.clip)
        self.outcome = torch.stack([loss / count, norm, skipped])
        for optimizer, pieces in self.assignments:
            _step(
                optimizer, [piece.in_kept(sums[piece.bucket]) for piece in pieces], divisor.float(), skipped
            )
        if self.is_scaled:
            torch._amp_update_scale_(self.loss_scale, self.clean_steps, skipped, 2.0, 0.5, GROWTH_INTERVAL)
        sums.clear()
        publish(self.gradients.buckets)

    def _own_squares(self, sums: Mapping[Bucket, Tensor]) -> Tensor:
        """This rank's term of the gradient's squared norm. Each element counts on exactly one rank."""
        counted = [
            summed if bucket.is_split else summed[bucket.share()]
            for bucket, summed in sums.items()
            if all(group.rank() == 0 for group in bucket.copy_groups)
        ]
        squares = squared_norm(counted, self.device)
        if self.is_scaled and counted:
            # Where a weight's gradient passes through fp16, a layout with larger micro-batches overflows
            # sooner. So a sum that is beyond fp16's range counts as an overflow on every layout.
            largest = torch.stack(torch._foreach_norm(counted, torch.inf)).amax()
            squares = squares.masked_fill(largest > torch.finfo(torch.float16).max, torch.inf)
        return squares


def _step(
    optimizer: torch.optim.Optimizer, grads: Sequence[Tensor], divisor: Tensor, skipped: Tensor
) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        vars(optimizer).update(grad_scale=divisor, found_inf=skipped)
        optimizer.step()
    elif not skipped:
        torch._foreach_div_(list(grads), divisor)
        optimizer.step()
    for weight in weights:
        weight.grad = None
