"""A user's map-style dataset as the data of a task: split, shuffled, padded and known again on resume."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any, ClassVar

import numpy as np

from megapos.data.batch import Batch
from megapos.data.config import DataConfig
from megapos.data.dataset import DEFAULT_VAL_FRACTION, DEFAULT_VAL_TOKENS
from megapos.data.items import Item
from megapos.data.order import keyed_hash, sample_order, seed_key
from megapos.data.own_dataset import OwnDataset, required_parameters
from megapos.data.samples import Sample, collate
from megapos.tasks.task import DataRequest

# Every other `data.` setting is about files.
USED_SETTINGS = {
    *("_target_", "args", "val_args", "val_fraction", "val_samples"),
    *("tokenizer", "end_of_text", "mask_rate", "cache_dir"),
}
# How a difference in each entry of `OwnData.describe` is put.
DESCRIBED = {
    "class": "data._target_",
    "items": "the length of the dataset",
    "train_items": "the number of items to train on",
    "val_items": "the number of items to validate on",
    "mask_rate": "data.mask_rate",
}


class OwnData(ABC):
    """A `TaskData`. A task says, in `to_sample`, what is predicted of each item.

    The order of an epoch is computed for each sample, so it takes no memory at any length of the dataset.

    Attributes:
        train, val: the user's objects. They are one and the same if the end of it is held out.
        tokenizer: None unless `data.tokenizer` is named or the class asks for one.
        is_causal: whether the model looks only backwards, so that it never sees the padding.
    """

    is_causal: ClassVar[bool]
    reads_in_thread = False  # `__getitem__` may draw from the global generators

    def __init__(self, request: DataRequest) -> None:
        config, self.request, self.context = request.config, request, request.architecture.context
        config.check()
        _refuse_file_settings(config)
        assert request.own_class is not None
        asked = required_parameters(request.own_class) - config.args.keys()
        self.tokenizer = request.tokenizer if config.tokenizer is not None or "tokenizer" in asked else None

        self.train = self.val = self._build(asked, "train", {})
        self._train_items, self._val_indices = len(self.train), range(0)
        if config.val_args or "split" in asked:
            self._open_validation_set(asked)
        else:
            self._hold_out_end()
        self.validation_samples = min(len(self._val_indices), config.val_samples or len(self._val_indices))
        for dataset in (self.train, self.val):  # so that a common mistake shows before the ranks start
            for index, item in dataset.probes.items():
                self._sample(dataset, index, item, seed_key(0))
        self.notes = list(self._notes())

    @abstractmethod
    def to_sample(self, item: Item, key: np.ndarray) -> Sample:
        """The inputs and targets of an item. `key`, an array of one uint64, seeds any random choice."""

    def train_batch(self, first_sample: int, count: int) -> Batch:
        positions = np.arange(first_sample, first_sample + count)
        _, indices, keys = sample_order(positions, np.array([self._train_items]), [1], self.request.seed)
        return self._batch(self.train, indices.tolist(), keys, first_sample)

    def validation_batch(self, first_sample: int, count: int) -> Batch:
        numbers = range(first_sample, min(first_sample + count, self.validation_samples))
        indices = [self._val_indices[n * len(self._val_indices) // self.validation_samples] for n in numbers]
        return self._batch(self.val, indices, keyed_hash(seed_key(0), np.array(indices)), first_sample)

    def describe(self) -> dict[str, Any]:
        return {
            "class": self.request.config._target_,
            "tokenizer": self.tokenizer.identity if self.tokenizer else None,
            "items": len(self.train),
            "train_items": self._train_items,
            "val_items": len(self._val_indices),
            "content": [self.train.fingerprint, self.val.fingerprint],
        }

    def differences(self, recorded: Mapping[str, Any]) -> list[str]:
        now = self.describe()
        if "class" not in recorded:
            return [f"the run trained on files, and now has data._target_={now['class']}"]
        for key, subject in DESCRIBED.items():  # each may be the cause of those after it
            if recorded.get(key) != now.get(key):
                return [f"{subject} was {recorded.get(key)} and is {now.get(key)}"]
        if recorded["tokenizer"] and not self.request.tokenizer.has_identity(recorded["tokenizer"]):
            return [f"the tokenizer, {self.request.tokenizer.name}, is not the one that the run began with"]
        if recorded["content"] != now["content"]:
            return [f"{self.train.name} gives other items than the run began with"]
        return []

    def _build(self, asked: set[str], split: str, replaced: Mapping[str, Any]) -> OwnDataset:
        request = self.request
        offered = {
            "tokenizer": request.tokenizer,
            "context": self.context,
            "vocab_size": request.architecture.vocab_size,
            "seed": request.seed,
            "split": split,
        }
        arguments = {name: offered[name] for name in asked & offered.keys()} | request.config.args
        name = f"data._target_={request.config._target_}" + ("" if split == "train" else " (for validation)")
        assert request.own_class is not None
        return OwnDataset(name, request.own_class, {**arguments, **replaced}, request.architecture)

    def _open_validation_set(self, asked: set[str]) -> None:
        config = self.request.config
        if config.val_fraction is not None:
            raise ValueError(
                f"data.val_fraction would go unused, as {self.train.name} has its own validation set; "
                "leave it out"
            )
        self.val = self._build(asked, "val", config.val_args)
        self._val_indices = range(len(self.val))
        if (len(self.val), self.val.fingerprint) == (len(self.train), self.train.fingerprint):
            raise ValueError(
                f"{self.train.name} gives the same items for validation as for training; "
                "choose others with data.val_args"
            )

    def _hold_out_end(self) -> None:
        items, fraction = len(self.train), self.request.config.val_fraction
        default = min(DEFAULT_VAL_FRACTION * items, DEFAULT_VAL_TOKENS / self.context)
        held_out = max(round(default if fraction is None else fraction * items), 1)
        if held_out >= items:
            raise ValueError(
                f"{self.train.name} has a length of {items}, which leaves nothing to train on beside "
                f"{held_out} for validation; add items, or give validation its own with data.val_args"
            )
        self._train_items, self._val_indices = items - held_out, range(items - held_out, items)

    def _batch(self, dataset: OwnDataset, indices: list[int], keys: np.ndarray, first_sample: int) -> Batch:
        samples = [
            self._sample(dataset, index, dataset.read(index, seed=int(key[0])), key)
            for index, key in zip(indices, keys[:, None], strict=True)
        ]
        return collate(samples, self.context, first_sample, is_causal=self.is_causal)

    def _sample(self, dataset: OwnDataset, index: int, item: Item, key: np.ndarray) -> Sample:
        sample = self.to_sample(item, key)
        if len(sample) > self.context:
            raise ValueError(
                f"item {index} of {dataset.name} has {len(sample)} tokens, which is too long for "
                f"model.context={self.context}; cut it, or raise that"
            )
        return sample

    def _notes(self) -> Iterator[str]:
        yield (
            f"Data    {self.request.config._target_}: {self._train_items:,} items to train on, and "
            f"{self.validation_samples:,} to validate on"
        )
        if unread := sorted(self.train.columns.keys() - {"loss_mask"}):
            yield f"The items' {', '.join(unread)} go into batch.extras, which only a model's own loss reads."


def _refuse_file_settings(config: DataConfig) -> None:
    for setting in fields(config):
        if setting.name not in USED_SETTINGS and (value := getattr(config, setting.name)) != setting.default:
            raise ValueError(
                f"data.{setting.name}={value} would go unused beside data._target_; leave it out, and give "
                "the class what it needs in data.args and data.val_args"
            )
