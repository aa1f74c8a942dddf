"""One weight update, the same under every ZeRO stage, precision and pipeline."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megapos.optim.clipping import clip_factor, squared_norm
from megapos.parallel.grid import Grid

from ..settings.config import Config
from .optimizers import Assignment
from .zero import Piece

INITIAL_LOSS_SCALE, GROWTH_INTERVAL = 2.0**16, 1000
SMALL_ELEMENTS = 2**17


class Update(torch.optim.Optimizer):
    """The optimizer that DeepSpeed steps. It has one group, so a step sees all of this rank's gradients.

    Backward passes run on summed losses times `loss_factor`, before anyone knows how many targets the step
    has. One all-reduce then brings together the loss, that count and the gradient norm. Dividing by the
    count, undoing the loss scale and clipping make a single factor, which the fused optimizers apply as
    they read the gradient; and they skip a non-finite step by a flag. The host never waits for any of it.

    Attributes:
        tally: this rank's summed loss and number of targets in the current step.
        outcome: the last step's loss, gradient norm before clipping, and 1 if it was skipped.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], config: Config, grid: Grid, device: torch.device
    ) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self.config, self.grid, self.device = config, grid, device
        self.pieces: Sequence[Piece] = []
        self.assignments: Sequence[Assignment] = []
        self.tally = torch.zeros(2, dtype=torch.float64, device=device)
        self.outcome = torch.zeros(3, device=device)
        self.is_scaled = config.train.precision == "fp16"
        self.loss_scale = torch.full((), INITIAL_LOSS_SCALE if self.is_scaled else 1.0, device=device)
        self.clean_steps = torch.zeros((), dtype=torch.int32, device=device)

    @property
    def loss_factor(self) -> Tensor:
        """With DeepSpeed's own division by the number of micro-batches, it keeps gradients near true size."""
        return self.loss_scale / (self.config.train.micro_batch * self.config.model.context)

    def set_rate(self, factor: float) -> None:
        for optimizer, _ in self.assignments:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * factor

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        grads = {piece.name: self._gradient(piece) for piece in self.pieces}
        # ZeRO has averaged the data ranks' gradients. Without it they are summed here, on every rank.
        summed_over = 1 if self.config.parallel.zero else self.grid.data.size()
        if summed_over > 1:
            in_few_messages(
                list(grads.values()), lambda tensor: dist.all_reduce(tensor, group=self.grid.data)
            )
        squares = squared_norm([grads[piece.name] for piece in self.pieces if piece.primary], self.device)
        # A copy does not count, but if it is not finite, times zero it is still NaN.
        squares += 0 * squared_norm(
            [grads[piece.name] for piece in self.pieces if not piece.primary], self.device
        )
        totals = torch.cat([self.tally, squares.unsqueeze(0) / summed_over])
        self.tally.zero_()
        if dist.get_world_size() > 1:
            dist.all_reduce(totals)

        targets = totals[1].clamp(min=1)
        divisor = self.loss_scale * targets * summed_over / self.config.step_tokens
        norm = totals[2].sqrt() / divisor
        skipped = (~norm.isfinite()).float()
        if self.config.optim.clip:
            divisor = divisor / clip_factor(norm, self.config.optim.clip)
        self.outcome = torch.stack([totals[0] / targets, norm, skipped])
        for optimizer, pieces in self.assignments:
            _step(optimizer, [piece.owned(grads[piece.name]) for piece in pieces], divisor.float(), skipped)
        if self.is_scaled:
            torch._amp_update_scale_(self.loss_scale, self.clean_steps, skipped, 2.0, 0.5, GROWTH_INTERVAL)

    def _gradient(self, piece: Piece) -> Tensor:
        if piece.offset is None:
            return torch.zeros_like(piece.held) if piece.parameter.grad is None else piece.parameter.grad
        (partition,) = self.param_groups[0]["params"]  # ZeRO has put it in the parameters' place
        return partition.grad[piece.offset : piece.offset + piece.held.numel()].view_as(piece.held)


def in_few_messages(tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Run an in-place collective on large tensors where they lie, and on all small ones together."""
    small = [tensor for tensor in tensors if tensor.numel() < SMALL_ELEMENTS]
    for tensor in tensors:
        if tensor.numel() >= SMALL_ELEMENTS:
            collective(tensor)
    if small:
        collective(flat := torch.cat([tensor.flatten() for tensor in small]))
        parts = flat.split([tensor.numel() for tensor in small])
        torch._foreach_copy_(small, [part.view_as(tensor) for part, tensor in zip(parts, small, strict=True)])


def _step(optimizer: torch.optim.Optimizer, grads: list[Tensor], divisor: Tensor, skipped: Tensor) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        vars(optimizer).update(grad_scale=divisor, found_inf=skipped)
        optimizer.step()
    elif not skipped:
        torch._foreach_div_(grads, divisor)
        optimizer.step()
    for weight in weights:
        weight.grad = None
