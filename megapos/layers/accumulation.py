"""Lets a layer add a weight's gradient straight to a trainer's fp32 sum.

Autograd would first write the gradient in the weight's own type, which may have only 16 bits, and the
trainer would then read it again. A trainer that keeps its own sums gives the weight an attribute
`gradient_sum`: a function that returns the tensor to add to, or None outside the trainer's backward pass.
A layer that has added to it returns no gradient to autograd.
"""

from collections.abc import Callable

import torch
from torch import Tensor

CACHED = 2**18  # elements that a CPU core keeps in its cache between passes

FindSum = Callable[[], Tensor | None]


def sum_finder(weight: Tensor) -> FindSum | None:
    """To be kept by the forward pass. A compiled pass cannot write to the sum, so it gets None."""
    return None if torch.compiler.is_compiling() else getattr(weight, "gradient_sum", None)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to a total that may be of a wider type."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif not left.is_cpu:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif left.dtype == torch.float16:  # a CPU's product has no wider result, and this one could overflow
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
    else:
        add_to(total, left @ right)


def add_to(total: Tensor, part: Tensor, factor: Tensor | None = None) -> None:
    """Add `part`, times a scalar `factor` if there is one, to a total that may be of a wider type."""
    totals, parts = [total], [part]
    if total.is_cpu and part.dtype != total.dtype and part.numel() > CACHED and not part.is_sparse:
        # A CPU first makes a wide copy of what it adds. By blocks, that copy stays in the cache.
        rows = max(1, CACHED // part[0].numel())
        totals, parts = list(total.split(rows)), list(part.split(rows))
    for block, addend in zip(totals, parts, strict=True):
        if factor is None:
            block.add_(addend)
        else:
            block.addcmul_(addend, factor)
