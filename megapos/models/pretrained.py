"""Trained models, from the Hugging Face hub, a Hugging Face folder or a megapos run."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from megapos.checkpoint import MANIFEST, Checkpoint, DamagedError, checkpoint_folders, newest_checkpoint
from megapos.layers.named_draws import fill_blank, named_draws, works_on_meta
from megapos.layers.parts import Parts
from megapos.models import own_format
from megapos.models.extension import CHANGEABLE, extended
from megapos.models.huggingface.family import parameter_shards
from megapos.models.huggingface.files import CONFIG, INDEX, WEIGHTS
from megapos.models.huggingface.reader import untrained_tensor
from megapos.models.kinds import stock_class
from megapos.models.run_source import RunSource
from megapos.models.source import ORIGIN, HuggingFaceSource, Source
from megapos.parallel.grid import Group
from megapos.parallel.state import load_full_state_dict

__all__ = ["ORIGIN", "Source", "load_pretrained", "open_run", "open_source"]

logger = logging.getLogger(__name__)


def open_source(source: str | Path) -> Source:
    """Find a hub name, a Hugging Face folder, an export, a run folder or one checkpoint, and check it.

    A run gives its newest good checkpoint. Raises ValueError for whatever is unsupported, missing or
    damaged. Nothing that a file names is imported or run.
    """
    folder = Path(source).expanduser().absolute()
    if folder.is_file():
        raise ValueError(f"cannot load {source}: it is a file; name the model's folder")
    if not folder.is_dir():
        return HuggingFaceSource(str(source))
    if (folder / own_format.RECORD).exists():
        if trained := checkpoint_folders(folder):
            raise ValueError(f"cannot load {source}: it holds both an export and a run; name {trained[0]}")
        return own_format.OwnFormatSource(folder)
    if (folder / CONFIG).exists() and any((folder / name).exists() for name in (WEIGHTS, INDEX)):
        if trained := [path for path in checkpoint_folders(folder) if (path / MANIFEST).exists()]:
            raise ValueError(
                f"cannot load {source}: it holds both a Hugging Face model and a run; name {trained[0]} for "
                f"the run's weights, or move the run elsewhere for the model's"
            )
        if (folder / MANIFEST).exists() and any(folder.glob("model-?????.safetensors")):
            raise ValueError(
                f"cannot load {source}: it holds both a Hugging Face model and a checkpoint; move one away"
            )
        return HuggingFaceSource(str(folder))
    if checkpoint_folders(folder) or ((folder / "checkpoints").is_dir() and not (folder / CONFIG).exists()):
        return open_run(folder)
    if (folder / MANIFEST).exists():
        checkpoint = Checkpoint.open(folder.resolve())
        if problems := checkpoint.damage():
            raise DamagedError(f"cannot load {source}: {'; '.join(problems)}")
        return RunSource(checkpoint)
    return HuggingFaceSource(str(folder))


def open_run(run_dir: str | Path) -> RunSource:
    """The newest good checkpoint of a folder that is known to be a run, whatever else it holds."""
    checkpoint, problems = newest_checkpoint(Path(run_dir).expanduser().absolute())
    if problems:
        logger.warning("using step %d, since %s", checkpoint.step, "; ".join(problems))
    return RunSource(checkpoint)


def load_pretrained(
    source: str | Path | Source,
    *,
    group: Group = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    dropout: float | None = None,
    model_class: Callable[..., nn.Module] | None = None,
    parts: Parts | None = None,
    **options: Any,
) -> Any:
    """The model of anything that `open_source` takes, in eval mode: a GPT, a BERT or a `model_class`.

    Every rank of `group` must call it. Each reads and keeps only its own slice of the weights. A model that
    has no attribute `architecture` is given one, from which `generate` learns its longest input.

    Args:
        dropout: for further training. By default a run keeps its own, and a Hugging Face model has none.
        model_class, parts: the user's classes, which a run needs if it had `model._target_` or
            `model.parts`, as in `parts={"mlp": Experts}`. They get the arguments that the run recorded.
        options: go to the model, such as `sequence_parallel` and `recompute`. Those that extend it, such as
            other `labels` or a larger `context`, go to `megapos.models.extension.extended`.
    """
    source = source if isinstance(source, Source) else open_source(source)
    changes = {name: options.pop(name) for name in (*CHANGEABLE, "context") if name in options}
    architecture = extended(source.architecture, changes)
    architecture = architecture if dropout is None else replace(architecture, dropout=dropout)
    recorded, parts = source.own_classes, parts or {}
    _require_classes(source, model_class, parts)
    chosen = model_class or stock_class(architecture)
    build = recorded.model.with_args(chosen) if recorded.model else chosen
    if parts:
        options["parts"] = {
            name: recorded.parts[name].with_args(part) if name in recorded.parts else part
            for name, part in parts.items()
        }
    # As in training, the user's code gets real tensors and the run's seed: it may make what no file holds.
    with named_draws(source.seed), torch.device("meta" if works_on_meta(chosen) else "cpu"):
        model = build(architecture, group=group, **options)
    fill_blank(model.to(dtype), "", torch.device(device), seed=None)
    tensors = source.tensors_for(architecture)
    if architecture.labels != source.architecture.labels:  # the head is new
        shapes = {name: shard.shape for name, shard in parameter_shards(architecture).items()}
        fresh = {name: untrained_tensor(name, shapes[name]) for name in shapes if name not in tensors}
        tensors = {**tensors, **fresh}
    load_full_state_dict(model, tensors)
    if not hasattr(model, "architecture"):
        vars(model)["architecture"] = architecture
    return model.eval()


def _require_classes(source: Source, model_class: object | None, parts: Parts) -> None:
    if missing := source.own_classes.missing(model_class, parts):
        keywords = [f"model_class={missing.model.target}"] if missing.model else []
        if missing.parts:
            listed = ", ".join(f"{name!r}: {part.target}" for name, part in missing.parts.items())
            keywords.append(f"parts={{{listed}}}")
        raise ValueError(
            f"{source.name} was trained with {missing}, and megapos imports nothing that a file names; "
            f"import what you trust, and call load_pretrained(..., {', '.join(keywords)})"
        )
