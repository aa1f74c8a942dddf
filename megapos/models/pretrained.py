"""Trained models, from the Hugging Face hub, a Hugging Face folder or a megapos run."""

import logging
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from megapos.checkpoint import MANIFEST, Checkpoint, DamagedError, newest_checkpoint
from megapos.hub import open_repository
from megapos.layers.architecture import Architecture
from megapos.models.bert import BERT
from megapos.models.gpt import GPT
from megapos.models.huggingface.config import read_config
from megapos.models.huggingface.files import CONFIG, weight_files
from megapos.models.huggingface.origin import RECORD, Origin, read_stop_ids
from megapos.models.huggingface.reader import Weights
from megapos.parallel.grid import Group
from megapos.parallel.state import load_full_state_dict

logger = logging.getLogger(__name__)

ORIGIN = "origin"
"""The folder of a run that holds its `Origin`."""


class Source(ABC):
    """A model that `open_source` has found and checked. It holds no weights, so it can be sent to ranks.

    Attributes:
        name: opens these very weights again: the hub name with its commit, the folder, or the checkpoint.
        architecture: completed.
        run_config: the resolved config of the run that trained it; empty for a Hugging Face model.
    """

    def __init__(self, name: str, architecture: Architecture, run_config: dict[str, Any]) -> None:
        self.name, self.architecture, self.run_config = name, architecture, run_config

    @property
    def own_class(self) -> str | None:
        """The name of the user's class that the run trained, if it was not a plain GPT or BERT."""
        return self.run_config.get("model", {}).get("_target_")

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The ids at which its generation config, or that of the model it was tuned from, ends a text."""
        return self.origin.stop_ids if self.origin else ()

    def store_origin(self, run_dir: str | Path) -> None:
        """Keep in `run_dir/origin` what the export of a run that starts from this model must carry.

        One process calls it, before the run's first checkpoint. It replaces what an earlier start stored.
        """
        origin, folder = self.origin, Path(run_dir, ORIGIN)
        if (folder / RECORD).exists():
            shutil.rmtree(folder)
        if origin:
            origin.store(folder)

    @property
    @abstractmethod
    def origin(self) -> Origin | None:
        """The Hugging Face model that it is, or that it was tuned from."""

    @property
    @abstractmethod
    def tokenizer(self) -> str | None:
        """What `load_tokenizer` finds its tokenizer by, or None if it has none."""

    @abstractmethod
    def tensors(self) -> Mapping[str, Any]:
        """Full tensors under our names, a tied one under its first. Slicing one reads only the slice."""


class HuggingFaceSource(Source):
    def __init__(self, name: str) -> None:
        try:
            repository = open_repository(name)
            if (config := repository.read_object(CONFIG)) is None:
                raise ValueError(
                    f"found no {CONFIG} and no checkpoints; name a model's folder, a run or a hub model"
                )
            family, architecture = read_config(config)
            stop_ids = read_stop_ids(repository, config)
            self._weights = weights = Weights(family, architecture, weight_files(repository))
        except ValueError as error:
            raise ValueError(f"cannot load {name}: {error}") from None
        weights.warn(name)
        self._origin = Origin(
            repository.name,
            repository.revision,
            repository,
            config,
            stop_ids,
            weights.untrained,
            weights.spare,
        )
        super().__init__(repository.pinned_name, architecture, {})

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def tokenizer(self) -> str | None:
        return self.name if "tokenizer.json" in self._origin.repository.files() else None

    def tensors(self) -> Mapping[str, Any]:
        return self._weights.tensors()


class RunSource(Source):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, config = checkpoint, checkpoint.manifest["config"]
        settings = {
            field.name: config["model"].get(field.name, field.default) for field in fields(Architecture)
        }
        super().__init__(str(checkpoint.folder), Architecture(**settings).completed(), config)

    @cached_property
    def origin(self) -> Origin | None:
        folder = self.checkpoint.folder.parent.parent / ORIGIN
        return Origin.stored_in(folder) if folder.is_dir() else None

    @property
    def tokenizer(self) -> str | None:
        folder = self.checkpoint.folder.parent.parent / "tokenizer"
        return str(folder) if folder.is_dir() else None

    def tensors(self) -> Mapping[str, Any]:
        return self.checkpoint.tensors("model")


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
    if (folder / MANIFEST).exists() and not (folder / CONFIG).exists():
        checkpoint = Checkpoint.open(folder.resolve())
        if problems := checkpoint.damage():
            raise DamagedError(f"cannot load {source}: {'; '.join(problems)}")
        return RunSource(checkpoint)
    if (folder / "checkpoints").is_dir() and not (folder / CONFIG).exists():
        checkpoint, problems = newest_checkpoint(folder)
        if problems:
            logger.warning("using step %d, since %s", checkpoint.step, "; ".join(problems))
        return RunSource(checkpoint)
    return HuggingFaceSource(str(folder))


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
        options: go to the model, such as `sequence_parallel` and `recompute`.
    """
    source = source if isinstance(source, Source) else open_source(source)
    shape = source.architecture if dropout is None else replace(source.architecture, dropout=dropout)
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
    load_full_state_dict(model, source.tensors())
    return model.eval()
