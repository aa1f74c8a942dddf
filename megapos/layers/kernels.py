"""What makes the kernels fast: the choice of one for attention, and the sizes that suit a CPU's."""

import torch
import torch.nn.functional as F
from torch import Tensor

SHORT = 512  # keys up to which it is worth keeping a CPU's attention weights for the backward pass


def filler_rows(stream: Tensor) -> int:
    """How many rows to add to a `[tokens, hidden]` stream whose length differs from batch to batch.

    For 16-bit products a CPU generates and keeps a kernel for every shape. With a new length in each step
    that takes time, and the kept kernels fragment the heap by megabytes a step. About 1% more rows leave 32
    lengths between one power of two and the next.
    """
    if not stream.is_cpu or (stream.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")):
        return 0
    return -len(stream) % max(2 ** len(stream).bit_length() // 64, 1)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, dropout: float) -> Tensor:
    """On `[batch, heads, length, head_dim]`. `mask` is True where a query sees a key."""
    if q.is_cpu and q.dtype == torch.bfloat16 and k.shape[2] <= SHORT and not dropout:
        return _attend_by_products(q, k, v, mask, causal)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, enable_gqa=q.shape[1] != k.shape[1])


def _attend_by_products(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """SDPA as two batched products, which on a CPU in bf16 are several times faster than its kernel."""
    batch, heads, length, width = q.shape
    k, v = (x.unsqueeze(2).expand(-1, -1, heads // x.shape[1], -1, -1).flatten(0, 2) for x in (k, v))
    lowest = torch.finfo(q.dtype).min  # not -inf, which would make NaN of a row that sees nothing
    bias = q.new_full((length, length), lowest).triu(1) if causal else q.new_zeros(())
    scores = torch.baddbmm(bias, q.flatten(0, 1), k.mT, alpha=width**-0.5)
    if mask is not None:
        scores = (scores.unflatten(0, (batch, heads)) + (~mask).to(q.dtype) * lowest).flatten(0, 1)
    return (scores.softmax(-1) @ v).view(batch, heads, length, width)
