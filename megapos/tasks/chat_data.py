"""Conversations as the data of a task: split, packed into rows, and known again on resume."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from megapos.data.batch import IGNORE, Batch
from megapos.data.chat_template import ChatTemplate
from megapos.data.config import DataConfig
from megapos.data.content import hash_of
from megapos.data.conversations import Conversations
from megapos.data.dataset import DEFAULT_VAL_FRACTION, DEFAULT_VAL_TOKENS
from megapos.data.messages import Message
from megapos.data.order import keyed_hash, sample_order, seed_key
from megapos.data.packing import Packing
from megapos.data.samples import Sample, collate
from megapos.data.sources import find_sources, refuse_repeats
from megapos.tasks.task import DataRequest

USED_SETTINGS = {
    *("train", "val", "val_fraction", "val_samples"),
    *("tokenizer", "end_of_text", "format", "cache_dir"),
}
ALWAYS = {"isolate_documents": True, "special_tokens": "text"}  # a user may state these, to no effect


class PackedConversations:
    """Those of `conversations` that `numbers` lists, in rows of `context` tokens."""

    def __init__(self, conversations: Conversations, numbers: np.ndarray, context: int) -> None:
        self.conversations, self.numbers, self._context = conversations, numbers, context
        self.packing = Packing(np.minimum(conversations.lengths[numbers], context), context)

    def row(self, row: int, key: np.ndarray | None = None) -> Sample:
        """Each conversation is a document of its own. `key` is as for `Packing.items`."""
        tokens, targets = [], []
        for number in self.numbers[self.packing.items(row, key)]:
            ids, is_target = self.conversations.read(number, self._context)
            tokens.append(ids)
            targets.append(np.append(np.where(is_target, ids, IGNORE)[1:], IGNORE))
        document_ids = np.arange(len(tokens)).repeat(list(map(len, tokens)))
        return Sample(np.concatenate(tokens), np.concatenate(targets), document_ids)

    def spread_batch(self, samples: int, first_sample: int, count: int) -> Batch:
        """Some of `samples` rows that are spread evenly over all."""
        numbers = range(first_sample, min(first_sample + count, samples))
        rows = [self.row(number * self.packing.rows // samples) for number in numbers]
        return batch_of(rows, self._context, first_sample)


class ChatData:
    """A `TaskData` whose samples are rows of whole conversations, with targets in the answers alone."""

    reads_in_thread = True

    def __init__(self, request: DataRequest) -> None:
        config, self._seed, self._context = request.config, request.seed, request.architecture.context
        self.template = ChatTemplate(request.tokenizer)
        train = open_conversations(request, self.template)
        numbers = usable(train, self._context)
        if config.val is None:
            held_out = self._held_out(train, len(numbers), config.val_fraction)
            val, numbers, val_numbers = train, numbers[:-held_out], numbers[-held_out:]
        else:
            refuse_repeats(find_sources("data.train", config.train) + find_sources("data.val", config.val))
            val = Conversations(config, "val", self.template)
            if val.summary.content == train.summary.content:
                raise ValueError(f"{val.name} has the same conversations as {train.name}; validate on others")
            val_numbers = usable(val, self._context)
        self.train = PackedConversations(train, numbers, self._context)
        self.val = PackedConversations(val, val_numbers, self._context)
        self.validation_samples = min(self.val.packing.rows, config.val_samples or self.val.packing.rows)
        self.notes = list(self._notes())

    @property
    def validation_prompts(self) -> list[list[Message]]:
        """The starts of a few conversations that are not trained on."""
        return [
            prompt for prompt in self.val.conversations.summary.prompts[-len(self.val.numbers) :] if prompt
        ]

    def train_batch(self, first_sample: int, count: int) -> Batch:
        positions, rows_an_epoch = np.arange(first_sample, first_sample + count), self.train.packing.rows
        _, rows, _ = sample_order(positions, np.array([rows_an_epoch]), [1], self._seed)
        epoch_keys = keyed_hash(keyed_hash(seed_key(self._seed), 1), positions // rows_an_epoch)
        samples = [self.train.row(row, key) for row, key in zip(rows, epoch_keys[:, None], strict=True)]
        return batch_of(samples, self._context, first_sample)

    def validation_batch(self, first_sample: int, count: int) -> Batch:
        return self.val.spread_batch(self.validation_samples, first_sample, count)

    def describe(self) -> dict[str, Any]:
        record: dict[str, Any] = {"task": "chat", "tokenizer": self.template.tokenizer.identity}
        for split, rows in {"train": self.train, "val": self.val}.items():
            record[split] = {"content": rows.conversations.summary.content, "used": len(rows.numbers)}
        return record | {"template": hash_of(self.template.source)}

    def differences(self, recorded: Mapping[str, Any]) -> list[str]:
        now, tokenizer = self.describe(), self.template.tokenizer
        if recorded.get("task") != "chat":
            return ["the run did not train with task=chat"]
        if not tokenizer.has_identity(recorded["tokenizer"]):
            return [f"the tokenizer, {tokenizer.name}, is not the one that the run began with"]
        if recorded["template"] != now["template"]:
            return [f"the chat template of {tokenizer.name} is not the one that the run began with"]
        for split, rows in {"train": self.train, "val": self.val}.items():
            name, used = rows.conversations.name, recorded[split]["used"]
            if recorded[split]["content"] != now[split]["content"]:
                return [f"{name} has other conversations than the run began with"]
            if used != len(rows.numbers):
                return [
                    f"the run used {used:,} conversations of {name}, and data.val, data.val_fraction and "
                    f"model.context now give {len(rows.numbers):,}"
                ]
        return []

    def _held_out(self, conversations: Conversations, count: int, fraction: float | None) -> int:
        default = min(DEFAULT_VAL_FRACTION * count, DEFAULT_VAL_TOKENS / conversations.lengths.mean())
        held_out = max(round(default if fraction is None else fraction * count), 1)
        if held_out >= count:
            raise ValueError(
                f"holding out {held_out} of the {count} conversations in {conversations.name} leaves none "
                "to train on; add more, or name others in data.val"
            )
        return held_out

    def _notes(self) -> Iterator[str]:
        packing = self.train.packing
        yield (
            f"Data    {len(self.train.numbers):,} conversations to train on, in {packing.rows:,} rows with "
            f"{packing.padding:.1%} padding, and {len(self.val.numbers):,} to validate on"
        )
        if self.template.is_default:
            yield "The tokenizer came with no chat template, so the run and its export use the default one."
        for conversations in dict.fromkeys([self.train.conversations, self.val.conversations]):
            yield from left_out_notes(conversations, self._context)


def usable(conversations: Conversations, context: int) -> np.ndarray:
    """The numbers of those that still have a target when they are cut to the context."""
    numbers = (conversations.first_targets < context).nonzero()[0]
    if not len(numbers):
        raise ValueError(
            f"no answer in {conversations.name} begins within model.context={context} tokens; "
            f"the longest conversation has {conversations.lengths.max():,}, so raise that"
        )
    return numbers


def batch_of(samples: Sequence[Sample], context: int, first_sample: int) -> Batch:
    batch = collate(samples, context, first_sample, is_causal=True)
    return replace(batch, selected=(batch.targets.flatten() != IGNORE).nonzero().flatten())


def left_out_notes(conversations: Conversations, context: int) -> Iterator[str]:
    if too_long := int((conversations.lengths > context).sum()):
        dropped = int((conversations.first_targets >= context).sum())
        yield (
            f"Conversations in {conversations.name} that are longer than model.context="
            f"{context}: {too_long - dropped:,} cut, and {dropped:,} dropped as no answer fits."
        )
    if unanswered := conversations.summary.unanswered:
        yield (
            f"Conversations in {conversations.name} with no assistant turn, or only blank ones: "
            f"{unanswered:,} dropped."
        )


def open_conversations(request: DataRequest, template: ChatTemplate) -> Conversations:
    """Those of `data.train`, once the settings are known to suit the task."""
    config, tokenizer, vocab_size = request.config, request.tokenizer, request.architecture.vocab_size
    config.check()
    defaults = DataConfig()
    for name in (setting.name for setting in fields(config) if setting.name not in USED_SETTINGS):
        default = getattr(defaults, name)
        if (value := getattr(config, name)) not in (default, ALWAYS.get(name, default)):
            raise ValueError(f"data.{name}={value} would go unused with task=chat; leave it out")
    if config.val is not None and config.val_fraction is not None:
        raise ValueError("data.val_fraction would go unused beside data.val; leave one out")
    if tokenizer.vocab_size > vocab_size:
        raise ValueError(
            f"tokenizer {tokenizer.name} has {tokenizer.vocab_size} ids, which is more than "
            f"model.vocab_size={vocab_size}; raise that"
        )
    return Conversations(config, "train", template)
