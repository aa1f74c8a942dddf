"""The output projection and its cross entropy in one step, without ever holding all the logits.

Tokens go in chunks through one buffer. A summed loss has a gradient that is known but for one factor, so
the forward pass forms it while the chunk is at hand: three matrix products in all, the least possible.

A token's probabilities are `scale * exponentials`. `scale` is one number, so it moves onto the small side of
each product, and the gradient's other terms are written into the buffer divided by it. That leaves one pass
over the logits, with one `exp` for each.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megapos.layers.accumulation import CACHED, add_product, add_to, sum_finder
from megapos.layers.cross_entropy import CrossEntropy, at_least_fp32, exponentiate_
from megapos.parallel.collectives import TO_REPLICATED, forbid_second_derivative
from megapos.parallel.grid import group_size

# Logits in a chunk. Each chunk costs a pass over the weight's gradient, and a GPU needs large products.
CPU_CHUNK, GPU_CHUNK = 26 * 2**20, 2**28
ALIGNMENT = 8  # 16-bit matrix kernels want rows of a multiple of 16 bytes
NARROW_SUMS = 8  # this many products summed in bf16 have twice the rounding error of one
FP16_GAIN = 16.0  # lifts probabilities of 1 / V clear of fp16's subnormal numbers


def exponentiate_with_casts_(logits: Tensor, scratch: Tensor) -> tuple[Tensor, Tensor]:
    """`exponentiate_` for a GPU, whose kernels cast as they go. `scratch` is written and read once."""
    peak = logits.amax(-1).float().clamp(min=torch.finfo(torch.float32).min)
    torch.exp(torch.sub(logits, peak.unsqueeze(-1), out=scratch), out=logits)
    return peak, logits.sum(-1, dtype=torch.float32)


def scratch_elements(device_type: str) -> int:
    return CACHED * torch.get_num_threads() if device_type == "cpu" else GPU_CHUNK // 8


def _exponentiate_by_blocks(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In place. 16-bit logits go through fp32 copies of a few rows at a time."""
    blocks = logits.split(max(1, scratch_elements(logits.device.type) // logits.shape[1]))
    scratch = torch.empty_like(blocks[0], dtype=torch.float32) if logits.element_size() < 4 else None
    results = []
    for block in blocks:
        if scratch is None:
            results.append(exponentiate_(block))
        elif logits.is_cpu:  # the copy stays in the cache, so passes over it are cheap
            results.append(exponentiate_(exact := scratch[: len(block)].copy_(block)))
            block.copy_(exact)
        else:
            results.append(exponentiate_with_casts_(block, scratch[: len(block)]))
    return logits, torch.cat([peak for peak, _ in results]), torch.cat([total for _, total in results])


@functools.cache
def _exponentiate_compiled() -> Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]:
    """Into a second buffer: torch 2.11 compiles the in-place form wrongly."""

    def exponentiate(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        exact = logits.to(at_least_fp32(logits.dtype), copy=True)
        peak, total = exponentiate_(exact)
        return exact.to(logits.dtype), peak, total

    # A known width lets the kernel load many logits at once. Only sizes that do change become dynamic.
    return torch.compile(exponentiate)


class _ProductSum:
    """A sum of matrix products that stays accurate however many there are.

    A GPU adds 16-bit products to an fp32 total. A CPU cannot, so it sums a few in their own type at a time.
    """

    def __init__(self) -> None:
        self._count = 0
        self._recent: Tensor | None = None
        self._earlier: Tensor | None = None

    def add(self, left: Tensor, right: Tensor) -> None:
        exact = at_least_fp32(left.dtype)
        if self._recent is None:
            widens = left.dtype != exact and not left.is_cpu
            self._recent = torch.mm(left, right, out_dtype=exact) if widens else left @ right
        elif self._recent.dtype == exact or self._count % NARROW_SUMS:
            add_product(self._recent, left, right)
        else:
            self._earlier = self._recent.float() if self._earlier is None else self.total()
            torch.mm(left, right, out=self._recent)
        self._count += 1

    def total(self) -> Tensor:
        assert self._recent is not None
        if self._earlier is None:
            return self._recent
        add_to(self._earlier, self._recent)
        return self._earlier


def chunk_rows(tokens: int, width: int, device_type: str) -> int:
    """Equal chunks, at least two. Ranks must agree on them, so `width` is that of the widest shard."""
    most = max(256, (CPU_CHUNK if device_type == "cpu" else GPU_CHUNK) // width)
    chunks = max(2, -(-tokens // most))
    rows = -(-tokens // chunks)
    return max(1, rows if rows < 64 else rows + -rows % ALIGNMENT)


class AlignedWeight:
    """The head's weight with rows of zeros below it, up to a number of rows that matrix kernels are fast at.

    With `copies_all` it is one padded copy, which suits a CPU. Otherwise only the last few rows are copied,
    and get a small product of their own.
    """

    def __init__(self, weight: Tensor, padding: int, copies_all: bool) -> None:
        self.rows = len(weight) + padding
        in_place = self.rows  # how many rows are used where they lie
        if padding:
            in_place = 0 if copies_all else self.rows - ALIGNMENT
        self._blocks = [(slice(0, in_place), weight[:in_place])] if in_place else []
        if padding:
            self._blocks.append((slice(in_place, None), F.pad(weight[in_place:], (0, 0, 0, padding))))

    def project(self, x: Tensor, bias: Tensor | None, logits: Tensor) -> None:
        """Write `x @ weight.T + bias` into `logits`."""
        for columns, block in self._blocks:
            if bias is None:
                torch.mm(x, block.T, out=logits[:, columns])
            else:
                torch.addmm(bias[columns], x, block.T, out=logits[:, columns])

    def project_back(self, grad: Tensor) -> Tensor:
        """`grad @ weight`."""
        (columns, block), *others = self._blocks
        result = grad[:, columns] @ block
        for columns, block in others:
            result.addmm_(grad[:, columns], block)
        return result


def _sweep(
    inputs: Sequence[Any],
    loss: CrossEntropy,
    compiled: bool,
    needs: Sequence[bool],
    token_weights: Tensor | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Each token's loss, and the gradients that `needs` asks for of `(losses * token_weights).sum()`."""
    hidden, weight, bias, target = inputs
    needs_hidden, needs_weight, needs_bias = needs
    width, smoothing, exact = len(weight), loss.label_smoothing, at_least_fp32(hidden.dtype)
    padding = -width % ALIGNMENT if hidden.dtype != exact else 0
    if not width:  # a rank with no rows still needs columns to take a maximum over
        padding = ALIGNMENT
    weight = AlignedWeight(weight.to(hidden.dtype), padding, copies_all=hidden.is_cpu)
    bias = None if bias is None else F.pad(bias.to(hidden.dtype), (0, padding))

    counted = target != loss.ignore_index
    token_weights = counted.to(exact) if token_weights is None else token_weights.where(counted, 0)
    column, owned = loss.locate(target)
    losses = hidden.new_empty(len(hidden), dtype=exact)
    grad_hidden = hidden.new_empty(hidden.shape, dtype=exact if hidden.dtype == torch.float16 else None)
    grad_weight, grad_bias = _ProductSum(), _ProductSum()

    rows = chunk_rows(len(hidden), -(-loss.vocab_size // group_size(loss.group)), hidden.device.type)
    buffer = hidden.new_empty(rows, weight.rows)
    for start in range(0, max(1, len(hidden)), rows):
        chunk = slice(start, start + rows)
        x, columns = hidden[chunk], column[chunk]
        logits = buffer[: len(x)]
        on_targets = torch.arange(len(x), device=x.device), columns  # a CPU's scatter_ would copy all logits
        weight.project(x, bias, logits)
        logits[:, width:] = -torch.inf
        picked = logits[on_targets].where(owned[chunk], 0).to(exact)
        summed = logits[:, :width].sum(1, dtype=exact) if smoothing else picked
        logits, peak, total = (_exponentiate_compiled() if compiled else _exponentiate_by_blocks)(logits)
        losses[chunk], scale = loss.combine(peak, total, picked, summed)
        if not any(needs):
            continue

        # The buffer becomes the logits' gradient over `scale`. A likely target's terms nearly cancel, so its
        # entry is worked out apart, in fp32.
        on_target = (picked - peak).exp() * scale - smoothing / loss.vocab_size - (1 - smoothing)
        scale = scale.clamp(min=1e-20)[:, None]
        if logits.dtype == torch.float16:  # 1 / scale may be beyond fp16's range
            logits *= scale * FP16_GAIN
            scale = torch.full_like(scale, 1 / FP16_GAIN)
        if smoothing:
            logits -= (smoothing / loss.vocab_size / scale).to(logits.dtype)
        logits[on_targets] = (
            (on_target / scale[:, 0]).to(logits.dtype).where(owned[chunk], logits[on_targets])
        )
        scale = scale * token_weights[chunk, None]
        if needs_hidden:
            torch.mul(weight.project_back(logits), scale, out=grad_hidden[chunk])
        if needs_weight:
            grad_weight.add(logits.T, (x * scale).to(x.dtype))
        if needs_bias:
            grad_bias.add(scale.T.to(x.dtype), logits)

    return losses.where(counted, 0), [
        grad_hidden if needs_hidden else None,
        grad_weight.total()[:width] if needs_weight else None,
        grad_bias.total()[0, :width] if needs_bias else None,
    ]


def _without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: CrossEntropy, compiled: bool, training: bool, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.loss, ctx.compiled, ctx.needs = loss, compiled, ctx.needs_input_grad[3:6]
        ctx.find_sum = sum_finder(inputs[1])
        if group_size(loss.group) > 1:
            ctx.gradient_flow = TO_REPLICATED
        ctx.dtypes = [getattr(tensor, "dtype", None) for tensor in inputs]
        forms_gradients = training and loss.reduction != "none"
        with _without_autocast(inputs[0].device):
            losses, grads = _sweep(
                inputs, loss, compiled, ctx.needs if forms_gradients else [False] * 3, None
            )
        ctx.grads = grads if forms_gradients else None
        return losses if loss.reduction == "none" else losses.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        forbid_second_derivative()
        # The gradients are scaled in place and handed over, so a second backward pass forms them again.
        grads, ctx.grads, factor = ctx.grads, None, upstream
        if grads is None:
            # The upstream gradient's size, an fp16 loss scale say, stays out of the 16-bit products.
            factor = F.pad(upstream.flatten().abs(), (0, 1), value=1e-30).amax()
            with _without_autocast(upstream.device):
                _, grads = _sweep(ctx.saved_tensors, ctx.loss, ctx.compiled, ctx.needs, upstream / factor)
        if grads[1] is not None and ctx.find_sum is not None and (total := ctx.find_sum()) is not None:
            add_to(total, grads[1], factor)
            grads[1] = None
        for index, (grad, given) in enumerate(zip(grads, ctx.dtypes, strict=False)):
            if grad is not None:
                grads[index] = grad.to(torch.promote_types(grad.dtype, given)).mul_(factor)
        return None, None, None, *grads, None


def fused_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, loss: CrossEntropy, compiled: bool
) -> Tensor:
    """The cross entropy of `F.linear(hidden, weight, bias)`. The gradient of `hidden` is partial."""
    if hidden.is_cpu and hidden.dtype == torch.float16:
        hidden = hidden.float()  # a sum over a chunk can overflow where the product has no wider result
    inputs = hidden.unsqueeze(0).flatten(0, -2), weight, bias, target.flatten()
    result = _FusedLoss.apply(loss, compiled, torch.is_grad_enabled(), *inputs)
    return result.view(target.shape) if loss.reduction == "none" else result / loss.divisor(target)
