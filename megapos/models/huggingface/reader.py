"""Reads a Hugging Face config as an `Architecture`, and its weights as lazy tensors under our names."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from megapos.checkpoint import open_tensors
from megapos.layers.architecture import Architecture
from megapos.layers.init import derive_seed
from megapos.models.huggingface.families import FAMILIES
from megapos.models.huggingface.family import Config, Family, parameter_shards

logger = logging.getLogger(__name__)

# Constants that transformers once saved, and the next-sentence head that most BERTs still carry.
EXPECTED_EXTRAS = re.compile(r"\.attn\.(masked_)?bias$|\.position_ids$|\.inv_freq$|^cls\.seq_relationship\.")


class Stacked:
    """The rows of several tensors as one tensor. Slicing it copies only the slice."""

    def __init__(self, parts: list[Tensor]) -> None:
        self._parts = parts
        self.shape = (sum(map(len, parts)), *parts[0].shape[1:])

    def __getitem__(self, index: Any) -> Tensor:
        rows, *columns = index if isinstance(index, tuple) else (index,)
        start, stop, _ = (slice(None) if rows is ... else rows).indices(self.shape[0])
        pieces = []
        for part in self._parts:
            pieces.append(part[slice(max(start, 0), max(stop, 0)), *columns])
            start, stop = start - len(part), stop - len(part)
        return torch.cat(pieces)


def read_config(config: Config) -> tuple[Family, Architecture]:
    """Raises, naming the setting, unless megapos computes exactly the model that `config` describes."""
    if (model_type := config.get("model_type")) not in list(FAMILIES):
        raise ValueError(f"model_type={model_type!r} is not supported, only {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        raise ValueError("quantization_config is not supported; use the unquantized weights")
    if any(name.startswith("AutoModel") for name in config.get("auto_map") or ()):
        raise ValueError("auto_map names the model's own code, which megapos never runs")
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"  # transformers 4, and 5
    rope = config.get(key) or {}
    if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type", "default")) != "default":
        raise ValueError(f"{key}={rope} is not supported, only rotary positions without scaling")
    family = FAMILIES[model_type]
    return family, family.read_config(config | rope)


class Weights:
    """The safetensors files of a model, checked against its architecture."""

    def __init__(self, family: Family, shape: Architecture, paths: list[Path]) -> None:
        self._family, self._shape, self._paths = family, shape, paths
        self._shards = parameter_shards(shape)
        stored = self._stored()
        present = {
            _top(name) for name in self._shards if any(part in stored for part in family.their_names(name))
        }
        self.fresh = [name for name in self._shards if _top(name) in set(family.optional) - present]
        for name, shard in self._shards.items():
            if name not in self.fresh:
                _claim(stored, family.part_shapes(name, shard))
        self.unused = [name for name in stored if not EXPECTED_EXTRAS.search(name)]

    def warn(self, source: str) -> None:
        """Say what the files lack, and what they have to spare."""
        if self.fresh:
            logger.warning("%s lacks these weights, which start untrained: %s", source, ", ".join(self.fresh))
        if self.unused:
            logger.warning("%s has weights that megapos does not use: %s", source, ", ".join(self.unused))

    def tensors(self) -> Mapping[str, Tensor | Stacked]:
        """Full tensors under our names. They are views of mapped files, read only where they are sliced."""
        stored = self._stored()
        tensors: dict[str, Tensor | Stacked] = {}
        for name, shard in self._shards.items():
            if name in self.fresh:
                tensors[name] = _initial(name, shard.shape, self._shape.init_std)
                continue
            parts = [stored[theirs] for theirs in self._family.their_names(name)]
            if len(parts) > 1:
                tensors[name] = Stacked(parts)
            else:
                tensors[name] = parts[0].t() if self._family.is_transposed(name) else parts[0]
        return tensors

    def _stored(self) -> dict[str, Tensor]:
        """The files' tensors, under the names that transformers' language model has for them today."""
        family = self._family
        stored: dict[str, Tensor] = {}
        for path in self._paths:
            try:
                stored |= {name: tensor[...] for name, tensor in open_tensors([path]).items()}
            except SafetensorError as error:
                raise ValueError(f"{path.name} is damaged ({error}); copy the model again") from None
        prefix = "" if any(name.startswith(family.prefix) for name in stored) else family.prefix
        heads = tuple(_top(name) + "." for name in family.ties)
        stored = {
            ("" if name.startswith(heads) else prefix) + _modern(name): tensor
            for name, tensor in stored.items()
        }
        for repeat, original in family.ties.items():
            if self._shape.tied and (tensor := stored.pop(repeat, None)) is not None:
                kept = stored.setdefault(original, tensor)
                if kept is not tensor and not torch.equal(kept, tensor):
                    raise ValueError(f"tie_word_embeddings is true, but {repeat} differs from {original}")
        return stored


def _top(name: str) -> str:
    return name.partition(".")[0]


def _modern(name: str) -> str:
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _claim(stored: dict[str, Tensor], shapes: dict[str, tuple[int, ...]]) -> None:
    """Take tensors out of `stored`, which must have them in these shapes."""
    for name, shape in shapes.items():
        if name not in stored:
            raise ValueError(f"the weights lack {name}, which config.json calls for")
        tensor = stored.pop(name)
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but config.json calls for {shape}")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ValueError(f"{name} is quantized to {tensor.dtype}; use the unquantized weights")


def _initial(name: str, shape: tuple[int, ...], std: float) -> Tensor:
    """An untrained bias, norm weight or matrix, which depends on its name alone."""
    if len(shape) == 1:
        return torch.full(shape, 0.0 if name.endswith(".bias") else 1.0, device="cpu")
    return std * torch.randn(shape, generator=torch.Generator().manual_seed(derive_seed(name)), device="cpu")
