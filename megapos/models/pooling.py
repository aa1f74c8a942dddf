"""Where each text of a batch lies: in a row of its own, or end to end with the others in one row.

`first_tokens` and `last_tokens` give a flat index for each text. `means` takes `[batch, length, hidden]`.
"""

import torch
from torch import Tensor

from megapos.layers.cross_entropy import at_least_fp32


class Rows:
    """The padding may be on either side."""

    def __init__(self, ids: Tensor, attention_mask: Tensor | None) -> None:
        self._real = torch.ones_like(ids) if attention_mask is None else attention_mask.long()
        self._row_starts = torch.arange(len(ids), device=ids.device) * ids.shape[-1]

    def first_tokens(self) -> Tensor:
        return self._row_starts + self._real.argmax(-1)  # of equal maxima, it gives the first

    def last_tokens(self) -> Tensor:
        return self._row_starts + self._real.cumsum(-1).argmax(-1)

    def means(self, hidden: Tensor) -> Tensor:
        return (hidden * self._real[..., None]).sum(1) / self._real.sum(1, keepdim=True)


class EndToEnd:
    """`numbers` has the number of each token's text, rising from 0. The host waits for no value."""

    def __init__(self, numbers: Tensor, count: int) -> None:
        self._numbers = numbers
        self._edges = torch.searchsorted(numbers, torch.arange(count + 1, device=numbers.device))

    def first_tokens(self) -> Tensor:
        return self._edges[:-1]

    def last_tokens(self) -> Tensor:
        return self._edges[1:] - 1

    def means(self, hidden: Tensor) -> Tensor:
        exact, lengths = hidden[0].to(at_least_fp32(hidden.dtype)), self._edges.diff()
        totals = exact.new_zeros(len(lengths), exact.shape[1]).index_add(0, self._numbers, exact)
        return (totals / lengths[:, None]).to(hidden.dtype)
