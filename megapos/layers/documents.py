"""Attention within packed documents on a CPU, at a cost that follows their lengths and not the row's.

Documents of about one length are gathered into a bucket, one to a row, and the usual kernel runs on each
bucket. Their results are then put back where the tokens came from:

    a a a a b c c c d      ->      a a a a      b
                                   c c c .      d

The buckets differ from batch to batch. To a compiled model the whole of this is therefore one operator, whose
shapes are only those of its inputs. A GPU has FlexAttention for the same job.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megapos.layers.cross_entropy import at_least_fp32
from megapos.layers.kernels import attend
from megapos.layers.masks import extended_attention_mask

SHORT_ROW = 128  # up to this length, masking the whole row is as fast as moving its tokens
NARROWEST_BUCKET, WIDEST_IN_FP32 = 16, 64
MOVING_COST = 64  # moving a token there and back takes about as long as attending to this many keys


def bucket_width(length: int) -> int:
    """The next of 16, 32, 48, 64, 96, 128, 192, ... Few widths mean few calls, of kernels that are cached.

    >>> [bucket_width(length) for length in (1, 17, 33, 49, 65, 97)]
    [16, 32, 48, 64, 96, 128]
    """
    step = max(2 ** (math.ceil(math.log2(length)) - 2), NARROWEST_BUCKET)
    return step * math.ceil(length / step)


@dataclass(frozen=True)
class Buckets:
    """Where the tokens of a batch go.

    Attributes:
        real: for each bucket, `[documents, 1, 1, width]`, False for the filler after a document.
        sources: for each place in the buckets, the flat token that it holds.
        places: for each flat token, its place in the buckets.
    """

    real: list[Tensor]
    sources: Tensor
    places: Tensor

    @classmethod
    def of(cls, document_ids: Tensor) -> "Buckets | None":
        """None if the documents are so long that buckets would save nothing."""
        batch, length = document_ids.shape
        ids, columns = document_ids.sort(stable=True)
        tokens = (columns + length * torch.arange(batch, device="cpu")[:, None]).flatten().numpy()
        is_start = np.ones((batch, length), bool)
        is_start[:, 1:] = (ids[:, 1:] != ids[:, :-1]).numpy()
        starts = np.flatnonzero(is_start)
        lengths = np.diff(starts, append=len(tokens))
        widths = np.array([min(bucket_width(one), length) for one in lengths.tolist()])
        if (widths * (widths + MOVING_COST)).sum() >= batch * length**2:
            return None

        real, sources = [], []
        for width in np.unique(widths):
            chosen, column = widths == width, np.arange(width)
            real.append(column < lengths[chosen, None])
            sources.append(tokens[starts[chosen, None] + np.where(real[-1], column, 0)])
        all_sources, all_real = np.concatenate(sources, axis=None), np.concatenate(real, axis=None)
        places = np.empty_like(tokens)
        places[all_sources[all_real]] = np.flatnonzero(all_real)
        masks = [torch.from_numpy(one)[:, None, None] for one in real]
        return cls(masks, torch.from_numpy(all_sources), torch.from_numpy(places))

    def cut(self, x: Tensor) -> list[Tensor]:
        """From `[batch, heads, length, head_dim]` to each bucket's `[documents, heads, width, head_dim]`."""
        gathered = x.transpose(1, 2).flatten(0, 1).index_select(0, self.sources)
        parts = gathered.split([real.numel() for real in self.real])
        return [
            part.unflatten(0, (len(real), -1)).transpose(1, 2)
            for part, real in zip(parts, self.real, strict=True)
        ]

    def join(self, parts: list[Tensor], batch: int) -> Tensor:
        """The reverse."""
        gathered = torch.cat([part.transpose(1, 2).flatten(0, 1) for part in parts])
        return gathered.index_select(0, self.places).unflatten(0, (batch, -1)).transpose(1, 2)


@dataclass(frozen=True)
class Documents:
    """The mask under which a token sees its own document alone. `ids` is `[batch, length]`, on the CPU."""

    ids: Tensor
    causal: bool

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0) -> Tensor:
        """Scaled dot-product attention on `[batch, heads, length, head_dim]`."""
        if not torch.compiler.is_compiling():
            return self._attend(q, k, v, dropout)
        if dropout:  # the operator's backward pass could not draw the same again
            return torch.compiler.disable(self._attend)(q, k, v, dropout)
        return _attend_in_documents(q, k, v, self.ids, self.causal)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        if (buckets := self._buckets) is None:
            return attend(q, k, v, self._whole_mask, False, dropout)
        parts = [
            self._attend_in_bucket(inputs, real, dropout)
            for real, *inputs in zip(buckets.real, *map(buckets.cut, (q, k, v)), strict=True)
        ]
        return buckets.join(parts, len(q))

    def _attend_in_bucket(self, inputs: list[Tensor], real: Tensor, dropout: float) -> Tensor:
        """Narrow buckets run in fp32. It is as fast, and needs no new kernel for each count of documents."""
        (q, k, v), dtype = inputs, inputs[0].dtype
        if real.shape[-1] <= WIDEST_IN_FP32:
            q, k, v = (x.to(at_least_fp32(dtype)) for x in inputs)
        mask = None if self.causal else real  # the filler comes last, so causal attention never sees it
        with torch.autocast("cpu", enabled=False):
            return attend(q, k, v, mask, self.causal, dropout).to(dtype)

    @cached_property
    def _buckets(self) -> Buckets | None:
        return Buckets.of(self.ids)

    @cached_property
    def _whole_mask(self) -> Tensor:
        return extended_attention_mask(None, causal=self.causal, document_ids=self.ids)


@torch.library.custom_op("megapos::attend_in_documents", mutates_args=())
def _attend_in_documents(q: Tensor, k: Tensor, v: Tensor, ids: Tensor, causal: bool) -> Tensor:
    return Documents(ids, causal)._attend(q, k, v, 0.0).contiguous()


@torch.library.custom_op("megapos::attend_in_documents_backward", mutates_args=())
def _gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, ids: Tensor, causal: bool) -> list[Tensor]:
    """It runs the forward pass again, since what that would save has shapes that depend on `ids`."""
    documents = Documents(ids, causal)
    _ = documents._buckets  # numpy cannot read the tensors that are made inside `vjp`
    backward = torch.func.vjp(lambda q, k, v: documents._attend(q, k, v, 0.0), q, k, v)[1]
    return [gradient.contiguous() for gradient in backward(grad)]


def _save_inputs(ctx: Any, inputs: tuple, output: Tensor) -> None:
    *tensors, ctx.causal = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(grad, *ctx.saved_tensors, ctx.causal), None, None


_attend_in_documents.register_fake(lambda q, k, v, ids, causal: q.new_empty(q.shape))
_gradients.register_fake(lambda grad, q, k, v, ids, causal: [x.new_empty(x.shape) for x in (q, k, v)])
_attend_in_documents.register_autograd(_backward, setup_context=_save_inputs)
