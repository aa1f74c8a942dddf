"""Initial weights that are the same on every layout."""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from megapos.layers.blockwise import fill_shard
from megapos.parallel.shard import Shard

InitMethod = Callable[[Tensor], object]
"""Fills a tensor in place, as the functions of `torch.nn.init` do."""


def init_method_normal(std: float) -> InitMethod:
    """Draw from N(0, std^2)."""
    return partial(nn.init.normal_, mean=0.0, std=std)


def scaled_init_method_normal(std: float, num_layers: int) -> InitMethod:
    """For the projections that write to the residual stream, of which each layer has two.

    >>> scaled_init_method_normal(0.02, num_layers=2).keywords["std"]
    0.01
    """
    return init_method_normal(std / math.sqrt(2 * num_layers))


DEFAULT_INIT = init_method_normal(0.02)


@torch.no_grad()
def draw_shard(parameter: Tensor, shard: Shard, init_method: InitMethod) -> None:
    """Draw the full tensor and keep this rank's shard.

    The draw is in fp32 on the CPU, so neither the group, the device nor the dtype changes it, and the
    method sees the true fan-in and fan-out. An elementwise method needs memory for one block of rows
    only; see `blockwise.py`.
    """
    if not parameter.is_meta:
        fill_shard(parameter.detach(), shard, init_method)
    if parameter.is_cpu and shard.size > 1:
        parameter.drawn_sum = parameter.sum()  # type: ignore[attr-defined]


def is_as_drawn(shard: Tensor) -> bool:
    """Whether a shard on the CPU is still as `draw_shard` left it or, like a bias, all zeros."""
    drawn_sum = getattr(shard, "drawn_sum", None)
    return not shard.any() if drawn_sum is None else bool(shard.sum() == drawn_sum)


def derive_seed(*key: object) -> int:
    """A 63-bit seed that depends on nothing but the key's text."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index or 0]
    return torch.default_generator


@contextmanager
def seeded(device: torch.device, *key: object) -> Iterator[None]:
    """Seed a device's default generator from a key, and put it back afterwards."""
    generator = default_generator(device)
    state = generator.get_state()
    generator.manual_seed(derive_seed(*key))
    try:
        yield
    finally:
        generator.set_state(state)
