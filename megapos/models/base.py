"""The frozen base of a LoRA run. Checkpoints leave its weights out, and know them by their content.

A manifest's `base` has the `name` that opened it, the names of the `tensors` that are taken from it, and a
hash of those, its `identity`.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor

from megapos.checkpoint import MANIFEST, Checkpoint, DamagedError, open_tensors

BASE, COPY = "base", "base.safetensors"
"""A run's folder `BASE` is looked in first. It holds the file `COPY`, or is the model itself."""


def base_record(name: str, tensors: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {"name": name, "tensors": sorted(names), "identity": _identity(tensors, names)}


def _identity(tensors: Mapping[str, Any], names: Collection[str]) -> str:
    """It depends on the values alone, and not on how they are stored."""
    digest = xxhash.xxh3_128()
    for name in sorted(names):
        digest.update(f"{name}{tuple(tensors[name].shape)}".encode())
        digest.update(tensors[name][...].float().contiguous().numpy().data)
    return digest.hexdigest()


def base_tensors(checkpoint: Checkpoint, *, check: bool = False) -> dict[str, Any]:
    """What a checkpoint takes from its base, if any. `check` reads it all, to see that it is the same."""
    from megapos.models.pretrained import open_source  # which opens checkpoints in turn

    if (record := checkpoint.manifest.base) is None:
        return {}
    name, names = record.get("name"), record.get("tensors")
    if not (isinstance(name, str) and isinstance(names, list) and all(isinstance(one, str) for one in names)):
        raise DamagedError(f"{checkpoint.folder / MANIFEST} has no valid base")
    folder = checkpoint.folder.parent.parent / BASE
    place = str(folder) if checkpoint.folder.parent.name == "checkpoints" and folder.exists() else name
    problem = f"{checkpoint.folder} holds adapters, and their base, {place},"
    remedy = f"Put the model that was {name} back, or a link to it at {folder}"
    try:
        tensors = (
            open_tensors([Path(place, COPY)]) if Path(place, COPY).exists() else open_source(place).tensors()
        )
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{problem} cannot be opened ({error}). {remedy}") from None
    if not tensors.keys() >= set(names) or (check and _identity(tensors, names) != record.get("identity")):
        raise ValueError(f"{problem} has other weights than they were trained on. {remedy}")
    return {name: tensors[name] for name in names}


def adapters_in(tensors: Mapping[str, Any]) -> dict[str, dict[int, tuple[Any, Any]]]:
    """For the name of each adapted weight, the factors `a` and `b` by the first row that they change."""
    found: dict[str, dict[int, tuple[Any, Any]]] = {}
    for name in tensors:
        if match := re.fullmatch(r"(.*)lora\.a_(\d+)", name):
            layer, first = match.groups()
            found.setdefault(f"{layer}weight", {})[int(first)] = (
                tensors[name],
                tensors[f"{layer}lora.b_{first}"],
            )
    return found


def is_adapter(name: str) -> bool:
    return re.fullmatch(r".*lora\.[ab]_\d+", name) is not None


def merged_tensors(tensors: Mapping[str, Any], scale: float) -> dict[str, Any]:
    """The tensors of the same model without adapters. Each is computed when it is read."""
    adapters = adapters_in(tensors)
    return {
        name: _Merged(tensor, adapters.get(name, {}), scale)
        for name, tensor in tensors.items()
        if not is_adapter(name)
    }


class _Merged:
    """A weight with its adapters added. It is in fp32, where a 16-bit one would round small changes away."""

    def __init__(self, weight: Any, factors: Mapping[int, tuple[Any, Any]], scale: float) -> None:
        self._weight, self._factors, self._scale = weight, factors, scale
        self.shape = tuple(weight.shape)

    def __getitem__(self, index: Any) -> Tensor:
        if not self._factors:
            part = self._weight[index]
            return part.float() if part.is_floating_point() and part.itemsize < 4 else part
        full = self._weight[...].float().clone()
        for first, (a, b) in self._factors.items():
            full[first : first + b.shape[0]].addmm_(b[...], a[...], alpha=self._scale)
        return full[index]
