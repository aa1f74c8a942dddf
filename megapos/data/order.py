"""Which sample comes when: pure functions of a seed and a position, with no table and no state."""

import math
from collections.abc import Sequence

import numpy as np

ROUNDS = 6
WHOLE = 1 << 31  # shares are fractions of this, small enough that the product of two fits in int64


def keyed_hash(key: np.ndarray, value: np.ndarray | int) -> np.ndarray:
    """Random uint64s: output number `value` of SplitMix64 seeded with `key`. Each can be a key in turn."""
    bits = key + np.atleast_1d(value + 1).astype(np.uint64) * 0x9E3779B97F4A7C15
    bits ^= bits >> 30
    bits *= 0xBF58476D1CE4E5B9
    bits ^= bits >> 27
    bits *= 0x94D049BB133111EB
    bits ^= bits >> 31
    return bits


def seed_key(seed: int) -> np.ndarray:
    return keyed_hash(np.array([seed % 2**64], np.uint64), 0)


def shuffle(index: np.ndarray, size: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Where `index` goes in the permutation of `range(size)` that `key` picks, for each element of the three.

    A Feistel network permutes the cells of the smallest square that holds `size`. An index that lands
    beyond `size` goes through it again, which keeps the map one to one.

    >>> sorted(shuffle(np.arange(7), np.full(7, 7), seed_key(0).repeat(7)).tolist())
    [0, 1, 2, 3, 4, 5, 6]
    """
    side = np.sqrt(size).astype(np.uint64) + 1
    row, column = np.divmod(index.astype(np.uint64), side)
    for round_key in keyed_hash(key, np.arange(ROUNDS)[:, None]):
        row, column = column, (row + keyed_hash(round_key, column) % side) % side
    moved = (row * side + column).astype(np.int64)
    if (beyond := moved >= size).any():
        moved[beyond] = shuffle(moved[beyond], size[beyond], key[beyond])
    return moved


def blend(position: np.ndarray, weights: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """The source of each position in a blend, and how many samples that source has given before it.

    Two halves of the sources take turns as the steps of a drawn line do, and so on within each half. Over
    any stretch, a source is therefore within `ceil(log2(sources))` samples of its share.

    >>> [part.tolist() for part in blend(np.arange(8), [3, 1])]
    [[0, 0, 1, 0, 0, 0, 1, 0], [0, 1, 0, 2, 3, 4, 1, 5]]
    """
    source, turn = np.zeros_like(position), position.copy()
    if len(weights) > 1 and len(position):
        half = len(weights) // 2
        share = round(WHOLE * math.fsum(weights[:half]) / math.fsum(weights))
        laps, rest = np.divmod(position, WHOLE)
        within, error = np.divmod(rest * share + WHOLE // 2, WHOLE)
        before = laps * share + within  # how many of the earlier positions went to the first half
        first = error + share >= WHOLE
        source[first], turn[first] = blend(before[first], weights[:half])
        source[~first], turn[~first] = blend((position - before)[~first], weights[half:])
        source[~first] += half
    return source, turn


def sample_order(
    position: np.ndarray, sizes: np.ndarray, weights: Sequence[float], seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each position in a run: the source, the sample within it, and a key for that sample's randomness.

    Each source goes through epochs of its own, each in a new order.
    """
    source, turn = blend(position, weights)
    epoch, index = np.divmod(turn, sizes[source])
    epoch_key = keyed_hash(keyed_hash(seed_key(seed), source), epoch)
    sample = shuffle(index, sizes[source], keyed_hash(epoch_key, 0))
    return source, sample, keyed_hash(keyed_hash(epoch_key, 1), sample)
