"""Packs whole conversations into rows of one length, with little room left over.

The plan is made from the counts of lengths alone, so its cost hardly grows with the corpus. A row takes the
longest conversation that is left, and then the combination of others that fills it best. That pattern of
lengths is repeated for as long as there are conversations for it. Which conversation of a length goes into
which row is drawn anew in each epoch, so epochs have other rows, but always as many.

Long conversations are planned as up to 1/64 longer than they are. That leaves few different lengths, so the
plan is quick at any context, and each conversation has more to trade places with.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator

import numpy as np

from .order import keyed_hash, shuffle

LENGTH_BITS = 7  # the leading bits of a length that the plan tells apart
GOOD_ENOUGH = 1 / 256  # the share of a row that may stay empty without a search for a better filling


class Packing:
    """Rows of `context` tokens for items of these `lengths`, none of which is longer than that.

    Attributes:
        rows: how many rows hold every item once.
        padding: the share of their positions that stays empty.

    >>> packing = Packing(np.array([5, 3, 4, 2, 2]), context=8)
    >>> [packing.items(row).tolist() for row in range(packing.rows)], packing.padding
    ([[0, 1], [2, 3, 4]], 0.0)
    """

    def __init__(self, lengths: np.ndarray, context: int) -> None:
        planned = _planned_lengths(context)[lengths]
        self._by_length = planned.argsort(kind="stable")
        self._counts = np.bincount(planned)
        self._starts = self._counts.cumsum() - self._counts  # of each length, in `_by_length`
        self._first_rows: list[int] = []  # of each pattern
        self._patterns: list[np.ndarray] = []  # each place's length, and how many of that went before it
        self.rows = 0
        placed: Counter[int] = Counter()
        for pattern, repeats in _patterns(self._counts, context):
            earlier = []
            for length in pattern:
                earlier.append(placed[length])
                placed[length] += repeats
            self._first_rows.append(self.rows)
            self._patterns.append(np.array([pattern, earlier]))
            self.rows += repeats
        self.padding = 1 - int(lengths.sum()) / (self.rows * context)

    def items(self, row: int, key: np.ndarray | None = None) -> np.ndarray:
        """The indices of a row's items. `key`, an array of one uint64, shuffles items of equal length."""
        pattern = bisect_right(self._first_rows, row) - 1
        lengths, earlier = self._patterns[pattern]
        among_equals = earlier + (row - self._first_rows[pattern])
        if key is not None:
            among_equals = shuffle(among_equals, self._counts[lengths], keyed_hash(key, lengths))
        return self._by_length[self._starts[lengths] + among_equals]


def _planned_lengths(context: int) -> np.ndarray:
    """Each length up to `context`, rounded up to `LENGTH_BITS` significant bits."""
    lengths = np.arange(context + 1, dtype=np.int32)
    _, bits = np.frexp(lengths)
    unit = 1 << (bits - LENGTH_BITS).clip(min=0)
    return np.minimum((lengths + unit - 1) // unit * unit, context)


def _patterns(counts: np.ndarray, context: int) -> Iterator[tuple[list[int], int]]:
    """The lengths in a row, and how many rows are like it. `counts[n]` items have the length n."""
    left: list[int] = counts.tolist()
    lengths: list[int] = counts.nonzero()[0].tolist()  # those of which any are left
    while lengths:
        longest = lengths[-1]
        left[longest] -= 1
        pattern = [longest, *_filling(context - longest, lengths, left, int(context * GOOD_ENOUGH))]
        left[longest] += 1
        needed = Counter(pattern)
        repeats = min(left[length] // count for length, count in needed.items())
        for length, count in needed.items():
            left[length] -= repeats * count
            if not left[length]:
                del lengths[bisect_left(lengths, length)]
        yield pattern, repeats


def _filling(room: int, lengths: list[int], left: list[int], slack: int) -> list[int]:
    """Lengths whose sum is nearest to `room`, or within `slack` of it. Long ones are tried first.

    This is the subset-sum problem. Bit n of `sums` says whether some of the items so far add up to n.
    """
    sums, within_room = 1, (2 << room) - 1
    tried: list[tuple[int, int]] = []  # each item's length, and `sums` before it
    fitting = reversed(lengths[: bisect_right(lengths, room)])
    items = (length for length in fitting for _ in range(min(left[length], room // length)))
    for length in items:
        tried.append((length, sums))
        sums |= (sums << length) & within_room
        if sums.bit_length() > room - slack:
            break
    chosen, total = [], sums.bit_length() - 1
    for length, sums_without in reversed(tried):
        if not sums_without >> total & 1:
            chosen.append(length)
            total -= length
    return chosen
