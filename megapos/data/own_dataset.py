"""Builds a user's map-style dataset and reads its items, with the same result on every rank."""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import IterableDataset

from megapos.layers.architecture import Architecture

from .items import Arrays, Item, ItemError, find_columns, to_arrays, to_item

PROBES = 16  # items that are read at the start, spread evenly


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, `random` and numpy, and put them back afterwards.

    They belong to the whole process, so no other thread may draw from them meanwhile.
    """
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed([*divmod(seed, 2**32), 1])  # never the words that `random` got, or both would draw alike
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])


def required_parameters(own_class: Callable[..., Any]) -> set[str]:
    """The named parameters of a constructor that have no default."""
    return {
        name
        for name, one in inspect.signature(own_class).parameters.items()
        if one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    }


class OwnDataset:
    """An object of the user's class. Every error names it, and the index.

    Attributes:
        name: how messages refer to it.
        probes: some of its items, by index.
        fingerprint: a hash of those, by which most changes to the data are noticed.
        columns: what the further keys of its items hold.
    """

    def __init__(
        self,
        name: str,
        own_class: Callable[..., Any],
        arguments: Mapping[str, Any],
        architecture: Architecture,
    ) -> None:
        self.name, self._architecture = name, architecture
        self._dataset = _built(name, own_class, arguments)
        self._length = len(self._dataset)
        if not self._length:
            raise ValueError(f"{name} is empty: its length is 0; check data.args")

        indices = sorted({number * (self._length - 1) // (PROBES - 1) for number in range(PROBES)})
        examples = [self._arrays(index, seed=index) for index in indices]
        hashes = [_hash(arrays) for arrays in examples]
        for index, first_hash in zip(indices, hashes, strict=True):
            if _hash(self._arrays(index, seed=index)) != first_hash:
                raise ValueError(
                    f"item {index} of {name} differs each time it is read, so ranks would disagree on it; "
                    "draw with the global functions of torch, random or np.random, which megapos seeds"
                )
        self.fingerprint = xxhash.xxh3_64_hexdigest(b"".join(hashes))
        self.columns = find_columns(examples, architecture)
        self.probes = {
            index: self._item(index, arrays) for index, arrays in zip(indices, examples, strict=True)
        }

    def __len__(self) -> int:
        return self._length

    def read(self, index: int, seed: int) -> Item:
        """`seed` decides whatever `__getitem__` draws."""
        return self._item(index, self._arrays(index, seed))

    def _arrays(self, index: int, seed: int) -> Arrays:
        try:
            with seeded_globals(seed):
                returned = self._dataset[index]
        except Exception as error:
            raise RuntimeError(f"item {index} of {self.name} raised {error!r}") from error
        with self._naming(index):
            return to_arrays(returned)

    def _item(self, index: int, arrays: Arrays) -> Item:
        with self._naming(index):
            return to_item(arrays, self.columns, self._architecture)

    @contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except ItemError as error:
            raise ValueError(f"item {index} of {self.name} {error}") from None


def _built(name: str, own_class: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    try:
        inspect.signature(own_class).bind(**arguments)
    except TypeError as error:
        raise ValueError(f"{name} cannot be built ({error}); set +data.args.NAME=VALUE to match") from None
    with seeded_globals(0):  # all ranks must build the same data, and so must both splits if they shuffle it
        dataset = own_class(**arguments)
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not is_indexed:
        raise ValueError(
            f"{name} is not a map-style dataset. An iterable one cannot be shuffled, split over ranks and "
            "resumed exactly; give it __len__ and __getitem__, or write its text to files for data.train"
        )
    return dataset


def _hash(arrays: Arrays) -> bytes:
    """Floats are left out, as their last bits may differ between machines."""
    digest = xxhash.xxh3_64()
    for key, values in sorted(arrays.items()):
        digest.update(f"{key}{values.shape}".encode())
        if values.dtype.kind != "f":
            digest.update(values.tobytes())
    return digest.digest()
