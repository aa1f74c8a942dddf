"""A checkpoint of a run as a `Source`. What lies around it is used only if it belongs to that checkpoint."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any, get_origin

from megapos.checkpoint import MANIFEST, Checkpoint, DamagedError, checkpoint_folders
from megapos.data.config import DataConfig
from megapos.data.dataset import knows_tokenizer
from megapos.data.migration import migrate_data_config
from megapos.data.tokenizer import Tokenizer, load_tokenizer
from megapos.layers.architecture import Architecture
from megapos.models.base import base_tensors, merged_tensors
from megapos.models.huggingface.family import FIELD_TYPES, parameter_shards
from megapos.models.huggingface.origin import RECORD, Origin
from megapos.models.lora import adapter_scale
from megapos.models.own_classes import OwnClasses
from megapos.models.source import ORIGIN, HuggingFaceSource, Source

logger = logging.getLogger(__name__)

LARGEST_SIZE = 2**24
RECORD_KEYS = {"tokenizer", "train", "weights", "isolate_documents", "end_of_text_id", "mask_rate"}


class RunSource(Source):
    """A checkpoint, with the tokenizer and the origin that lie in its run's folder.

    Attributes:
        adapter_scale: None unless it is a LoRA run. Its `tensors` have the adapters merged in.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self._run_dir = checkpoint, checkpoint.folder.parent.parent
        config = checkpoint.manifest.config
        try:
            architecture = stored_architecture(config.get("model"))
            seed, self.micro_batch = _stored_seed_and_micro_batch(config.get("train"))
            own_classes = OwnClasses.read(config["model"])
            self.adapter_scale = _stored_adapter_scale(config.get("lora", {}))
            _check_data_settings(config.get("data"))
            _check_data_record(checkpoint.manifest.data)
        except ValueError as error:
            raise DamagedError(f"cannot load {checkpoint.folder}: in its {MANIFEST}, {error}") from None
        super().__init__(str(checkpoint.folder), architecture, config, own_classes, seed)
        base_tensors(checkpoint, check=True)
        if not own_classes:
            self._check_weights()

    @cached_property
    def data_config(self) -> DataConfig:
        """The run's `data.` settings, in today's terms."""
        masked = not self.architecture.is_causal
        return DataConfig(**migrate_data_config(self.run_config["data"], masked=masked).config)

    @cached_property
    def origin(self) -> Origin | None:
        folder = self._run_dir / ORIGIN
        if not self.run_config["model"].get("init_from") or not (folder / RECORD).exists():
            return None
        if self.checkpoint.folder.parent.name != "checkpoints":
            return None
        if self.tokenizer_identity and self.tokenizer != str(self._run_dir / "tokenizer"):
            return None  # the checkpoint was copied into another run
        origin = Origin.stored_in(folder)
        return origin if origin.describes(self.architecture) else None

    def find_origin(self) -> Origin | None:
        """A checkpoint that has no `origin` folder, such as a copied one, needs its `model.init_from`."""
        name = self.run_config["model"].get("init_from")
        if self.origin or not isinstance(name, str):
            return self.origin
        folder = Path(name).expanduser()
        if checkpoint_folders(folder) or (folder / MANIFEST).exists():
            return None
        with suppress(ValueError):
            if (origin := HuggingFaceSource(name).origin).describes(self.architecture):
                return origin
        logger.warning("%s is gone or has changed, so the export cannot carry its other files", name)
        return None

    @cached_property
    def tokenizer(self) -> str | None:
        if not self.tokenizer_identity:
            return None
        folder = self._run_dir / "tokenizer"
        names = [str(folder) if folder.is_dir() else None, self.run_config["data"].get("tokenizer"), "bytes"]
        return next((name for name in names if name and self._trained_with(name)), None)

    @cached_property
    def tokenizer_identity(self) -> str | None:
        """None if it was trained on token files whose tokenizer nobody named."""
        identity, settings = self.checkpoint.manifest.tokenizer_identity, self.run_config["data"]
        is_version_1 = self.checkpoint.manifest.format_version == 1
        if not is_version_1 or settings.get("tokenizer") or settings.get("train") is None:
            return identity
        try:  # version 1 recorded `bytes` for such files
            known = knows_tokenizer(DataConfig(**settings))
        except ValueError:  # the files are gone
            as_bytes = load_tokenizer("bytes")
            known = identity != as_bytes.identity or self.architecture.vocab_size == as_bytes.vocab_size
        return identity if known else None

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        last_id = self.architecture.vocab_size - 1
        if self.tokenizer_identity is None:
            if not self.architecture.is_causal and tokenizer.mask_id != last_id:
                raise ValueError(
                    f"{self.name} was trained with no tokenizer, so its last id, {last_id}, is its mask; "
                    f"the mask of {tokenizer.name} is {tokenizer.mask_id}"
                )
        elif not tokenizer.has_identity(self.tokenizer_identity):
            raise ValueError(
                f"{self.name} was not trained with the tokenizer {tokenizer.name}; name the folder "
                "`tokenizer` of its run"
            )

    def check_healthy(self) -> None:
        if self.checkpoint.manifest.has_diverged:
            loss = self.checkpoint.manifest.val_loss
            raise ValueError(
                f"the validation loss of {self.name} is {loss}; use a checkpoint from before it diverged"
            )

    def tensors(self) -> Mapping[str, Any]:
        tensors = base_tensors(self.checkpoint) | self.checkpoint.tensors("model")
        return tensors if self.adapter_scale is None else merged_tensors(tensors, self.adapter_scale)

    def _check_weights(self) -> None:
        tensors, layers = self.tensors(), self.architecture.layers
        if layers > len(tensors):  # before that many blocks are built
            raise DamagedError(f"cannot load {self.name}: it has no weights for {layers} layers")
        for name, shard in parameter_shards(self.architecture).items():
            if name not in tensors or tensors[name].shape != shard.shape:
                raise DamagedError(f"cannot load {self.name}: it has no {name} of shape {shard.shape}")

    def _trained_with(self, name: str) -> bool:
        try:
            self.check_tokenizer(load_tokenizer(name))
        except ValueError:
            return False
        return True


def stored_architecture(settings: Any) -> Architecture:
    """From the section `model` of a stored config. A setting that is newer than it has its default."""
    if not isinstance(settings, dict):
        raise ValueError("the config has no model")
    values = {name: settings.get(name, default) for name, default in vars(Architecture()).items()}
    for name, value in values.items():
        expected = get_origin(FIELD_TYPES[name]) or FIELD_TYPES[name]
        if type(value) is not expected and (type(value), expected) != (int, float):
            raise ValueError(f"model.{name}={value!r} is not of type {expected.__name__}")
        if expected is int and value > LARGEST_SIZE:
            raise ValueError(f"model.{name}={value} is too large; the limit is {LARGEST_SIZE}")
    return Architecture(**values).completed()


def _stored_seed_and_micro_batch(settings: Any) -> tuple[int, int]:
    if not isinstance(settings, dict):
        raise ValueError("the config has no train")
    seed, micro_batch = settings.get("seed", 0), settings.get("micro_batch", 0)
    for key, value in (("seed", seed), ("micro_batch", micro_batch)):
        if type(value) is not int or value < 0:
            raise ValueError(f"train.{key}={value!r} is not a whole number of 0 or more")
    return seed, micro_batch


def _stored_adapter_scale(settings: Any) -> float | None:
    if not isinstance(settings, dict):
        raise ValueError("the config has no valid lora")
    rank, alpha = settings.get("rank", 0), settings.get("alpha")
    if type(rank) is not int or rank < 0 or not isinstance(alpha, int | float | None):
        raise ValueError(f"lora.rank={rank!r} or lora.alpha={alpha!r} is not a valid number")
    return adapter_scale(rank, alpha) if rank else None


def _check_data_settings(settings: Any) -> None:
    if not isinstance(settings, dict):
        raise ValueError("the config has no data")
    if unknown := settings.keys() - {field.name for field in fields(DataConfig)}:
        raise ValueError(f"data.{min(unknown)} is not a setting of this megapos")
    for key in ("tokenizer", "end_of_text", "cache_dir"):
        if not isinstance(settings.get(key), str | None):
            raise ValueError(f"data.{key}={settings[key]!r} is not of type str")


def _check_data_record(record: dict[str, Any]) -> None:
    """What every version has recorded of its data."""
    if ("class" in record or "task" in record) and "tokenizer" in record:  # these have no corpora
        return
    if missing := RECORD_KEYS - record.keys():
        raise ValueError(f"the record of the data has no {min(missing)}")
    corpora = record["train"]
    if not isinstance(corpora, list) or not all(isinstance(corpus, dict) for corpus in corpora):
        raise ValueError("the record of the data has no list of corpora")
