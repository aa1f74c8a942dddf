"""Any number of token files, read as one stream of tokens."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np
import xxhash

from .token_file import TokenFile


def joint_hash(hashes: Iterable[str]) -> str:
    return xxhash.xxh3_64_hexdigest(" ".join(hashes).encode())


@dataclass(frozen=True, eq=False)
class Corpus:
    """Tokens `start` to `stop` of `files` laid end to end. Its methods count positions from `start`.

    `origins` has a hash of each file that the user named, by its path: the raw file, where one was tokenized.
    """

    name: str
    files: Sequence[TokenFile]
    vocab_size: int
    start: int
    stop: int
    origins: Mapping[Path, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def identity(self) -> dict[str, int | str]:
        return {
            "content": joint_hash(file.digest for file in self.files),
            "start": self.start,
            "stop": self.stop,
        }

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

    def document_starts(self, position: int, count: int, end_of_text_id: int | None) -> list[int]:
        """Where documents begin among the `count` tokens from `position` on, counted from there."""
        return [
            document - start + column
            for file, start, stop, column in self._stretches(position, count)
            for document in file.document_starts(start, stop, end_of_text_id).tolist()
        ]

    @cached_property
    def edges(self) -> list[int]:
        """Where each file begins and the last one ends, counted from the first file and not from `start`."""
        return list(accumulate(map(len, self.files), initial=0))

    def _stretches(self, position: int, count: int) -> Iterator[tuple[TokenFile, int, int, int]]:
        """Each file that a window touches, the range within it, and where in the window that range goes."""
        first = at = self.start + position
        last = min(first + count, self.stop)
        while at < last:
            index = bisect_right(self.edges, at) - 1
            base, end = self.edges[index], min(self.edges[index + 1], last)
            yield self.files[index], at - base, end - base, at - first
            at = end
