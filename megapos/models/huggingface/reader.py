"""Reads the weights of a Hugging Face model as lazy tensors under our names."""

import logging
import re
from collections.abc import Container, Mapping
from pathlib import Path

import torch
from torch import Tensor

from megapos.checkpoint import open_tensors
from megapos.layers.architecture import Architecture
from megapos.layers.init import derive_seed
from megapos.models.huggingface.family import Family, parameter_shards
from megapos.models.stacked import Stacked

logger = logging.getLogger(__name__)

# Transformers once saved these with the weights.
CONSTANTS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.position_ids$|\.inv_freq$")
NEXT_SENTENCE_HEAD = "cls.seq_relationship."  # most BERTs still carry it, so it is not worth a warning


class Weights:
    """The safetensors files of a model, checked against its architecture.

    Attributes:
        untrained: our modules for which the files have no weights.
        spare: the file and the stored name of each weight that megapos has no use for, by today's name.
    """

    def __init__(self, family: Family, architecture: Architecture, paths: list[Path]) -> None:
        self._family, self._architecture, self._paths = family, architecture, paths
        stored, places = self._read()
        if architecture.layers > len(stored):  # before that many blocks are built
            raise ValueError(
                f"config.json calls for {architecture.layers} layers, which the weights do not have"
            )
        self._shards = parameter_shards(architecture)
        present = {
            _top(name) for name in self._shards if any(part in stored for part in family.their_names(name))
        }
        self.untrained = tuple(module for module in family.optional if module not in present)
        self.fresh = [name for name in self._shards if _top(name) in self.untrained]
        for name, shard in self._shards.items():
            if name not in self.fresh:
                _claim(stored, family.part_shapes(name, shard))
        self.spare = {name: places[name] for name in stored if not CONSTANTS.search(name)}

    def warn_of_lacking(self, source: str, used: Container[str]) -> None:
        """Say which of the `used` weights the files lack."""
        if lacking := [name for name in self.fresh if name in used and self._family.their_names(name)]:
            logger.warning("%s lacks these weights, which start untrained: %s", source, ", ".join(lacking))

    def warn_of_spare(self, source: str) -> None:
        if unused := [name for name in self.spare if not name.startswith(NEXT_SENTENCE_HEAD)]:
            logger.warning("%s has weights that megapos does not use: %s", source, ", ".join(unused))

    def tensors(self) -> Mapping[str, Tensor | Stacked]:
        """Full tensors under our names. They are views of mapped files, read only where they are sliced."""
        stored, _ = self._read()
        tensors: dict[str, Tensor | Stacked] = {}
        for name, shard in self._shards.items():
            if name in self.fresh:
                tensors[name] = untrained_tensor(name, shard.shape)
                continue
            parts = [stored[theirs] for theirs in self._family.their_names(name)]
            if self._family.is_by_head(name):
                by_head = parts[0].unflatten(0, (self._architecture.heads, 3, -1))
                parts = [head for projection in by_head.unbind(1) for head in projection]
            if len(parts) > 1:
                tensors[name] = Stacked(parts)
            else:
                tensors[name] = parts[0].t() if self._family.is_transposed(name) else parts[0]
        return tensors

    def _read(self) -> tuple[dict[str, Tensor], dict[str, tuple[Path, str]]]:
        """The files' tensors, and each one's file and stored name, by transformers' name for it today."""
        family = self._family
        files = {path: open_tensors([path]) for path in self._paths}
        prefix = f"{family.base_model_prefix}."
        has_prefix = any(name.startswith(prefix) for file in files.values() for name in file)
        heads = {_top(module) for module in family.head_modules.values() if module}

        def todays(name: str) -> str:
            for spelling, usual in family.spellings.items():
                name = name.replace(spelling, usual)
            return name if has_prefix or _top(name) in heads else prefix + name

        places = {todays(name): (path, name) for path, file in files.items() for name in file}
        stored = {today: files[path][name][...] for today, (path, name) in places.items()}
        for repeat, ours in family.ties.items():
            if self._architecture.tied and (tensor := stored.pop(repeat, None)) is not None:
                (original,) = family.their_names(ours)
                kept = stored.setdefault(original, tensor)
                if kept is not tensor and not torch.equal(kept, tensor):
                    raise ValueError(f"tie_word_embeddings is true, but {repeat} differs from {original}")
        return stored, places


def _top(name: str) -> str:
    return name.partition(".")[0]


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


def untrained_tensor(name: str, shape: tuple[int, ...]) -> Tensor:
    """An untrained bias, norm weight or matrix, which depends on its name alone."""
    if len(shape) == 1:
        return torch.full(shape, 0.0 if name.endswith(".bias") else 1.0, device="cpu")
    generator = torch.Generator().manual_seed(derive_seed(name))
    return Architecture.init_std * torch.randn(shape, generator=generator, device="cpu")
