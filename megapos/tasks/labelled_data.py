"""Labelled texts as the data of a task: split, shuffled, and put end to end with no padding."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from megapos.data.batch import Batch
from megapos.data.config import DataConfig
from megapos.data.examples import Examples, read_examples
from megapos.data.order import keyed_hash, sample_order, seed_key
from megapos.data.text_pairs import Template, gives_token_types
from megapos.tasks.task import DataRequest

HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 5000
UNUSED_SETTINGS = ("_target_", "args", "val_args", "mask_rate", "start_token", "token_dtype")
# How a difference in each entry of `LabelledData.describe` is put. Each may be the cause of those after it.
DESCRIBED = {
    "train": "data.train has other texts or labels than the run began with",
    "val": "data.val has other texts or labels than the run began with",
    "train_examples": "data.val_fraction holds out another number of examples",
}


class FramedExamples:
    """Examples as a model gets them.

    Attributes:
        targets: all 0 if the examples are not `is_labelled`.
        lengths: of each example, framed and cut to the context.
    """

    def __init__(self, examples: Examples, request: DataRequest, is_labelled: bool = True) -> None:
        self.examples, self.is_labelled, architecture = examples, is_labelled, request.architecture
        self._template = Template.of(request.tokenizer, is_pair=request.config.pair_key is not None)
        self._context = architecture.context
        self._has_types = architecture.token_types > 1 and gives_token_types(request.tokenizer)
        self._uncut_lengths = examples.lengths.sum(1) + self._template.added
        self.lengths = np.minimum(self._uncut_lengths, self._context)
        self._check(request)
        self.targets = np.zeros(len(examples), np.int64)
        if is_labelled:
            self.targets = examples.labels.targets(architecture.labels)

    def _check(self, request: DataRequest) -> None:
        examples, added, vocab_size = self.examples, self._template.added, request.architecture.vocab_size
        if self._context <= added:
            raise ValueError(
                f"model.context={self._context} leaves no room for text within the {added} tokens that "
                f"{request.tokenizer.name} puts around it; raise it"
            )
        if not self.lengths.all():
            place = examples.labels.places[self.lengths.argmin()]
            raise ValueError(f"{place}: the text is empty, which leaves the model no token; remove it")
        if examples.ids.max(initial=0) >= vocab_size:
            raise ValueError(
                f"{request.tokenizer.name} gives the id {examples.ids.max()}, which is beyond "
                f"model.vocab_size={vocab_size}; raise that, or use the model's own tokenizer"
            )

    def notes(self) -> list[str]:
        if not (cut := int((self._uncut_lengths > self._context).sum())):
            return []
        return [
            f"{cut:,} of {len(self.examples):,} examples are cut to the context of {self._context} tokens; "
            f"the longest has {self._uncut_lengths.max():,} ({self._longest_place})."
        ]

    @property
    def _longest_place(self) -> str:
        return self.examples.labels.places[self._uncut_lengths.argmax()]

    def batch(self, indices: np.ndarray, first_sample: int) -> Batch:
        filled = [self._template.fill(*self.examples.texts(index), self._context) for index in indices]
        tokens, types = (torch.from_numpy(np.concatenate(parts))[None] for parts in zip(*filled, strict=True))
        return Batch(
            tokens,
            torch.from_numpy(self.targets[indices]),
            document_ids=torch.from_numpy(np.arange(len(indices)).repeat(self.lengths[indices]))[None],
            first_sample=first_sample,
            token_type_ids=types if self._has_types else None,
        )


def spread(indices: np.ndarray, most: int | None) -> np.ndarray:
    """At most that many of them, evenly spaced."""
    count = min(len(indices), most or len(indices))
    return indices[np.arange(count) * len(indices) // count]


def held_out_count(count: int, fraction: float | None) -> int:
    return max(round(min(HELD_OUT_SHARE * count, MOST_HELD_OUT) if fraction is None else fraction * count), 1)


def held_out(targets: np.ndarray, fraction: float | None) -> np.ndarray:
    """The indices to validate on: the same share of each class, drawn alike for every seed.

    So a file that is sorted by label is split fairly. Each class keeps an example to train on.
    """
    count = len(targets)
    classes = targets if targets.dtype == np.int64 else np.zeros(count, np.int64)
    by_class = np.lexsort([keyed_hash(seed_key(0), np.arange(count)), classes])
    spare = by_class[1:][np.diff(classes[by_class]) == 0]  # all but the first of each class
    if not len(spare):
        raise ValueError(f"data.train has {count} examples, too few to hold any out; add some, or data.val")
    return np.sort(spread(spare, held_out_count(count, fraction)))


def refuse_unused_settings(config: DataConfig) -> None:
    config.check()
    unused = [name for name in UNUSED_SETTINGS if getattr(config, name) != getattr(DataConfig(), name)]
    if config.isolate_documents is False:
        unused.append("isolate_documents")
    if unused:
        raise ValueError(
            f"data.{unused[0]}={getattr(config, unused[0])} would go unused, since task=classify reads "
            "labelled records from data.train and data.val; leave it out"
        )


class LabelledData:
    """A `TaskData` that `CountsTokens`.

    Attributes:
        train, val: one and the same if a part of `data.train` is held out.
        train_indices, val_indices: the examples of each that are used.
    """

    reads_in_thread = True

    def __init__(self, request: DataRequest) -> None:
        config, self.request = request.config, request
        refuse_unused_settings(config)
        labels = request.architecture.labels
        if config.label_type is not None and (config.label_type == "number") != (len(labels) == 1):
            raise ValueError(
                f"data.label_type={config.label_type} contradicts model.labels={labels}, where a single name "
                "stands for a number; leave either out"
            )
        self.train = self.val = FramedExamples(read_examples(config, "train", request.tokenizer), request)
        self.train_indices = np.arange(len(self.train.examples))
        if config.val is None:
            val_indices = held_out(self.train.targets, config.val_fraction)
            self.train_indices = np.delete(self.train_indices, val_indices)
        else:
            self.val = FramedExamples(read_examples(config, "val", request.tokenizer), request)
            self.val.examples.labels.require_among(self.train.examples.labels)
            val_indices = np.arange(len(self.val.examples))
            if self.val.examples.content == self.train.examples.content:
                raise ValueError(
                    f"data.val={config.val} has the same examples as data.train; validate on others "
                    "(data.val=null holds some out)"
                )
        self.val_indices = spread(val_indices, config.val_samples)
        self.validation_samples = len(self.val_indices)
        self.notes = list(self._notes())

    def train_batch(self, first_sample: int, count: int) -> Batch:
        return self.train.batch(self._in_order(first_sample, count), first_sample)

    def validation_batch(self, first_sample: int, count: int) -> Batch:
        return self.val.batch(self.val_indices[first_sample : first_sample + count], first_sample)

    def count_tokens(self, first_sample: int, count: int) -> int:
        size = len(self.train_indices)
        before = min(-first_sample % size, count)  # the samples up to the start of an epoch
        epochs, after = divmod(count - before, size)
        ends = self._in_order(first_sample, before), self._in_order(first_sample + count - after, after)
        return epochs * self._epoch_tokens + sum(int(self.train.lengths[end].sum()) for end in ends)

    @cached_property
    def _epoch_tokens(self) -> int:
        return int(self.train.lengths[self.train_indices].sum())

    def _in_order(self, first_sample: int, count: int) -> np.ndarray:
        positions, size = np.arange(first_sample, first_sample + count), np.array([len(self.train_indices)])
        return self.train_indices[sample_order(positions, size, [1], self.request.seed)[1]]

    def describe(self) -> dict[str, Any]:
        config = self.request.config
        return {
            "task": "classify",
            "tokenizer": self.request.tokenizer.identity,
            "train": self.train.examples.content,
            "val": None if config.val is None else self.val.examples.content,
            "train_examples": len(self.train_indices),
        }

    def differences(self, recorded: Mapping[str, Any]) -> list[str]:
        tokenizer, now = self.request.tokenizer, self.describe()
        if not tokenizer.has_identity(recorded["tokenizer"]):
            return [f"the tokenizer, {tokenizer.name}, is not the one that the run began with"]
        return [phrase for key, phrase in DESCRIBED.items() if recorded.get(key) != now[key]][:1]

    def _notes(self) -> Iterator[str]:
        yield (
            f"Data    {len(self.train_indices):,} examples to train on, and {self.validation_samples:,} to "
            f"validate on; {self.train.lengths.mean():.0f} tokens on average"
        )
        yield f"Labels  {_shown(self.request.architecture.labels, self.train.targets)}"
        yield from self.train.notes()
        if self.val is not self.train:
            yield from self.val.notes()


def _shown(labels: Sequence[str], targets: np.ndarray, most: int = 12) -> str:
    if len(labels) == 1:
        return f"numbers from {targets.min():g} to {targets.max():g}, to regress on"
    counts = np.bincount(targets, minlength=len(labels))
    listed = ", ".join(f"{name!r} ({count:,})" for name, count in zip(labels[:most], counts, strict=False))
    return listed + (f" and {len(labels) - most:,} more" if len(labels) > most else "")
