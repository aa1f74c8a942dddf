"""Packs documents into BERT's rows so that every input has its own frame: `[CLS] text [SEP]`.

A row is a window of a corpus, so its first and last documents are usually cut, and a token file may hold
no frames at all. To make room for them, imagine that spare slots stand before each document, as many as its
frame lacks in the file. A window is `context - len(frame)` slots of that longer stream. Whatever it holds
then fits into a row once each part is framed, and it is still found directly from its number.
"""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from .corpus import Corpus


@dataclass(frozen=True)
class Frame:
    """The ids before and after each input, and the one that ends a document in a file."""

    opening: tuple[int, ...]
    closing: tuple[int, ...]
    end_of_text_id: int

    def __len__(self) -> int:
        return len(self.opening) + len(self.closing)

    def inputs(self, tokens: np.ndarray, begins: np.ndarray) -> list[list[int]]:
        """Each part of a window, framed once. `begins` is True where a document does."""
        marks, inputs = {*self.opening, *self.closing, self.end_of_text_id}, []
        for start, stop in pairwise([0, *np.flatnonzero(begins).tolist(), len(tokens)]):
            while start < stop and tokens[start] in marks:
                start += 1
            while start < stop and tokens[stop - 1] in marks:
                stop -= 1
            if start < stop:
                inputs.append([*self.opening, *tokens[start:stop].tolist(), *self.closing])
        return inputs


class Slots:
    """A corpus with spare slots before its documents. `len` counts its tokens and those slots."""

    def __init__(self, corpus: Corpus, frame: Frame, cache: Path) -> None:
        self._corpus = corpus
        self._spare = [max(len(frame) - file.stored_frame, 0) for file in corpus.files]
        self._tables = [
            file.document_table(frame.end_of_text_id, cache) if spare else (0, int)
            for file, spare in zip(corpus.files, self._spare, strict=True)
        ]
        sizes = (len(file) + self._spare[i] * self._tables[i][0] for i, file in enumerate(corpus.files))
        self._edges = list(accumulate(sizes, initial=0))
        self._first, self._stop = self._slot(corpus.start), self._slot(corpus.stop)

    def __len__(self) -> int:
        return self._stop - self._first

    def position(self, slot: int) -> int:
        """How many of the corpus's tokens come before a slot."""
        slot += self._first
        if slot >= self._stop:
            return len(self._corpus)
        file = bisect_right(self._edges, slot) - 1
        slot -= self._edges[file]
        (count, start_of), spare = self._tables[file], self._spare[file]
        begun = bisect_right(range(count), slot, key=lambda document: start_of(document) + spare * document)
        position = max(slot - spare * begun, start_of(begun - 1)) if begun else slot
        return self._corpus.edges[file] + position - self._corpus.start

    def _slot(self, position: int) -> int:
        """The first slot that belongs to a token, which is counted from the start of the first file."""
        file = bisect_right(self._corpus.edges, position) - 1
        if file == len(self._tables):
            return self._edges[file]
        position -= self._corpus.edges[file]
        count, start_of = self._tables[file]
        return (
            self._edges[file]
            + position
            + self._spare[file] * bisect_right(range(count), position - 1, key=start_of)
        )
