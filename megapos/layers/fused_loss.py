"""The output projection and its cross entropy in one step, without ever holding all the logits.

Tokens go in chunks through one buffer. A summed loss has a gradient that is known but for one factor, so
the forward pass forms it while the chunk is at hand: three matrix products in all, the least possible.

The gradient of a token's logits is `scale * exponentials - smoothing / V - (1 - smoothing) * one_hot`. It
is never written out. `scale` is one number a token, so it moves onto the small side of each product, and
the other two terms need no product. That leaves one pass over the logits, with one `exp` for each.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megapos.layers.cross_entropy import CrossEntropy, at_least_fp32, exponentiate
from megapos.parallel.collectives import forbid_second_derivative
from megapos.parallel.grid import group_size

# Logits in a chunk. Each chunk costs a pass over the weight's gradient, and a GPU needs large products.
CPU_CHUNK, GPU_CHUNK = 26 * 2**20, 2**28
CACHED = 2**18  # elements that a CPU core keeps in its cache between passes
ALIGNMENT = 8  # 16-bit matrix kernels want rows of a multiple of 16 bytes
HEADROOM = 64.0  # lifts hidden * scale, about 1 / V, clear of fp16's subnormal numbers


def _exponentiate_in_place(logits: Tensor) -> tuple[Tensor, Tensor]:
    exponentials, peak, total = exponentiate(logits)
    logits.copy_(exponentials)
    return peak, total


def _exponentiate_by_blocks(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The same, a few rows at a time, which bounds the fp32 copy and keeps it in the cache."""
    elements = CACHED * torch.get_num_threads() if logits.is_cpu else GPU_CHUNK // 8
    blocks = logits.split(max(1, elements // logits.shape[1]))
    peaks, totals = zip(*map(_exponentiate_in_place, blocks), strict=True)
    return torch.cat(peaks), torch.cat(totals)


@functools.cache
def _exponentiate_compiled() -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    return torch.compile(_exponentiate_in_place, dynamic=True)


def _add_product(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1.0) -> None:
    """`total += alpha * left @ right`, where `total` is at least fp32 so that many chunks lose nothing."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, alpha=alpha)
    elif not total.is_cpu:
        torch.addmm(total, left, right, out_dtype=total.dtype, alpha=alpha, out=total)
    else:  # the CPU has no product with a wider result
        rows = max(1024, CACHED * torch.get_num_threads() // total.shape[1])
        for block, factor in zip(total.split(rows), left.split(rows), strict=True):
            block.add_(factor @ right, alpha=alpha)


def _chunk_rows(tokens: int, loss: CrossEntropy, device: torch.device) -> int:
    """Equal chunks, at least two. Ranks must agree on them, so the widest shard decides."""
    width = -(-loss.vocab_size // group_size(loss.group))
    most = max(256, (CPU_CHUNK if device.type == "cpu" else GPU_CHUNK) // width)
    rows = -(-tokens // max(2, -(-tokens // most)))
    return max(1, rows if rows < 64 else rows + -rows % ALIGNMENT)


def _sweep(
    inputs: Sequence[Any], loss: CrossEntropy, compiled: bool, needs: Sequence[bool], weights: Tensor | None
) -> tuple[Tensor, list[Tensor | None]]:
    """Each token's loss, and the gradients that `needs` asks for of `(losses * weights).sum()`."""
    hidden, weight, bias, target = inputs
    width, smoothing, exact = len(weight), loss.label_smoothing, at_least_fp32(hidden.dtype)
    padding = -width % ALIGNMENT if hidden.dtype != exact else 0
    padding = padding if width else ALIGNMENT
    weight = F.pad(weight.to(hidden.dtype), (0, 0, 0, padding)) if padding else weight.to(hidden.dtype)
    bias = None if bias is None else F.pad(bias.to(hidden.dtype), (0, padding))

    counted = target != loss.ignore_index
    weights = counted.to(exact) if weights is None else weights.where(counted, 0)
    column, owned = loss.locate(target)
    losses = hidden.new_empty(len(hidden), dtype=exact)
    grad_hidden, grad_weight, grad_bias = (
        tensor.new_zeros(tensor.shape, dtype=exact) if needed and tensor is not None else None
        for tensor, needed in zip((hidden, weight, bias), needs, strict=True)
    )

    rows = _chunk_rows(len(hidden), loss, hidden.device)
    buffer = hidden.new_empty(rows, len(weight))
    for start in range(0, len(hidden), rows):
        chunk = slice(start, start + rows)
        x, columns = hidden[chunk], column[chunk]
        logits = buffer[: len(x)]
        if bias is None:
            torch.mm(x, weight.T, out=logits)
        else:
            torch.addmm(bias, x, weight.T, out=logits)
        logits[:, width:] = -torch.inf
        picked = logits.gather(1, columns[:, None])[:, 0].where(owned[chunk], 0).to(exact)
        summed = logits[:, :width].sum(1, dtype=exact) if smoothing else picked
        peak, total = (_exponentiate_compiled() if compiled else _exponentiate_by_blocks)(logits)
        losses[chunk], scale = loss.combine(peak, total, picked, summed)
        if not any(needs):
            continue

        # A likely target's two terms nearly cancel, so its column leaves the products and is added in fp32.
        own = logits.gather(1, columns[:, None])
        logits.scatter_(1, columns[:, None], own.masked_fill(owned[chunk, None], 0))
        on_target = ((picked - peak).exp() * scale - (1 - smoothing)).where(owned[chunk], 0) * weights[chunk]
        scale = (scale * weights[chunk])[:, None]
        if grad_hidden is not None:
            _add_product(grad_hidden[chunk], logits, weight)
            grad_hidden[chunk].mul_(scale).addcmul_(weight[columns], on_target[:, None])
        if grad_weight is not None:
            _add_product(grad_weight, logits.T, (x * (scale * HEADROOM)).to(x.dtype), 1 / HEADROOM)
            grad_weight.index_add_(0, columns, x * on_target[:, None])
        if grad_bias is not None:
            _add_product(grad_bias[None], (scale.T * HEADROOM).to(x.dtype), logits, 1 / HEADROOM)
            grad_bias.index_add_(0, columns, on_target)

    if smoothing:
        uniform = weights * (smoothing / loss.vocab_size)
        if grad_hidden is not None:
            grad_hidden.addr_(uniform, weight.sum(0, dtype=exact), alpha=-1)
        if grad_weight is not None:
            grad_weight -= uniform @ hidden.to(exact)
        if grad_bias is not None:
            grad_bias -= uniform.sum()
    parameter_grads = (None if grad is None else grad[:width] for grad in (grad_weight, grad_bias))
    return losses.where(counted, 0), [grad_hidden, *parameter_grads]


def _without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: CrossEntropy, compiled: bool, training: bool, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.loss, ctx.compiled, ctx.needs = loss, compiled, ctx.needs_input_grad[3:6]
        ahead = training and loss.reduction != "none"
        with _without_autocast(inputs[0].device):
            losses, grads = _sweep(inputs, loss, compiled, ctx.needs if ahead else [False] * 3, None)
        ctx.grads = grads if ahead else None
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
        return None, None, None, *(None if grad is None else grad.mul_(factor) for grad in grads), None


def fused_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, loss: CrossEntropy, compiled: bool
) -> Tensor:
    """The cross entropy of `F.linear(hidden, weight, bias)`. The gradient of `hidden` is partial."""
    if hidden.is_cpu and hidden.dtype == torch.float16:
        hidden = hidden.float()  # a sum over a chunk can overflow where the product has no wider result
    inputs = hidden.unsqueeze(0).flatten(0, -2), weight, bias, target.flatten()
    result = _FusedLoss.apply(loss, compiled, torch.is_grad_enabled(), *inputs)
    return result.view(target.shape) if loss.reduction == "none" else result / loss.divisor(target)
