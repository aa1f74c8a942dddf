"""Writes a model as a folder that transformers loads."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from megapos.data.tokenizer import Tokenizer
from megapos.layers.architecture import Architecture
from megapos.layers.sinusoid import sinusoid_encoding
from megapos.models.huggingface.families import FAMILIES
from megapos.models.huggingface.family import Family, parameter_shards
from megapos.models.huggingface.files import CONFIG, WEIGHTS


def export(
    architecture: Architecture,
    tensors: Mapping[str, Any],
    folder: str | Path,
    *,
    tokenizer: Tokenizer | None = None,
    dtype: torch.dtype | None = None,
) -> Family:
    """Write `folder`, whole or not at all, and return the family that it was written as.

    `tensors` holds full tensors under our names, as `full_state_dict(model)` and `Source.tensors()` do.
    They keep their dtype unless one is given. The folder must be new or empty.
    """
    folder = Path(folder).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} exists, and export never overwrites; name a new folder")
    shape, tensors = _with_position_table(architecture.completed(), tensors)
    family = _counterpart(shape)
    dtype = dtype or tensors["embeddings.tokens.weight"][:0].dtype
    config = family.write_config(shape) | {
        "dtype": str(dtype).removeprefix("torch."),
        # Left out, these would default to the ids of the family's first tokenizer.
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": tokenizer.end_of_text_id if tokenizer else None,
    }
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        (draft / CONFIG).write_text(json.dumps(config, indent=2) + "\n", "utf-8")
        save_file(_their_tensors(family, shape, tensors, dtype), draft / WEIGHTS, {"format": "pt"})
        shutil.copymode(draft / CONFIG, draft / WEIGHTS)  # safetensors lets only the owner read
        if tokenizer:
            tokenizer.save(draft)
        draft.rename(folder)
    return family


def _with_position_table(shape: Architecture, tensors: Mapping[str, Any]) -> tuple[Architecture, Mapping]:
    """The same model with its sinusoids, if it has any, as a learned table."""
    if shape.position != "sinusoid":
        return shape, tensors
    table = sinusoid_encoding(
        torch.arange(shape.max_positions),
        shape.hidden,
        base=shape.position_base,
        amplitude=shape.sinusoid_amplitude,
    )
    return replace(shape, position="learned"), {**tensors, "embeddings.positions.weight": table}


def _counterpart(shape: Architecture) -> Family:
    candidates = [family for family in FAMILIES.values() if family.implied["kind"] == shape.kind]
    nearest = min(candidates, key=lambda family: len(family.obstacles(shape)))
    if obstacles := nearest.obstacles(shape):
        raise ValueError(
            f"this architecture has no counterpart in transformers: the nearest, {nearest.model_type}, "
            f"cannot express {', '.join(obstacles)}; use the run as it is, with megapos.load_pretrained"
        )
    return nearest


def _their_tensors(
    family: Family, shape: Architecture, tensors: Mapping[str, Any], dtype: torch.dtype
) -> dict[str, Tensor]:
    theirs: dict[str, Tensor] = {}
    for name, shard in parameter_shards(shape).items():
        if name not in tensors or tuple(tensors[name].shape) != shard.shape:
            raise ValueError(
                f"export needs {name} as a full tensor of shape {shard.shape}; see full_state_dict"
            )
        full = tensors[name][...].detach().to("cpu", dtype)
        full = full.t() if family.is_transposed(name) else full
        shapes = family.part_shapes(name, shard)
        parts = full.split([rows for rows, *_ in shapes.values()])
        theirs |= {key: part.contiguous() for key, part in zip(shapes, parts, strict=True)}
    return theirs
