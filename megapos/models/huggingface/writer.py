"""Writes a model as a folder that transformers loads."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megapos.data import tokenizer_files
from megapos.data.tokenizer import Tokenizer
from megapos.hub import Repository
from megapos.layers.architecture import Architecture
from megapos.layers.sinusoid import sinusoid_encoding
from megapos.models.extension import BASES, SCALING, SIZES
from megapos.models.huggingface import labels
from megapos.models.huggingface.config import read_config
from megapos.models.huggingface.families import FAMILIES
from megapos.models.huggingface.family import ConfigJson, Family, parameter_shards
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
    architecture, tensors = _with_position_table(architecture.completed(), tensors)
    family = _counterpart(architecture, origin)
    ours = _checked(architecture, tensors)
    dtype = dtype or ours["embeddings.tokens.weight"].dtype
    left_out = set() if architecture.labels else still_untrained(ours, origin)
    gained = set(origin.untrained if origin else ()) - left_out
    kept = {name: tensor for name, tensor in ours.items() if name.partition(".")[0] not in left_out}
    for name in [name for name in kept if not family.their_names(name)]:  # the pooler of a ModernBERT
        if name.partition(".")[0] in gained:
            raise ValueError(f"transformers' model has no place for {name}, which has been trained")
        del kept[name]
    weights = _their_tensors(family, architecture, kept, dtype)
    metadata = {"format": "pt"}
    if origin:
        has_same_head = architecture.labels == labels.read_labels(origin.config)
        for name, tensor in origin.spare_tensors().items() if has_same_head else ():
            weights.setdefault(name, tensor.to(dtype) if tensor.is_floating_point() else tensor)
        if origin.revision:  # a folder's path stays private
            metadata |= {"base_model": origin.name, "base_revision": origin.revision}
    config = _config(family, architecture, origin, dtype)
    if gained & {"transform", "head"} and not architecture.labels:  # a BERT has gained a masked-LM head
        config["architectures"] = [family.model_class]

    with whole_folder(folder) as draft:
        if origin:
            origin.copy_files(draft, tokenizer=tokenizer is None)
        if origin is None or config != origin.config:
            write_object(draft / CONFIG, config)
        if tokenizer:
            tokenizer.save(draft)  # it reads the config, to suit the model
        if tokenizer and architecture.labels and architecture.is_causal:
            _name_padding(draft, tokenizer)
        elif tokenizer and (origin is None or architecture.kind == "gpt"):
            for stop_id in tokenizer.stop_ids:
                _stop_at(draft, stop_id, origin)
        if origin:
            _lift_length_limit(draft, read_config(origin.config)[1].max_positions, architecture.max_positions)
        if tokenizer and architecture.labels:
            _cut_as_in_training(draft, architecture.context)
        write_tensors(draft / WEIGHTS, weights, metadata)
    return family


def _config(
    family: Family, architecture: Architecture, origin: Origin | None, dtype: torch.dtype
) -> ConfigJson:
    config, dtype_name = family.write_config(architecture), str(dtype).removeprefix("torch.")
    if origin is None or origin.config["model_type"] != family.model_type:
        # Left out, these would default to the ids of the family's first tokenizer.
        ids = {key: origin.config.get(key) if origin else None for key in TOKEN_ID_KEYS}
        return ids | config | {"dtype": dtype_name}
    source, kept = read_config(origin.config)[1], origin.config
    imported = family.write_config(source)
    changed = {key: value for key, value in config.items() if value != imported.get(key)}
    changed |= {alias: changed[key] for alias, key in family.aliases.items() if key in changed}
    if architecture.labels != source.labels:
        kept = {key: value for key, value in kept.items() if key not in labels.KEYS}
        changed |= labels.write_labels(architecture.labels)
    if any(getattr(architecture, name) != getattr(source, name) for name in (*SIZES, *BASES, *SCALING)):
        for translation in family.all_translations:  # any key that stayed might contradict the new ones
            kept = {key: value for key, value in kept.items() if key not in translation.keys}
            changed |= translation.write(architecture)
    elif family.rotary and (kept.get("rope_parameters") or "rope_theta" in (kept.get("rope_scaling") or {})):
        changed |= family.rotary.write(architecture)  # transformers 4 would overlook those nested settings
    dtype_keys = [key for key in ("dtype", "torch_dtype") if key in kept]
    return kept | changed | dict.fromkeys(dtype_keys, dtype_name)


def _lift_length_limit(folder: Path, old_positions: int, new_positions: int) -> None:
    """The tokenizer of a model with a longer context must not go on cutting texts at the old one."""
    if new_positions > old_positions:
        settings = Repository(str(folder)).read_object(tokenizer_files.CONFIG) or {}
        limit = settings.get("model_max_length")
        if isinstance(limit, int) and limit < new_positions:
            write_object(folder / tokenizer_files.CONFIG, settings | {"model_max_length": new_positions})


def _update(path: Path, settings: ConfigJson) -> None:
    write_object(path, (Repository(str(path.parent)).read_object(path.name) or {}) | settings)


def _cut_as_in_training(folder: Path, context: int) -> None:
    """With `truncation=True`, transformers then cuts a classifier's texts where training did."""
    _update(folder / tokenizer_files.CONFIG, {"model_max_length": context})


def _name_padding(folder: Path, tokenizer: Tokenizer) -> None:
    """In transformers a decoder classifies by its last token that is not padding, and needs one to batch."""
    token = tokenizer.files.named_tokens.get("pad_token", tokenizer.end_of_text)
    ids = tokenizer.encode(token)
    is_usable = len(ids) == 1 and ids[0] in tokenizer.special_ids and ids[0] not in tokenizer.closing_ids
    is_usable &= token in tokenizer.added_tokens
    _update(folder / CONFIG, {"pad_token_id": ids[0] if is_usable else None})
    if is_usable:
        _update(folder / tokenizer_files.CONFIG, {"pad_token": token})


def _stop_at(folder: Path, stop_id: int, origin: Origin | None) -> None:
    """Make transformers stop at a token that ended the training documents or turns too."""
    if origin and stop_id in origin.stop_ids:
        return
    for file in (CONFIG, GENERATION_CONFIG):
        if (settings := Repository(str(folder)).read_object(file)) is not None:
            ids = list(dict.fromkeys([*listed_ids(settings.get("eos_token_id")), stop_id]))
            write_object(folder / file, settings | {"eos_token_id": ids if len(ids) > 1 else ids[0]})


def _with_position_table(
    architecture: Architecture, tensors: Mapping[str, Any]
) -> tuple[Architecture, Mapping]:
    """The same model with its sinusoids, if it has any, as a learned table."""
    if architecture.position != "sinusoid":
        return architecture, tensors
    table = sinusoid_encoding(
        torch.arange(architecture.max_positions),
        architecture.hidden,
        base=architecture.position_base,
        amplitude=architecture.sinusoid_amplitude,
    )
    return replace(architecture, position="learned"), {**tensors, "embeddings.positions.weight": table}


def _counterpart(architecture: Architecture, origin: Origin | None) -> Family:
    if origin and not (family := read_config(origin.config)[0]).obstacles(architecture):
        return family
    candidates = [family for family in FAMILIES.values() if family.implied["kind"] == architecture.kind]
    nearest = min(candidates, key=lambda family: len(family.obstacles(architecture)))
    if obstacles := nearest.obstacles(architecture):
        raise ValueError(
            f"this architecture has no counterpart in transformers: the nearest, {nearest.model_type}, "
            f"cannot express {', '.join(obstacles)}; use the run as it is, with megapos.load_pretrained"
        )
    return nearest


def _checked(architecture: Architecture, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each parameter of the architecture, whole."""
    shards = parameter_shards(architecture)
    for name, shard in shards.items():
        if name not in tensors or tuple(tensors[name].shape) != shard.shape:
            raise ValueError(
                f"export needs {name} as a full tensor of shape {shard.shape}; see full_state_dict"
            )
    if extra := sorted(set(tensors) - set(shards) - {"head.weight"}):  # the second name of a tied head
        raise ValueError(f"transformers' model has no place for {', '.join(extra)}, so it would differ")
    return {name: tensors[name][...].detach() for name in shards}


def still_untrained(tensors: Mapping[str, Tensor], origin: Origin | None) -> set[str]:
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
    family: Family, architecture: Architecture, tensors: Mapping[str, Tensor], dtype: torch.dtype
) -> dict[str, Tensor]:
    theirs: dict[str, Tensor] = {}
    shards = parameter_shards(architecture)
    for name, tensor in tensors.items():
        full = tensor.to("cpu", dtype)
        if not tensor.float().norm().isfinite():  # finite weights whose squares overflow are no better
            raise ValueError(
                f"{name} is not finite, or far too large; use a checkpoint from before it diverged"
            )
        if not full.isfinite().all():
            raise ValueError(f"{name} is not finite in {dtype}; use --precision fp32")
        full = full.t() if family.is_transposed(name) else full
        if family.is_by_head(name):
            full = full.unflatten(0, (3, architecture.heads, -1)).transpose(0, 1).flatten(0, 2)
        shapes = family.part_shapes(name, shards[name])
        parts = full.split([rows for rows, *_ in shapes.values()])
        theirs |= {key: part.contiguous() for key, part in zip(shapes, parts, strict=True)}
    return theirs
