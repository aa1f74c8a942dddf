"""What the ids, padding and documents of one pass mean: each token's position, and what it sees."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from megapos.layers.architecture import Architecture
from megapos.layers.attention import Sequences, block_mask
from megapos.layers.band import Band, block_and_span
from megapos.layers.documents import SHORT_ROW, Documents
from megapos.layers.masks import extended_attention_mask, position_ids, within_window

NARROWEST_FLEX_HEAD = 16


@dataclass(frozen=True)
class Inputs:
    """The arguments of one pass through a model.

    Attributes:
        ids: `[batch, length]`.
        attention_mask, document_ids: `[batch, cached + length]`, or None.
        cached: the number of earlier tokens, whose keys and values a cache holds.
        training: whether dropout is on.
    """

    architecture: Architecture
    ids: Tensor
    attention_mask: Tensor | None
    document_ids: Tensor | None
    cached: int
    training: bool

    def __post_init__(self) -> None:
        if self.ids.dim() != 2 or not self.ids.numel():
            raise ValueError(f"input_ids must be [batch, length], but has shape {tuple(self.ids.shape)}")
        for name, given in {"attention_mask": self.attention_mask, "document_ids": self.document_ids}.items():
            if given is not None and given.shape != (len(self.ids), self.keys):
                raise ValueError(
                    f"{name} must cover {self.cached} cached and {self.length} new tokens of {len(self.ids)} "
                    f"samples, but has shape {tuple(given.shape)}"
                )

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    @property
    def keys(self) -> int:
        return self.cached + self.length

    @property
    def causal(self) -> bool:
        return self.architecture.kind == "gpt" and self.length > 1

    @property
    def can_flex(self) -> bool:
        """FlexAttention has no backward pass on the CPU, no dropout and no narrow heads."""
        has_dropout = self.training and self.architecture.attention_dropout > 0
        is_wide_enough = self.architecture.head_dim >= NARROWEST_FLEX_HEAD
        return self.ids.is_cuda and is_wide_enough and not has_dropout and not self.cached

    def positions(self) -> Tensor:
        """`[batch or 1, length]`. RoBERTa's padding id takes no position, and is given -1."""
        mask, limit = self.attention_mask, self.architecture.max_positions
        if mask is None and self.document_ids is None and self.keys > limit:
            raise ValueError(f"{self.keys} tokens are beyond the {limit} positions")
        if self.architecture.position_offset:
            is_padding = self.ids == self.architecture.position_offset - 1
            mask = ~is_padding if mask is None else mask * ~is_padding
            positions = position_ids(self.ids, mask=mask, document_ids=self.document_ids)
            return positions.masked_fill(is_padding, -1)
        if mask is None and self.document_ids is None:
            return torch.arange(self.cached, self.keys, device=self.ids.device).unsqueeze(0)
        return position_ids(self.ids, mask=mask, document_ids=self.document_ids, offset=self.cached)

    def sequences(self, window: int, rotation: Tensor | None) -> Sequences:
        """For the layers with this window, or with 0 for those that have none."""
        if not 0 < window < self.keys:
            return Sequences(len(self.ids), self.length, self.causal, self._full_mask(), rotation)
        first_key = max(self.cached - (window - 1), 0)
        mask = self._window_mask(window, first_key)
        return Sequences(len(self.ids), self.length, self.causal, mask, rotation, first_key)

    def _full_mask(self) -> Tensor | BlockMask | Documents | None:
        if self.attention_mask is None and self.document_ids is None:
            if not self.cached or self.length == 1:
                return None
        elif self.attention_mask is None and self.can_flex:
            return block_mask(self.ids, self.causal, document_ids=self.document_ids)
        elif self.attention_mask is None and self.ids.is_cpu and self.length > SHORT_ROW and not self.cached:
            assert self.document_ids is not None
            return Documents(self.document_ids, self.causal)
        real = self._real()[:1] if self.attention_mask is None else self._real()
        return extended_attention_mask(
            real, causal=self.causal, query_length=self.length, document_ids=self.document_ids
        )

    def _window_mask(self, window: int, first_key: int) -> Tensor | BlockMask | Band | None:
        """It covers the keys from `first_key` on."""
        if self.length == 1 and self.attention_mask is None and self.document_ids is None:
            return None
        if self.can_flex:
            real = None if self.attention_mask is None else self._real()
            return block_mask(self.ids, self.causal, window, real, self.document_ids)
        real = self._real()[:, first_key:]
        documents = None if self.document_ids is None else self.document_ids[:, first_key:]
        if self.length > block_and_span(window, self.causal)[1]:
            return Band.of(real, documents, window, self.causal)
        # So few queries would save nothing by being cut into blocks.
        keys = torch.arange(real.shape[1], device=real.device)
        near = within_window(keys[-self.length :, None], keys, window, self.causal)
        return near & extended_attention_mask(real, query_length=self.length, document_ids=documents)

    def _real(self) -> Tensor:
        """`[batch, keys]`, False for padding. `positions` has checked that the mask holds only 0 and 1."""
        if self.attention_mask is None:
            return self.ids.new_ones((len(self.ids), self.keys), dtype=torch.bool)
        return self.attention_mask.bool()
