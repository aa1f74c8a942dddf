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

from megapos.checkpoint import MANIFEST, Checkpoint, DamagedError, checkpoint_folders, newest_checkpoint
from megapos.data.config import DataConfig
from megapos.data.tokenizer import Tokenizer, load_tokenizer
from megapos.hub import open_repository
from megapos.layers.architecture import Architecture
from megapos.models.bert import BERT
from megapos.models.gpt import GPT
from megapos.models.huggingface.config import read_config
from megapos.models.huggingface.family import FIELD_TYPES, parameter_shards
from megapos.models.huggingface.files import CONFIG, INDEX, WEIGHTS, weight_files
from megapos.models.huggingface.origin import RECORD, Origin, read_stop_ids
from megapos.models.huggingface.reader import Weights
from megapos.parallel.grid import Group
from megapos.parallel.state import load_full_state_dict

logger = logging.getLogger(__name__)

LARGEST_SIZE = 2**24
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

    def check_class(self, target: str | None) -> None:
        """Raise if a run with `model._target_=target` would drop the class that these weights belong to."""
        if self.own_class and target is None:
            raise ValueError(
                f"{self.name} was trained as {self.own_class}, and a plain model would compute something "
                f"else; set model._target_={self.own_class}, with its model.args"
            )

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:  # noqa: B027
        """Raise if the weights are known to have been trained with another tokenizer."""

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The ids at which its generation config, or that of the model it was tuned from, ends a text."""
        return self.origin.stop_ids if self.origin else ()

    def store_origin(self, run_dir: str | Path) -> None:
        """Keep in `run_dir/origin` what the export of a run that starts from this model must carry.

        One process calls it, before the run's first checkpoint. It replaces what an earlier start stored.
        """
        origin, folder = self.origin, Path(run_dir, ORIGIN)
        if origin and folder.exists() and not (folder / RECORD).exists():
            raise ValueError(f"{folder} is not a run's, and the run needs that name; use a new run_dir")
        if origin and Path(origin.repository.name).resolve() == folder.resolve():
            return  # this is a checkpoint of that very run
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
    """A checkpoint, with the tokenizer and the origin that lie in its run's folder."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self._run_dir = checkpoint, checkpoint.folder.parent.parent
        config = checkpoint.manifest["config"]
        try:
            architecture = _stored_architecture(config.get("model"))
        except ValueError as error:
            raise DamagedError(f"cannot load {checkpoint.folder}: in its {MANIFEST}, {error}") from None
        super().__init__(str(checkpoint.folder), architecture, config)
        if not self.own_class:
            self._check_weights()

    @cached_property
    def data_config(self) -> DataConfig:
        """The run's `data.` settings."""
        return DataConfig(**self.run_config["data"])

    @cached_property
    def origin(self) -> Origin | None:
        folder = self._run_dir / ORIGIN
        in_its_run = self.checkpoint.folder.parent.name == "checkpoints" and not self._has_other_tokenizer
        if not (self.run_config["model"].get("init_from") and (folder / RECORD).exists() and in_its_run):
            return None
        return Origin.stored_in(folder)

    @cached_property
    def tokenizer(self) -> str | None:
        if not self._tokenizer_identity:
            return None
        names = [str(self._run_dir / "tokenizer")] if (self._run_dir / "tokenizer").is_dir() else []
        return next((name for name in [*names, "bytes"] if self._trained_with(name)), None)

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        if self._tokenizer_identity not in (None, tokenizer.identity):
            raise ValueError(
                f"{self.name} was not trained with the tokenizer {tokenizer.name}; name the folder "
                "`tokenizer` of its run"
            )

    def tensors(self) -> Mapping[str, Any]:
        return self.checkpoint.tensors("model")

    @cached_property
    def _tokenizer_identity(self) -> str | None:
        """None if it was trained on token files whose tokenizer nobody named."""
        return self.checkpoint.manifest["data"].get("tokenizer")

    @property
    def _has_other_tokenizer(self) -> bool:
        folder = self._run_dir / "tokenizer"
        return bool(self._tokenizer_identity) and self.tokenizer != str(folder)

    def _check_weights(self) -> None:
        tensors, shape = self.tensors(), self.architecture
        if shape.layers > len(tensors):  # before that many blocks are built
            raise DamagedError(f"cannot load {self.name}: it has no weights for {shape.layers} layers")
        for name, shard in parameter_shards(shape).items():
            if name not in tensors or tensors[name].shape != shard.shape:
                raise DamagedError(f"cannot load {self.name}: it has no {name} of shape {shard.shape}")

    def _trained_with(self, name: str) -> bool:
        try:
            self.check_tokenizer(load_tokenizer(name))
        except ValueError:
            return False
        return True


def _stored_architecture(settings: Any) -> Architecture:
    """A setting that is newer than the checkpoint has its default."""
    if not isinstance(settings, dict):
        raise ValueError("the config has no model")
    values = {field.name: settings.get(field.name, field.default) for field in fields(Architecture)}
    for name, value in values.items():
        kind = FIELD_TYPES[name]
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise ValueError(f"model.{name}={value!r} is not of type {kind.__name__}")
        if kind is int and value > LARGEST_SIZE:
            raise ValueError(f"model.{name}={value} is too large; the limit is {LARGEST_SIZE}")
    return Architecture(**values).completed()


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
