"""Writes a model as a folder that transformers loads."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megapos.data.tokenizer import Tokenizer
from megapos.hub import Repository
from megapos.layers.architecture import Architecture
from megapos.layers.sinusoid import sinusoid_encoding
from megapos.models.huggingface.config import read_config
from megapos.models.huggingface.families import FAMILIES
from megapos.models.huggingface.family import Config, Family, parameter_shards
from megapos.models.huggingface.files import (
    CONFIG,
    GENERATION_CONFIG,
    WEIGHTS,
    whole_folder,
    write_object,
    write_tensors,
)
from megapos.models.huggingface.origin import Origin, listed_ids
from megapos.models.huggingface.reader import untrained_tensor

TOKEN_ID_KEYS = ("bos_token_id", "pad_token_id", "eos_token_id")


def export(
    architecture: Architecture,
    tensors: Mapping[str, Any],
    folder: str | Path,
    *,
    tokenizer: Tokenizer | None = None,
    dtype: torch.dtype | None = None,
    origin: Origin | None = None,
) -> Family:
    """Write `folder`, whole or not at all, and return the family that it was written as.

    `tensors` holds full tensors under our names, as `full_state_dict(model)` and `Source.tensors()` do.
    They keep their dtype unless one is given. The folder must be new or empty.

    `origin` is the `Source.origin` of the model that training began from. Whatever training did not change
    is taken from it, and so are the tokenizer's files unless a `tokenizer` is given.
    """
    folder = Path(folder).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} exists, and export never overwrites; name a new folder")
    shape, tensors = _with_position_table(architecture.completed(), tensors)
    family = _counterpart(shape, origin)
    ours = _checked(shape, tensors)
    dtype = dtype or ours["embeddings.tokens.weight"].dtype
    left_out = _still_untrained(ours, origin)
    kept = {name: tensor for name, tensor in ours.items() if name.partition(".")[0] not in left_out}
    weights = _their_tensors(family, shape, kept, dtype)
    metadata = {"format": "pt"}
    if origin:
        for name, tensor in origin.spare_tensors().items():
            weights.setdefault(name, tensor.to(dtype) if tensor.is_floating_point() else tensor)
        if origin.revision:  # a folder's path stays private
            metadata |= {"base_model": origin.name, "base_revision": origin.revision}
    config = _config(family, shape, origin, dtype)
    if origin and "transform" in set(origin.untrained) - left_out:  # a BERT has gained a masked-LM head
        config["architectures"] = [family.model_class]

    with whole_folder(folder) as draft:
        if origin:
            origin.copy_files(draft, tokenizer=tokenizer is None)
        if origin is None or config != origin.config:
            write_object(draft / CONFIG, config)
        if tokenizer:
            tokenizer.save(draft)  # it reads the config, to suit the model
        if tokenizer and (origin is None or shape.kind == "gpt"):
            _stop_at(draft, tokenizer.end_of_text_id, origin)
        write_tensors(draft / WEIGHTS, weights, metadata)
    return family


def _config(family: Family, shape: Architecture, origin: Origin | None, dtype: torch.dtype) -> Config:
    config, dtype_name = family.write_config(shape), str(dtype).removeprefix("torch.")
    if origin is None or origin.config["model_type"] != family.model_type:
        # Left out, these would default to the ids of the family's first tokenizer.
        ids = {key: origin.config.get(key) if origin else None for key in TOKEN_ID_KEYS}
        return config | ids | {"dtype": dtype_name}
    imported = family.write_config(read_config(origin.config)[1])
    changed = {key: value for key, value in config.items() if value != imported[key]}
    changed |= {alias: changed[key] for alias, key in family.aliases.items() if key in changed}
    if "rope_theta" in config:  # transformers 4 reads it only at the top, and 5 prefers the nested one
        theta, nests = config["rope_theta"], ("rope_parameters", "rope_scaling")
        for key in (key for key in nests if "rope_theta" in (origin.config.get(key) or {})):
            changed |= {"rope_theta": theta, key: origin.config[key] | {"rope_theta": theta}}
    dtype_keys = [key for key in ("dtype", "torch_dtype") if key in origin.config]
    return origin.config | changed | dict.fromkeys(dtype_keys, dtype_name)


def _stop_at(folder: Path, end_of_text_id: int, origin: Origin | None) -> None:
    """Make transformers stop at the token that ended the training documents too."""
    if origin and end_of_text_id in origin.stop_ids:
        return
    for file in (CONFIG, GENERATION_CONFIG):
        if (settings := Repository(str(folder)).read_object(file)) is not None:
            ids = list(dict.fromkeys([*listed_ids(settings.get("eos_token_id")), end_of_text_id]))
            write_object(folder / file, settings | {"eos_token_id": ids if len(ids) > 1 else ids[0]})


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


def _counterpart(shape: Architecture, origin: Origin | None) -> Family:
    if origin and not (family := read_config(origin.config)[0]).obstacles(shape):
        return family
    candidates = [family for family in FAMILIES.values() if family.implied["kind"] == shape.kind]
    nearest = min(candidates, key=lambda family: len(family.obstacles(shape)))
    if obstacles := nearest.obstacles(shape):
        raise ValueError(
            f"this architecture has no counterpart in transformers: the nearest, {nearest.model_type}, "
            f"cannot express {', '.join(obstacles)}; use the run as it is, with megapos.load_pretrained"
        )
    return nearest


def _checked(shape: Architecture, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each parameter of the architecture, whole."""
    shards = parameter_shards(shape)
    for name, shard in shards.items():
        if name not in tensors or tuple(tensors[name].shape) != shard.shape:
            raise ValueError(
                f"export needs {name} as a full tensor of shape {shard.shape}; see full_state_dict"
            )
    if extra := sorted(set(tensors) - set(shards) - {"head.weight"}):  # the second name of a tied head
        raise ValueError(f"transformers' model has no place for {', '.join(extra)}, so it would differ")
    return {name: tensors[name][...].detach() for name in shards}


def _still_untrained(tensors: Mapping[str, Tensor], origin: Origin | None) -> set[str]:
    """The modules that import made up and training left alone. Written out, they would pass for trained."""
    modules = set(origin.untrained if origin else ())
    for name, tensor in tensors.items():
        if (module := name.partition(".")[0]) in modules:
            # The tolerance allows for a pass through 16 bits.
            first = untrained_tensor(name, tuple(tensor.shape))
            if not torch.allclose(tensor.to("cpu", torch.float32), first, rtol=2**-8, atol=1e-7):
                modules.remove(module)
    return modules


def _their_tensors(
    family: Family, shape: Architecture, tensors: Mapping[str, Tensor], dtype: torch.dtype
) -> dict[str, Tensor]:
    theirs: dict[str, Tensor] = {}
    shards = parameter_shards(shape)
    for name, tensor in tensors.items():
        full = tensor.to("cpu", dtype)
        if not tensor.float().norm().isfinite():  # finite weights whose squares overflow are no better
            raise ValueError(
                f"{name} is not finite, or far too large; use a checkpoint from before it diverged"
            )
        if not full.isfinite().all():
            raise ValueError(f"{name} is not finite in {dtype}; use --precision fp32")
        full = full.t() if family.is_transposed(name) else full
        shapes = family.part_shapes(name, shards[name])
        parts = full.split([rows for rows, *_ in shapes.values()])
        theirs |= {key: part.contiguous() for key, part in zip(shapes, parts, strict=True)}
    return theirs
