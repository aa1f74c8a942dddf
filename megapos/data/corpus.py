"""Any number of token files, read as one stream of tokens."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import xxhash

from .token_file import TokenFile


@dataclass(frozen=True)
class Corpus:
    """Tokens `start` to `stop` of `files` laid end to end. Its methods count positions from `start`."""

    name: str
    files: Sequence[TokenFile]
    vocab_size: int
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def identity(self) -> dict[str, int | str]:
        content = " ".join(file.identity for file in self.files)
        return {"content": xxhash.xxh3_64_hexdigest(content.encode()), "start": self.start, "stop": self.stop}

    def split(self, held_out: int) -> "tuple[Corpus, Corpus]":
        """All but the last `held_out` tokens, and those."""
        cut = max(self.stop - held_out, self.start)
        return replace(self, stop=cut), replace(self, start=cut)

    def read(self, position: int, row: np.ndarray) -> int:
        """Fill `row` from `position` on. Returns how many tokens there were."""
        filled = 0
        for file, start, stop, column in self._stretches(position, len(row)):
            filled = column + stop - start
            row[column:filled] = file.read(start, stop, self.vocab_size)
        return filled

    def mark_documents(self, position: int, row: np.ndarray, end_of_text_id: int | None) -> None:
        """Set `row` to True wherever a document begins, from `position` on."""
        for file, start, stop, column in self._stretches(position, len(row)):
            row[file.document_starts(start, stop, end_of_text_id) - start + column] = True

    @cached_property
    def _edges(self) -> list[int]:
        return list(accumulate(map(len, self.files), initial=0))

    def _stretches(self, position: int, count: int) -> Iterator[tuple[TokenFile, int, int, int]]:
        """Each file that a window touches, the range within it, and where in the window that range goes."""
        first = at = self.start + position
        last = min(first + count, self.stop)
        while at < last:
            index = bisect_right(self._edges, at) - 1
            base, end = self._edges[index], min(self._edges[index + 1], last)
            yield self.files[index], at - base, end - base, at - first
            at = end
