"""Packs documents into BERT's rows so that every input has its own frame: `[CLS] text [SEP]`.

A row is a window of a corpus, so its first and last documents are usually cut, and a token file may hold
no frames at all. To make room for them, imagine that spare slots stand before each document, as many as its
frame lacks in the file. A window is `context - len(frame)` slots of that longer stream. Whatever it holds
then fits into a row once each part is framed, and it is still found directly from its number.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from .content import create_once, hash_of
from .corpus import Corpus
from .token_file import TokenFile

SCAN_SIZE = 1 << 22  # tokens


@dataclass(frozen=True)
class Frame:
    """The ids before and after each input, and the one that ends a document in a file."""

    opening: tuple[int, ...]
    closing: tuple[int, ...]
    end_of_text_id: int

    def __len__(self) -> int:
        return len(self.opening) + len(self.closing)

    @cached_property
    def _marks(self) -> set[int]:
        return {*self.opening, *self.closing, self.end_of_text_id}

    def pack(self, tokens: np.ndarray, starts: list[int], row: np.ndarray, begins: np.ndarray) -> int:
        """Write a window into `row` with each part framed once, and return how many ids that took.

        `starts` says where documents begin in `tokens`. `begins` is set to True where they do in `row`.
        """
        column = 0
        for start, stop in pairwise([0, *starts, len(tokens)]):
            while start < stop and tokens.item(start) in self._marks:
                start += 1
            while start < stop and tokens.item(stop - 1) in self._marks:
                stop -= 1
            if start < stop:
                begins[column] = column > 0
                for token in self.opening:
                    row[column] = token
                    column += 1
                row[column : column + stop - start] = tokens[start:stop]
                column += stop - start
                for token in self.closing:
                    row[column] = token
                    column += 1
        return column


class Slots:
    """A corpus with spare slots before its documents. `len` counts its tokens and those slots."""

    def __init__(self, corpus: Corpus, frame: Frame, cache: Path) -> None:
        self._corpus = corpus
        self._files = [FileSlots(file, frame, cache) for file in corpus.files]
        self._edges = list(accumulate(map(len, self._files), initial=0))
        self._first, self._stop = self._slot(corpus.start), self._slot(corpus.stop)

    def __len__(self) -> int:
        return self._stop - self._first

    def position(self, slot: int) -> int:
        """How many of the corpus's tokens come before a slot."""
        slot += self._first
        if slot >= self._stop:
            return len(self._corpus)
        file = bisect_right(self._edges, slot) - 1
        before_the_file = self._corpus.edges[file] - self._corpus.start
        return before_the_file + self._files[file].position(slot - self._edges[file])

    def _slot(self, position: int) -> int:
        """The first slot that belongs to a token, which is counted from the start of the first file."""
        file = bisect_right(self._corpus.edges, position) - 1
        if file == len(self._files):
            return self._edges[file]
        return self._edges[file] + self._files[file].slot(position - self._corpus.edges[file])


class FileSlots:
    """The slots of one file. If its documents lack their frame, the cache keeps the first slot of each."""

    def __init__(self, file: TokenFile, frame: Frame, cache: Path) -> None:
        self._size = len(file)
        self._spare = spare = max(len(frame) - file.stored_frame, 0)

        def scan(output: Path) -> None:
            documents = 0
            with (draft := output.with_suffix(".partial")).open("wb") as table:
                for first in range(0, len(file), SCAN_SIZE):
                    last = min(first + SCAN_SIZE, len(file))
                    starts = file.document_starts(first, last, frame.end_of_text_id)
                    table.write((starts + spare * (documents + np.arange(len(starts)))).astype("<i8").data)
                    documents += len(starts)
            draft.replace(output)

        if spare:
            key = hash_of(file.digest, file.index_digest, file.dtype.name, frame.end_of_text_id, spare)
            self._first_slots = TokenFile(create_once(cache / "files" / f"{key}.slots", scan), "<i8")
            self._size += spare * len(self._first_slots)

    def __len__(self) -> int:
        return self._size

    def position(self, slot: int) -> int:
        """How many tokens come before a slot."""
        if not self._spare:
            return slot
        first_slots = self._first_slots.tokens
        begun = int(first_slots.searchsorted(slot, "right"))
        if not begun:
            return slot
        document_start = first_slots.item(begun - 1) - self._spare * (begun - 1)
        return max(slot - self._spare * begun, document_start)

    def slot(self, position: int) -> int:
        """The first slot that belongs to a token."""
        return bisect_left(range(self._size), position, key=self.position)
