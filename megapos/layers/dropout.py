"""Dropout that depends on what is dropped, not on who drops it.

Whether a unit is dropped is a hash of its token's seed and its column. That comes from the run's seed,
the sample, the position and the place in the model. So ranks and micro-batches agree without talking, and
recomputing or resuming needs no generator state.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from megapos.layers.init import derive_seed

# Odd multipliers from MurmurHash3 and the golden ratio, as the int32 values whose products wrap around.
_MULTIPLIERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32, 0x9E3779B1 - 2**32)


def _times(values: Tensor, multiplier: int) -> Tensor:
    """A product that wraps around. Compiled for a CPU it becomes C++, where an int32 must not overflow."""
    if torch.compiler.is_compiling() and values.is_cpu:
        return (values.long() * multiplier).int()
    return values * multiplier


def _scramble(values: Tensor) -> Tensor:
    """A bijection of int32 in which every bit of the result depends on every bit of the input."""
    for multiplier in _MULTIPLIERS:
        values = _times(values ^ ((values >> 16) & 0xFFFF), multiplier)
    return values ^ ((values >> 16) & 0xFFFF)


def _int32(*key: object) -> int:
    return derive_seed(*key) % 2**32 - 2**31


def token_seeds(seed: int, first_sample: int, samples: int, length: int, device: torch.device) -> Tensor:
    """An int32 seed for each token of consecutive samples, `[samples * length]`."""
    numbers = torch.arange(first_sample, first_sample + samples, device=device)
    return seeds_of(seed, numbers[:, None], torch.arange(length, dtype=torch.int32, device=device))


def seeds_of(seed: int, sample_numbers: Tensor, positions: Tensor) -> Tensor:
    """The same for any tokens, given each one's sample and its position there. The two are broadcast."""
    sample = _scramble(_scramble(sample_numbers.int() ^ _int32(seed)) ^ (sample_numbers >> 32).int())
    position = _scramble(positions.int() ^ _int32(seed, "position"))
    return _scramble(sample + position).flatten()


def seeds_at(seeds: Tensor | None, places: Iterable[int]) -> dict[int, Tensor | None]:
    """Fresh seeds for each numbered place in the model. They are hashed together, to save kernels."""
    if seeds is None:
        return dict.fromkeys(places)
    marked = {place: seeds ^ _int32(place) for place in places}
    return dict(zip(marked, _scramble(torch.stack(list(marked.values()))).unbind(), strict=True))


def seeded_dropout(x: Tensor, seeds: Tensor | None, rate: float) -> Tensor:
    """Drop units of `[tokens, width]`, given a seed for each token. With no seeds it does nothing."""
    if seeds is None:
        return x
    columns = _scramble(torch.arange(1, x.shape[-1] + 1, dtype=torch.int32, device=x.device))
    # Both halves are well mixed already, and only the high bits decide, so a short hash will do.
    bits = _times(seeds[:, None] ^ columns, _MULTIPLIERS[0])
    bits = _times(bits.bitwise_xor_(bits >> 15), _MULTIPLIERS[1])
    threshold = int(rate * 2**32) - 2**31
    if x.is_cpu and not torch.compiler.is_compiling():  # its kernels for booleans are not vectorised
        return (x * bits.ge_(threshold).to(x.dtype)).mul_(1 / (1 - rate))
    return x.where(bits >= threshold, 0) * (1 / (1 - rate))


@dataclass
class _Samples:
    seed: int
    first: int
    passes: int = 0


_samples: ContextVar[_Samples | None] = ContextVar("samples", default=None)


@contextmanager
def numbered_samples(seed: int, first_sample: int) -> Iterator[None]:
    """Tell the models that run inside this block which samples of a run they see.

    A trainer uses it, so that dropout is the same on every layout, whatever code calls the model.
    """
    token = _samples.set(_Samples(seed, first_sample))
    try:
        yield
    finally:
        _samples.reset(token)


def next_pass() -> tuple[int, int] | None:
    """The seed and the first sample from `numbered_samples`. A second pass over them gets another seed."""
    if (samples := _samples.get()) is None:
        return None
    samples.passes += 1
    return samples.seed if samples.passes == 1 else derive_seed(samples.seed, samples.passes), samples.first
