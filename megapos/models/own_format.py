"""The folder that a model is exported to if transformers has no class that computes the same.

It holds `RECORD`, `WEIGHTS`, the tokenizer's files, and the `origin` of a tuned model. It has neither a
`config.json` nor a `model.safetensors`, so transformers cannot mistake it for a model of its own.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megapos.checkpoint import DamagedError, open_tensors
from megapos.data.tokenizer import Tokenizer, load_tokenizer
from megapos.models.huggingface.files import whole_folder, write_object, write_tensors
from megapos.models.huggingface.origin import Origin
from megapos.models.own_classes import OwnClasses
from megapos.models.run_source import stored_architecture
from megapos.models.source import ORIGIN, Source

RECORD, WEIGHTS = "megapos_model.json", "weights.safetensors"
FORMAT_VERSION = 1


def export_own_format(
    source: Source, folder: str | Path, *, tokenizer: Tokenizer | None, dtype: torch.dtype | None
) -> None:
    """Write a new or empty `folder`, whole or not at all. The weights keep their type unless one is given."""
    folder = Path(folder).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} exists, and export never overwrites; name a new folder")
    weights = {name: _converted(name, stored[...], dtype) for name, stored in source.tensors().items()}
    model = asdict(source.architecture) | source.own_classes.settings()
    with whole_folder(folder) as draft:
        write_object(draft / RECORD, {"format_version": FORMAT_VERSION, "model": model, "seed": source.seed})
        write_tensors(draft / WEIGHTS, weights, {"format": "pt"})
        if tokenizer:
            tokenizer.save(draft)
        source.store_origin(draft)


def _converted(name: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A buffer may hold integers, or infinities as a mask does. Both stay."""
    if not tensor.is_floating_point():
        return tensor.clone()
    if tensor.isnan().any():
        raise ValueError(f"{name} is not finite; use a checkpoint from before it diverged")
    converted = tensor.to(dtype or tensor.dtype, copy=True)
    if not torch.equal(converted.isfinite(), tensor.isfinite()):
        raise ValueError(f"{name} is not finite in {dtype}; use --precision fp32")
    return converted


class OwnFormatSource(Source):
    """What `export_own_format` wrote."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            record = _read_record(folder / RECORD)
            architecture = stored_architecture(record.get("model"))
            own_classes = OwnClasses.read(record["model"])
        except ValueError as error:
            raise DamagedError(f"cannot load {folder}: in its {RECORD}, {error}") from None
        if not (folder / WEIGHTS).is_file():
            raise DamagedError(f"cannot load {folder}: it has no {WEIGHTS}; copy the model again")
        super().__init__(str(folder), architecture, {}, own_classes, record["seed"])
        self.tensors()  # to refuse a damaged file now

    @cached_property
    def origin(self) -> Origin | None:
        return Origin.stored_in(self._folder / ORIGIN) if (self._folder / ORIGIN).is_dir() else None

    @property
    def tokenizer(self) -> str | None:
        return self.name if (self._folder / "tokenizer.json").is_file() else None

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        if self.tokenizer and tokenizer.identity != load_tokenizer(self.tokenizer).identity:
            raise ValueError(f"{self.name} was not trained with the tokenizer {tokenizer.name}; use its own")

    def tensors(self) -> Mapping[str, Any]:
        return open_tensors([self._folder / WEIGHTS])


def _read_record(path: Path) -> dict[str, Any]:
    record = json.loads(path.read_bytes())
    for key in ("format_version", "seed"):
        if not isinstance(record, dict) or type(record.get(key)) is not int:
            raise ValueError(f"there is no valid {key}")
    if record["format_version"] > FORMAT_VERSION:
        raise ValueError(f"the format version {record['format_version']} is too new; upgrade megapos")
    return record
