"""Writes the adapters of a LoRA run as a folder that peft loads on top of the base model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megapos.data.tokenizer import Tokenizer
from megapos.layers.architecture import Architecture
from megapos.models.base import adapters_in, is_adapter
from megapos.models.extension import CHANGEABLE
from megapos.models.huggingface.config import read_config
from megapos.models.huggingface.family import Family, parameter_shards
from megapos.models.huggingface.files import whole_folder, write_object, write_tensors
from megapos.models.huggingface.origin import Origin
from megapos.models.huggingface.writer import still_untrained
from megapos.parallel.shard import Shard

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."  # of every tensor in peft's file


def export_adapter(
    architecture: Architecture,
    trained: Mapping[str, Any],
    scale: float,
    origin: Origin,
    folder: str | Path,
    *,
    tokenizer: Tokenizer | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """Write a new or empty `folder`, whole or not at all.

    Args:
        trained: the adapters, and whichever other tensors are not the base's, under our names.
        origin: the base.
    """
    folder = Path(folder).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} exists, and export never overwrites; name a new folder")
    family, base = read_config(origin.config)
    fixed = [name for name in CHANGEABLE if name != "labels" or not architecture.labels]
    if changed := [name for name in fixed if getattr(architecture, name) != getattr(base, name)]:
        raise ValueError(f"an adapter cannot carry the run's new model.{changed[0]}; export it merged")

    shards, factors = parameter_shards(architecture), dict[str, tuple[Tensor, Tensor]]()
    for name, pairs in adapters_in(trained).items():
        factors |= _their_factors(family, architecture, name, shards[name], pairs)
    weights = {f"{module}.lora_A.weight": a for module, (a, _) in factors.items()}
    weights |= {f"{module}.lora_B.weight": b for module, (_, b) in factors.items()}
    untrained = still_untrained({name: tensor[...] for name, tensor in trained.items()}, origin)
    if not architecture.labels:  # a classifier has only the modules that it uses
        trained = {name: x for name, x in trained.items() if name.partition(".")[0] not in untrained}
    whole = _whole_modules(family, architecture, trained)
    weights |= whole
    if broken := [name for name, tensor in weights.items() if not tensor.to(dtype).isfinite().all()]:
        raise ValueError(f"{broken[0]} is not finite; use a checkpoint from before it diverged")

    rank = min(len(a) for a, _ in factors.values())
    other_ranks = {module: len(a) for module, (a, _) in factors.items() if len(a) != rank}
    # peft saves a classifier's head as one module, which in RoBERTa has two layers.
    saved = {"classifier" if name.startswith("classifier.") else name.rpartition(".")[0] for name in whole}
    language_task = "CAUSAL_LM" if architecture.is_causal else None
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if architecture.labels else language_task,
        "base_model_name_or_path": origin.name,
        "revision": origin.revision,
        "r": rank,
        "lora_alpha": scale * rank,
        "rank_pattern": other_ranks,
        "alpha_pattern": {module: scale * own for module, own in other_ranks.items()},
        "target_modules": list(factors),
        "modules_to_save": sorted(saved) or None,
        "fan_in_fan_out": family.transposed,
        "inference_mode": True,
    }
    with whole_folder(folder) as draft:
        write_object(draft / CONFIG, config)
        stored = {PREFIX + name: tensor.to(dtype).contiguous().clone() for name, tensor in weights.items()}
        write_tensors(draft / WEIGHTS, stored, {"format": "pt"})
        if tokenizer:
            tokenizer.save(draft)


def _their_factors(
    family: Family, architecture: Architecture, name: str, shard: Shard, pairs: Mapping[int, tuple[Any, Any]]
) -> dict[str, tuple[Tensor, Tensor]]:
    """By transformers' module. Where that fuses projections too, their adapters make one of a higher rank."""
    modules = [theirs.removesuffix(".weight") for theirs in family.their_names(name)]
    firsts = [sum(shard.parts[:index]) for index in range(len(shard.parts) or 1)]
    if len(modules) > 1:
        adapted = [
            (module, pairs[first]) for module, first in zip(modules, firsts, strict=True) if first in pairs
        ]
        return {module: (a[...], b[...]) for module, (a, b) in adapted}
    a = torch.cat([pairs[first][0][...] for first in firsts if first in pairs])
    widths = zip(firsts, shard.parts or shard.shape[:1], strict=True)
    b = torch.block_diag(
        *(pairs[first][1][...] if first in pairs else torch.zeros(rows, 0) for first, rows in widths)
    )
    if family.is_by_head(name):
        b = b.unflatten(0, (3, architecture.heads, -1)).transpose(0, 1).flatten(0, 2)
    return {modules[0]: (a, b)}


def _whole_modules(
    family: Family, architecture: Architecture, trained: Mapping[str, Any]
) -> dict[str, Tensor]:
    """What trained in full beside the adapters. peft replaces whole modules, and no adapted or tied one."""
    shards, adapted, weights = parameter_shards(architecture), adapters_in(trained), {}
    for name in (name for name in trained if not is_adapter(name)):
        module = name.rpartition(".")[0]
        is_whole = all(other in trained for other in shards if other.rpartition(".")[0] == module)
        is_tied = architecture.tied and module in ("embeddings.tokens", "head")
        theirs = family.their_names(name) if name in shards else []
        is_plain = len(theirs) == 1 and not family.is_by_head(name) and f"{module}.weight" not in adapted
        if is_tied or not (is_whole and is_plain):
            raise ValueError(
                f"peft's format has no place for {name}, which was trained; export the run merged"
            )
        tensor = trained[name][...]
        weights[theirs[0]] = tensor.t() if family.is_transposed(name) else tensor
    return weights
