"""A tensor that is put together only where it is sliced."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Stacked:
    """The rows of several tensors, or of anything that slices like them. Slicing copies only the slice.

    >>> Stacked([torch.zeros(2), torch.ones(3)])[1:3]
    tensor([0., 1.])
    """

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts
        self.shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])

    def __getitem__(self, index: Any) -> Tensor:
        rows, *columns = index if isinstance(index, tuple) else (index,)
        start, stop, _ = (slice(None) if rows is ... else rows).indices(self.shape[0])
        pieces = []
        for part in self._parts:
            count = part.shape[0]
            pieces.append(part[slice(min(max(start, 0), count), min(max(stop, 0), count)), *columns])
            start, stop = start - count, stop - count
        return torch.cat(pieces)
