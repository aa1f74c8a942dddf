"""Turns windows of a corpus into inputs and targets, for causal and for masked language modelling."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from .batch import IGNORE, Batch
from .corpus import Corpus
from .framing import Frame, Slots
from .masking import Masking
from .token_file import verified_reads

Window = tuple[Corpus, int]  # a corpus, and the number of a window in it


@dataclass(frozen=True)
class Objective(ABC):
    """Cuts a corpus into consecutive windows, and makes a row of a batch from each.

    Attributes:
        context: the length of a row.
        isolate: whether documents are kept from attending to each other.
        end_of_text_id: marks the documents of files that have no index; None if it is not known.
    """

    context: int
    isolate: bool
    end_of_text_id: int | None

    @property
    @abstractmethod
    def stride(self) -> int:
        """The tokens from one window to the next."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The tokens in a window."""

    @abstractmethod
    def batch(self, windows: Sequence[Window], keys: np.ndarray, first_sample: int) -> Batch:
        """A row for each window. Its entry in `keys` seeds its randomness."""

    def count(self, corpus: Corpus, *, partial: bool) -> int:
        """How many whole windows `corpus` has, plus the last `partial` one if that has a target."""
        whole, rest = divmod(max(len(corpus) - (self.width - self.stride), 0), self.stride)
        return whole + 1 if partial and rest else whole

    def _read(self, windows: Sequence[Window]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`[rows, width]` each: the tokens, which of them are real, and where documents begin."""
        rows = len(windows)
        tokens = np.zeros((rows, self.width), np.int64)
        begins = np.zeros((rows, self.width), bool)
        lengths = np.zeros((rows, 1), np.int64)
        for row, (corpus, window) in enumerate(windows):
            lengths[row] = corpus.read(window * self.stride, tokens[row])
            if self.isolate:
                starts = corpus.document_starts(window * self.stride, self.width, self.end_of_text_id)
                begins[row, starts] = True
        begins[:, 0] = False
        return tokens, np.arange(self.width) < lengths, begins


@dataclass(frozen=True)
class CausalObjective(Objective):
    """Each token predicts the next. Windows share one token, so that none goes unpredicted."""

    @property
    def stride(self) -> int:
        return self.context

    @property
    def width(self) -> int:
        return self.context + 1

    def batch(self, windows: Sequence[Window], keys: np.ndarray, first_sample: int) -> Batch:
        with verified_reads():
            tokens, real, begins = self._read(windows)
        return Batch(  # padding needs no mask: it comes last, and attention only looks back
            tokens=torch.from_numpy(tokens[:, :-1].copy()),
            targets=torch.from_numpy(np.where(real[:, 1:], tokens[:, 1:], IGNORE)),
            document_ids=torch.from_numpy(begins[:, :-1].cumsum(1)) if self.isolate else None,
            first_sample=first_sample,
        )


@dataclass(frozen=True)
class MaskedObjective(Objective):
    """BERT's objective: some tokens are hidden by `masking`, and are predicted from the rest."""

    masking: Masking

    @property
    def stride(self) -> int:
        return self.context

    @property
    def width(self) -> int:
        return self.stride

    def batch(self, windows: Sequence[Window], keys: np.ndarray, first_sample: int) -> Batch:
        with verified_reads():
            tokens, real, begins = self._read(windows)
        begins[:, 1:] |= real[:, :-1] & ~real[:, 1:]  # padding is a document of its own

        targets = self.masking.hide(tokens, real, keys)
        return Batch(
            tokens=torch.from_numpy(tokens),
            targets=torch.from_numpy(targets),
            document_ids=torch.from_numpy(begins.cumsum(1)) if self.isolate or not real.all() else None,
            selected=torch.from_numpy(np.flatnonzero(targets != IGNORE)),
            first_sample=first_sample,
        )


@dataclass(frozen=True)
class FramedMaskedObjective(MaskedObjective):
    """Masked LM for a tokenizer that frames its inputs. An input is a document's part of a row if documents
    are isolated, and otherwise the whole row. `framing.py` explains the windows.

    Attributes:
        frame: what each input begins and ends with.
        cache: keeps the positions of documents, for files that have no index.
    """

    frame: Frame
    cache: Path
    _slots: dict[Corpus, Slots] = field(default_factory=dict, compare=False, repr=False)

    @property
    def stride(self) -> int:
        return self.context - len(self.frame)

    def count(self, corpus: Corpus, *, partial: bool) -> int:
        whole, rest = divmod(len(self._slots_of(corpus) if self.isolate else corpus), self.stride)
        return whole + 1 if partial and rest else whole

    def _read(self, windows: Sequence[Window]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = len(windows)
        tokens = np.zeros((rows, self.context), np.int64)
        begins = np.zeros((rows, self.context), bool)
        lengths = np.zeros((rows, 1), np.int64)
        for row, (corpus, window) in enumerate(windows):
            lengths[row] = self.frame.pack(*self._window(corpus, window), tokens[row], begins[row])
        return tokens, np.arange(self.context) < lengths, begins

    def _window(self, corpus: Corpus, window: int) -> tuple[np.ndarray, list[int]]:
        """Its tokens as they are stored, and where isolated documents begin among them."""
        start, stop = window * self.stride, min((window + 1) * self.stride, len(corpus))
        starts = []
        if self.isolate:
            slots = self._slots_of(corpus)
            start, stop = slots.position(start), slots.position(start + self.stride)
            starts = corpus.document_starts(start, stop - start, self.end_of_text_id)
        tokens = np.empty(stop - start, np.int64)
        corpus.read(start, tokens)
        return tokens, starts

    def _slots_of(self, corpus: Corpus) -> Slots:
        if corpus not in self._slots:
            self._slots[corpus] = Slots(corpus, self.frame, self.cache)
        return self._slots[corpus]
