"""Trained models, from the Hugging Face hub, a Hugging Face folder or a megapos run."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from megapos.checkpoint import MANIFEST, Checkpoint, DamagedError, checkpoint_folders, newest_checkpoint
from megapos.models.bert import BERT
from megapos.models.extension import CHANGEABLE, extended
from megapos.models.gpt import GPT
from megapos.models.huggingface.files import CONFIG, INDEX, WEIGHTS
from megapos.models.run_source import RunSource
from megapos.models.source import ORIGIN, HuggingFaceSource, Source
from megapos.parallel.grid import Group
from megapos.parallel.state import load_full_state_dict

__all__ = ["ORIGIN", "Source", "load_pretrained", "open_run", "open_source"]

logger = logging.getLogger(__name__)


def open_source(source: str | Path) -> Source:
    """Find a hub name, a Hugging Face folder, a run folder or one checkpoint of a run, and check it.

    A run gives its newest good checkpoint. Raises ValueError for whatever is unsupported, missing or
    damaged. Nothing that a file names is imported or run.
    """
    folder = Path(source).expanduser().absolute()
    if folder.is_file():
        raise ValueError(f"cannot load {source}: it is a file; name the model's folder")
    if not folder.is_dir():
        return HuggingFaceSource(str(source))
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
    model_class: type[GPT | BERT] | None = None,
    **options: Any,
) -> GPT | BERT:
    """The GPT or BERT of anything that `open_source` takes, in eval mode.

    Every rank of `group` must call it. Each reads and keeps only its own slice of the weights.

    Args:
        dropout: for further training. By default a run keeps its own, and a Hugging Face model has none.
        model_class: the class to build. A run that trained a class of the user's own needs it.
        options: go to the model, such as `sequence_parallel` and `recompute`. Those that extend it, such as
            a larger `vocab_size` or `context`, go to `megapos.models.extension.extended`.
    """
    source = source if isinstance(source, Source) else open_source(source)
    changes = {name: options.pop(name) for name in (*CHANGEABLE, "context") if name in options}
    shape = extended(source.architecture, changes)
    shape = shape if dropout is None else replace(shape, dropout=dropout)
    if model_class is not None:  # built for real, since its buffers may be in no checkpoint
        arguments = source.run_config.get("model", {}).get("args") or {}
        model = model_class(shape, group=group, **(arguments | options)).to(device, dtype)
    elif source.own_class:
        raise ValueError(
            f"{source.name} was trained as {source.own_class}, and megapos imports nothing that a file "
            "names; pass that class as load_pretrained(..., model_class=)"
        )
    else:
        with torch.device("meta"):
            model = (GPT if shape.kind == "gpt" else BERT)(shape, group=group, **options)
        model.to(dtype).to_empty(device=device)
    load_full_state_dict(model, source.tensors_for(shape))
    return model.eval()
