"""Attention within a window, at a cost that follows the window and not the length.

The queries are cut into blocks. A block can see only a short span of keys, its own and those within the
window of its ends. So each block with its span is handed to the usual kernel as a sample of its own:

        keys ->
    q   # # . . . .
    u   # # # # . .      a causal window of 3, in blocks of 2
    e   . . # # # #

The spans overlap, and are views of the keys. A mask of `[block, span]` hides the corners, along with padding,
other documents, and the neighbouring sample where a span reaches past the end of its own.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megapos.layers.masks import within_window

SMALLEST_BLOCK = 32


def block_and_span(window: int, causal: bool) -> tuple[int, int]:
    """Smaller blocks waste less on their corners, and larger ones hold fewer gradients of each key."""
    reach = window - 1 if causal else 2 * (window - 1)
    block = SMALLEST_BLOCK * max(1, round(reach / (2 * SMALLEST_BLOCK)))
    return block, block + reach


@dataclass(frozen=True)
class Band:
    """The mask of a window, block by block.

    Attributes:
        visible: `[batch x blocks, 1, block, span]`, True where a query sees a key.
        before: how many keys of a span precede its block.
    """

    visible: Tensor
    before: int

    @classmethod
    def of(cls, real: Tensor, document_ids: Tensor | None, window: int, causal: bool) -> "Band":
        """`real` is False for padding. It and `document_ids` are `[batch, keys]`."""
        (block, span), before = block_and_span(window, causal), window - 1

        def by_span(values: Tensor) -> Tensor:
            after = span - block - before + -values.shape[1] % block
            return F.pad(values, (before, after)).unfold(1, span, block).flatten(0, 1)

        keys = torch.arange(span, device=real.device)
        queries = keys[before : before + block, None]
        visible = within_window(queries, keys, window, causal) & by_span(real)[:, None]
        if document_ids is not None:
            documents = by_span(document_ids)
            visible = visible & (documents[:, before : before + block, None] == documents[:, None])
        return cls(visible.unsqueeze(1), before)

    def cut(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From `[batch, heads, length, head_dim]` to `[batch x blocks, heads, block or span, head_dim]`."""
        block, span = self.visible.shape[2:]
        cached, filler = k.shape[2] - q.shape[2], -k.shape[2] % block

        def spans(x: Tensor) -> Tensor:
            tokens = _pad_tokens(x.transpose(1, 2), 0, filler).flatten(0, 1)
            return _pad_tokens(tokens, self.before, span - block - self.before).unfold(0, span, block).mT

        blocks = _pad_tokens(q.transpose(1, 2), cached, filler).unflatten(1, (-1, block)).flatten(0, 1)
        return blocks.transpose(1, 2), spans(k), spans(v)

    @staticmethod
    def join(blocks: Tensor, batch: int, queries: int, keys: int) -> Tensor:
        """From the result of each block back to `[batch, heads, queries, head_dim]`."""
        tokens = blocks.transpose(1, 2).unflatten(0, (batch, -1)).flatten(1, 2)
        return tokens[:, keys - queries : keys].transpose(1, 2)


def _pad_tokens(x: Tensor, before: int, after: int) -> Tensor:
    """`x` is `[..., tokens, heads, head_dim]`."""
    return F.pad(x, (0, 0, 0, 0, before, after)) if before or after else x
