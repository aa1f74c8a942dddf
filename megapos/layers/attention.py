"""Self-attention, split by heads."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.types import Device

from megapos.layers.architecture import Architecture
from megapos.layers.band import Band
from megapos.layers.documents import Documents
from megapos.layers.init import InitMethod, init_method_normal, scaled_init_method_normal
from megapos.layers.kernels import attend
from megapos.layers.linear import ColumnParallelLinear, RowParallelLinear
from megapos.layers.masks import within_window
from megapos.layers.named_draws import draws_by_name
from megapos.layers.norm import Norm
from megapos.layers.rotary import rotate
from megapos.parallel.grid import Group, group_size


@dataclass(frozen=True)
class Sequences:
    """How the rows of a flat `[tokens, hidden]` tensor attend to each other, in one block.

    It carries that block's window and rotary base, so an attention module need not know its layer.

    Attributes:
        batch, length: the rows are `batch` sequences of `length`. Any further rows are padding, which
            makes the tokens divide evenly under sequence parallelism.
        mask: what each query sees. With None it sees every key, or with `causal` those up to itself.
        rotation: from `RotaryEmbedding`.
        first_key: the cached keys before this one are outside every query's window, and `mask` omits them.
    """

    batch: int
    length: int
    causal: bool
    mask: Tensor | BlockMask | Band | Documents | None = None
    rotation: Tensor | None = None
    first_key: int = 0

    def rotate(self, x: Tensor) -> Tensor:
        """Give queries or keys, `[batch, length, heads, head_dim]`, any rotary positions."""
        return x if self.rotation is None else rotate(x, self.rotation)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0) -> Tensor:
        """Scaled dot-product attention under the mask, on `[batch, heads, length, head_dim]`."""
        mask = self.mask
        if self.first_key:
            k, v = k[:, :, self.first_key :], v[:, :, self.first_key :]
        if isinstance(mask, BlockMask):
            flex: Any = flex_attention if torch.compiler.is_compiling() else _compiled(flex_attention)
            return flex(q, k, v, block_mask=mask, enable_gqa=q.shape[1] != k.shape[1])
        if isinstance(mask, Documents):
            return mask.attend(q, k, v, dropout)
        if isinstance(mask, Band):
            blocks = attend(*mask.cut(q, k, v), mask.visible, False, dropout)
            return mask.join(blocks, len(q), q.shape[2], k.shape[2])
        return attend(q, k, v, mask, self.causal and mask is None, dropout)


class LayerCache:
    """The keys and values that one layer has seen so far, for this rank's heads."""

    def __init__(self) -> None:
        self.length = 0
        self._storage: Tensor | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append `[batch, heads, length, head_dim]` and return everything."""
        new, end = torch.stack([keys, values]), self.length + keys.shape[2]
        if self._storage is None:
            self._storage = new
        else:
            if end > self._storage.shape[3]:  # doubling keeps the copying linear in the length
                self._storage = F.pad(self._storage, (0, 0, 0, end))
            self._storage[:, :, :, self.length : end] = new
        self.length = end
        return self._storage[0, :, :, :end], self._storage[1, :, :, :end]


@functools.cache
def _compiled(function: Callable) -> Callable:
    return torch.compile(function)


def block_mask(
    ids: Tensor, causal: bool, window: int = 0, real: Tensor | None = None, document_ids: Tensor | None = None
) -> BlockMask:
    """FlexAttention's mask for `[batch, length]` ids. It lists the blocks to visit, and the rest are skipped.

    It needs a window or documents. `real` is False for padding.
    """

    def visible(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        conditions = []
        if window:
            conditions.append(within_window(query, key, window, causal))
        elif causal:
            conditions.append(query >= key)
        if real is not None:
            conditions.append(real[sample, key])
        if document_ids is not None:
            conditions.append(document_ids[sample, query] == document_ids[sample, key])
        return functools.reduce(torch.logical_and, conditions)

    batch, length = ids.shape
    distinct_samples = None if real is None and document_ids is None else batch
    return _compiled(create_block_mask)(visible, distinct_samples, None, length, length, device=ids.device)


def output_init(architecture: Architecture) -> InitMethod:
    """For the projections that write to the residual stream."""
    std = 0.0 if architecture.zero_init else architecture.init_std
    return scaled_init_method_normal(std, architecture.layers)


class Attention(nn.Module):
    """Each rank attends with its own heads, between a fused column layer and a row layer.

    It takes `[batch, length, hidden]` or the same tokens flat, and returns that shape. With
    `sequence_parallel` they are this rank's slice of the flat tokens.
    """

    @draws_by_name
    def __init__(
        self,
        architecture: Architecture,
        group: Group = None,
        sequence_parallel: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        parts = tuple(
            heads * architecture.head_dim
            for heads in (architecture.heads, architecture.kv_heads, architecture.kv_heads)
        )
        self.widths = [part // group_size(group) for part in parts]
        self.head_dim, self.dropout = architecture.head_dim, architecture.attention_dropout
        self.qkv = ColumnParallelLinear(
            architecture.hidden,
            sum(parts),
            architecture.bias or architecture.qkv_bias,
            group=group,
            init_method=init_method_normal(architecture.init_std),
            sequence_parallel=sequence_parallel,
            device=device,
            dtype=dtype,
            parts=parts,
        )
        self.query_norm, self.key_norm = (
            Norm(
                architecture.head_dim,
                rms=True,
                eps=architecture.norm_eps,
                bias=False,
                group=group,
                device=device,
                dtype=dtype,
            )
            if architecture.qk_norm
            else nn.Identity()
            for _ in range(2)
        )
        self.output = RowParallelLinear(
            parts[0],
            architecture.hidden,
            architecture.bias,
            group=group,
            init_method=output_init(architecture),
            sequence_parallel=sequence_parallel,
            device=device,
            dtype=dtype,
        )

    def forward(self, x: Tensor, sequences: Sequences, cache: LayerCache | None = None) -> Tensor:
        qkv = self.qkv(x.flatten(0, -2))
        tokens = sequences.batch * sequences.length
        padding = len(qkv) - tokens
        has_padding = torch.compiler.is_compiling() or padding > 0  # one compiled graph serves any amount
        q, k, v = (
            part.view(sequences.batch, sequences.length, -1, self.head_dim)
            for part in (qkv[:tokens] if has_padding else qkv).split(self.widths, -1)
        )
        q = sequences.rotate(self.query_norm(q).to(v.dtype))
        k = sequences.rotate(self.key_norm(k).to(v.dtype))
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(k, v)
        mixed = sequences.attend(q, k, v, self.dropout if self.training else 0.0)
        mixed = mixed.transpose(1, 2).reshape(tokens, -1)
        return self.output(F.pad(mixed, (0, 0, 0, padding)) if has_padding else mixed).view(x.shape)
