"""Cross entropy over a vocabulary that is split between ranks.

Each rank exponentiates its logits relative to its own largest one, its `peak`. One all-gather of four
numbers a token then gives every rank the loss, and the `scale` that turns its exponentials into
probabilities. The logits never travel.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megapos.layers.checks import require_indices
from megapos.parallel.collectives import TO_REPLICATED, all_gather, forbid_second_derivative
from megapos.parallel.grid import Group, group_rank, group_size
from megapos.parallel.shard import shard_range


@dataclass(frozen=True)
class CrossEntropy:
    """The settings of one loss, and the arithmetic that the plain and the fused form share."""

    vocab_size: int
    group: Group
    ignore_index: int
    label_smoothing: float
    reduction: str

    @property
    def rows(self) -> range:
        """The token ids that this rank owns."""
        return shard_range(self.vocab_size, group_rank(self.group), group_size(self.group))

    def check(self, inputs: Tensor, target: Tensor) -> None:
        if self.reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction={self.reduction!r} is unknown; use 'mean', 'sum' or 'none'")
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing={self.label_smoothing} must be between 0 and 1")
        if target.shape != inputs.shape[:-1]:
            raise ValueError(
                f"target has shape {tuple(target.shape)}; an input of shape {tuple(inputs.shape)} "
                f"needs {tuple(inputs.shape[:-1])}"
            )
        require_indices(target, self.vocab_size, "target", self.ignore_index)

    def locate(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's column in this rank's logits (0 if it has none), and whether this rank owns it."""
        column = target.long() - self.rows.start
        owned = (column >= 0) & (column < len(self.rows))
        return column.where(owned, 0), owned

    def combine(self, peak: Tensor, total: Tensor, picked: Tensor, summed: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's loss, and this rank's `scale`.

        Args:
            peak: the largest logit on this rank.
            total: the sum of `exp(logit - peak)` on this rank.
            picked: the target's logit where this rank owns it, and 0 elsewhere.
            summed: the sum of this rank's logits. Only label smoothing reads it.
        """
        own = torch.stack([peak, total, picked, summed]).unsqueeze(0)
        peaks, totals, picks, sums = all_gather(own, self.group).unbind(1)
        top = peaks.amax(0)
        normalizer = (totals * (peaks - top).exp()).sum(0)
        expected = picks.sum(0)
        if self.label_smoothing:
            expected = expected.lerp(sums.sum(0) / self.vocab_size, self.label_smoothing)
        return (top - expected) + normalizer.log(), (peak - top).exp() / normalizer

    def divisor(self, target: Tensor) -> Tensor | int:
        """What the summed loss is divided by. A mean over no targets is 0, not NaN."""
        return (target != self.ignore_index).sum().clamp(min=1) if self.reduction == "mean" else 1


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def exponentiate_(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Make logits `exp(logits - peak)`, and return each row's `peak` and `total`. All may be `-inf`."""
    peak = logits.amax(-1).clamp(min=torch.finfo(logits.dtype).min)
    logits.sub_(peak.unsqueeze(-1)).mul_(math.log2(math.e)).exp2_()  # on a CPU, exp takes four times as long
    return peak, logits.sum(-1)


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, loss: CrossEntropy) -> Tensor:
        exponentials = logits.to(at_least_fp32(logits.dtype), copy=True)
        peak, total = exponentiate_(exponentials)
        column, owned = loss.locate(target)
        picked = logits.gather(-1, column.unsqueeze(-1)).squeeze(-1).where(owned, 0).to(peak.dtype)
        summed = logits[..., : len(loss.rows)].sum(-1, dtype=peak.dtype) if loss.label_smoothing else picked
        losses, scale = loss.combine(peak, total, picked, summed)
        ctx.save_for_backward(exponentials, scale, column, owned)
        ctx.smoothing, ctx.vocab_size = loss.label_smoothing, loss.vocab_size
        if group_size(loss.group) > 1:
            ctx.gradient_flow = TO_REPLICATED
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        forbid_second_derivative()
        exponentials, scale, column, owned = ctx.saved_tensors
        grad = exponentials * (scale * upstream).unsqueeze(-1)
        if ctx.smoothing:
            grad -= (upstream * ctx.smoothing / ctx.vocab_size).unsqueeze(-1)
        on_target = ((ctx.smoothing - 1) * upstream).where(owned, 0)
        return grad.scatter_add_(-1, column.unsqueeze(-1), on_target.unsqueeze(-1)), None, None


def vocab_parallel_cross_entropy(
    logits_shard: Tensor,
    target: Tensor,
    *,
    vocab_size: int,
    group: Group = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`F.cross_entropy` of logits whose last dimension is split over `group`.

    `logits_shard` is `[..., this rank's share of vocab_size]` and is left unchanged. `target` is `[...]`
    and replicated. The loss is replicated and at least fp32; the mean over no targets is 0. It runs one
    small all-gather forward and no collective backward.

    >>> vocab_parallel_cross_entropy(torch.zeros(1, 7), torch.tensor([3]), vocab_size=7)
    tensor(1.9459)
    """
    loss = CrossEntropy(vocab_size, group, ignore_index, label_smoothing, reduction)
    if logits_shard.shape[-1] != len(loss.rows):
        raise ValueError(
            f"logits_shard has shape {tuple(logits_shard.shape)}, but this rank's share of a vocabulary of "
            f"{vocab_size} is {len(loss.rows)} wide; pass the shard, not the gathered logits"
        )
    loss.check(logits_shard, target)
    if not len(loss.rows):
        logits_shard = torch.nn.functional.pad(logits_shard, (0, 1), value=-torch.inf)
    losses = _TokenLosses.apply(logits_shard, target, loss).where(target != ignore_index, 0)
    return losses if reduction == "none" else losses.sum() / loss.divisor(target)
