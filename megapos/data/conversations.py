"""Conversations are tokenized once, into three files in the cache, and are then read from disk by number.

`KEY.tokens` has their ids back to back, with `TARGET` added to those that are trained on. `KEY.sizes` has two
numbers for each conversation: its length, and the position of its first target. `KEY.json` is written last.
"""

import json
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash

from .cache import cache_folder
from .chat_template import ChatTemplate, Rendered
from .config import DataConfig
from .content import create_once, file_hashes, hash_of, require_unchanged, stamp
from .formats import file_format
from .messages import Message, conversation_in
from .records import Record, record_files, records_in

VERSION = 1  # raise it when the same records would give other files
NUMBER, TARGET = np.dtype("<u4"), 1 << 31
BATCH_CHARACTERS = 1 << 18  # that are tokenized at once
KEPT_PROMPTS = 3


@dataclass
class Summary:
    """What `KEY.json` holds.

    Attributes:
        content: a hash of all ids and targets.
        conversations, tokens: how many were stored.
        unanswered: how many records were left out because they have no answer.
        prompts: the messages before the first answer of each of the last few conversations.
    """

    content: str = ""
    conversations: int = 0
    tokens: int = 0
    unanswered: int = 0
    prompts: list[list[Message]] = field(default_factory=list)


class Conversations:
    """Those that have an answer, in the files of `data.train` or `data.val`. `split` says which.

    Attributes:
        name: how messages refer to them.
        lengths, first_targets: for each, its number of tokens and the position of its first target.
    """

    def __init__(self, config: DataConfig, split: str, template: ChatTemplate) -> None:
        self.name = f"data.{split}={getattr(config, split)}"
        self.paths = record_files(config, split)
        path = _tokenized(self.paths, config, template)
        self.summary = summary = Summary(**json.loads(path.read_text()))
        if not summary.conversations:
            raise ValueError(f"{self.name} has no conversation with a turn of the assistant to train on")
        try:
            self._tokens = np.memmap(path.with_suffix(".tokens"), NUMBER, "r", shape=summary.tokens)
            sizes = np.fromfile(path.with_suffix(".sizes"), NUMBER).reshape(summary.conversations, 2)
        except (OSError, ValueError) as error:
            raise ValueError(f"the cache of {self.name} is damaged ({error}); delete {path}") from None
        self.lengths, self.first_targets = sizes.T
        self._ends = self.lengths.cumsum(dtype=np.int64)

    def read(self, number: int, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """The first `limit` ids of a conversation, and for each whether it is a target."""
        end = int(self._ends[number])
        stored = np.array(self._tokens[end - int(self.lengths[number]) : end][:limit], np.int64)
        return stored % TARGET, stored >= TARGET


def _tokenized(paths: Sequence[Path], config: DataConfig, template: ChatTemplate) -> Path:
    """The `KEY.json` of these files, from this or an earlier call."""
    folder, stamps, tokenizer = cache_folder(config), list(map(stamp, paths)), template.tokenizer

    def tokenize(output: Path) -> None:
        summary = _write(records_in(paths, config.text_options), template, output)
        require_unchanged(paths, stamps)
        draft = output.with_suffix(".partial")
        draft.write_text(json.dumps(vars(summary), default=str))
        draft.replace(output)

    files = file_hashes(paths, folder), [file_format(path, config.format) for path in paths]
    rules = template.source, tokenizer.rules, sorted(tokenizer.named_tokens.items())
    return create_once(folder / "chat" / f"{hash_of(VERSION, files, rules)}.json", tokenize)


def _write(records: Iterable[Record], template: ChatTemplate, output: Path) -> Summary:
    summary, digest = Summary(), xxhash.xxh3_64()
    with output.with_suffix(".tokens").open("wb") as tokens, output.with_suffix(".sizes").open("wb") as sizes:
        for batch in _rendered_batches(records, template, summary):
            for ids, is_target in template.encode(batch):
                is_target[:1] = False  # nothing comes before it that could predict it
                if not is_target.any():
                    summary.unanswered += 1
                    continue
                stored = np.where(is_target, ids + TARGET, ids).astype(NUMBER).tobytes()
                size = np.array([len(ids), is_target.argmax()], NUMBER).tobytes()
                tokens.write(stored)
                sizes.write(size)
                digest.update(size + stored)
                summary.conversations += 1
                summary.tokens += len(ids)
    summary.content = digest.hexdigest()
    return summary


def _rendered_batches(
    records: Iterable[Record], template: ChatTemplate, summary: Summary
) -> Iterator[list[Rendered]]:
    """It notes in `summary` the records that it leaves out, and the last prompts."""
    batch: list[Rendered] = []
    prompts: deque[list[Message]] = deque(maxlen=KEPT_PROMPTS)
    characters = 0
    for record in records:
        try:
            conversation = conversation_in(record)
            if not conversation.is_answered:
                summary.unanswered += 1
                continue
            batch.append(template.render(conversation))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{record.place}: {error}") from None
        prompts.append(conversation.messages[: conversation.answers[0]])
        characters += len(batch[-1].text)
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    summary.prompts = list(prompts)
    yield batch
