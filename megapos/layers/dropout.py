"""Dropout that depends on what is dropped, not on who drops it.

Whether a unit is dropped is a hash of its token's key and its column. A key comes from the seed, the
sample, the position and the place in the model. So ranks and micro-batches agree without talking, and
recomputing or resuming needs no generator state.
"""

from collections.abc import Iterable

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


def token_keys(seed: int, first_sample: int, samples: int, length: int, device: torch.device) -> Tensor:
    """An int32 key for each token of consecutive samples, `[samples * length]`."""
    index = torch.arange(first_sample, first_sample + samples, device=device)
    sample = _scramble(_scramble(index.int() ^ _int32(seed)) ^ (index >> 32).int())
    position = _scramble(torch.arange(length, dtype=torch.int32, device=device) ^ _int32(seed, "position"))
    return _scramble(sample[:, None] + position).flatten()


def keys_at(keys: Tensor | None, places: Iterable[int]) -> dict[int, Tensor | None]:
    """Fresh keys for each numbered place in the model. They are hashed together, to save kernels."""
    if keys is None:
        return dict.fromkeys(places)
    marked = {place: keys ^ _int32(place) for place in places}
    return dict(zip(marked, _scramble(torch.stack(list(marked.values()))).unbind(), strict=True))


def keyed_dropout(x: Tensor, keys: Tensor | None, rate: float) -> Tensor:
    """Drop units of `[tokens, width]`, given a key for each token. With no keys it does nothing."""
    if keys is None:
        return x
    columns = _scramble(torch.arange(1, x.shape[-1] + 1, dtype=torch.int32, device=x.device))
    # Both halves are well mixed already, and only the high bits decide, so a short hash will do.
    bits = _times(keys[:, None] ^ columns, _MULTIPLIERS[0])
    bits = _times(bits.bitwise_xor_(bits >> 15), _MULTIPLIERS[1])
    return x.where(bits >= int(rate * 2**32) - 2**31, 0) * (1 / (1 - rate))
