"""Samples of differing lengths, and how they are padded into a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .batch import IGNORE, Batch


@dataclass(frozen=True)
class Sample:
    """One row of a `Batch`, which explains the fields, before it is padded.

    Attributes:
        per_token: extras with an entry for each target, which are padded with zeros.
        per_sample: extras that have one shape in all samples.
    """

    tokens: np.ndarray
    targets: np.ndarray
    document_ids: np.ndarray | None = None
    token_type_ids: np.ndarray | None = None
    per_token: dict[str, np.ndarray] = field(default_factory=dict)
    per_sample: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.tokens)

    def cut(self, length: int) -> Self:
        """Its first `length` positions."""
        arrays: dict = {name: x[:length] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **arrays, per_token={name: x[:length] for name, x in self.per_token.items()})


def collate(samples: Sequence[Sample], context: int, first_sample: int, *, is_causal: bool) -> Batch:
    """Pad each sample on the right to `context`, so that its row does not depend on the others in the batch.

    >>> samples = [Sample(np.array([5, 6]), np.array([6, 7])), Sample(np.array([8]), np.array([9]))]
    >>> collate(samples, 3, 0, is_causal=True).targets.tolist()
    [[6, 7, -100], [9, -100, -100]]
    """
    targets = _padded([sample.targets for sample in samples], context, IGNORE)
    is_real = torch.arange(context) < torch.tensor([[len(sample)] for sample in samples])
    document_ids = _padded_if_any([sample.document_ids for sample in samples], context)
    if not is_causal and not is_real.all() and document_ids is None:
        document_ids = torch.zeros_like(targets)
    if document_ids is not None:  # the padding is a document of its own, so that no token attends to it
        document_ids = torch.where(is_real, document_ids, document_ids.amax(1, keepdim=True) + 1)

    extras = {name: _padded([s.per_token[name] for s in samples], context) for name in samples[0].per_token}
    for name in samples[0].per_sample:
        extras[name] = torch.from_numpy(np.stack([sample.per_sample[name] for sample in samples]))
    return Batch(
        tokens=_padded([sample.tokens for sample in samples], context),
        targets=targets,
        document_ids=document_ids,
        selected=None if is_causal else (targets.flatten() != IGNORE).nonzero().flatten(),
        first_sample=first_sample,
        attention_mask=is_real,
        token_type_ids=_padded_if_any([sample.token_type_ids for sample in samples], context),
        extras=extras,
    )


def _padded(rows: Sequence[np.ndarray], context: int, filler: int = 0) -> Tensor:
    padded = np.full((len(rows), context, *rows[0].shape[1:]), filler, rows[0].dtype)
    for place, row in zip(padded, rows, strict=True):
        place[: len(row)] = row
    return torch.from_numpy(padded)


def _padded_if_any(rows: Sequence[np.ndarray | None], context: int) -> Tensor | None:
    """A row that is missing is all zeros."""
    if all(row is None for row in rows):
        return None
    return _padded([np.zeros(0, np.int64) if row is None else row for row in rows], context)
