"""The labelled texts of some files. They are tokenized once, and found again in the cache."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash

from .cache import cache_folder
from .config import DataConfig
from .content import create_once, file_hashes, hash_of, require_unchanged, stamp
from .formats import file_format
from .labels import Labels, label_name
from .records import Record, record_files, records_in
from .tokenizer import Tokenizer

VERSION = 1  # raise it when the same files would give other examples
RECORDS_AT_A_TIME = 1024


@dataclass(frozen=True)
class Examples:
    """In the order of their files.

    Attributes:
        ids: of all the texts, back to back, uncut and with no frame.
        lengths: `[examples, 2]`, of the first text and of the second, which may be 0.
    """

    ids: np.ndarray
    lengths: np.ndarray
    labels: Labels

    def __len__(self) -> int:
        return len(self.lengths)

    def texts(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        start, middle, end = self._edges[2 * index : 2 * index + 3]
        return self.ids[start:middle], self.ids[middle:end]

    @cached_property
    def _edges(self) -> np.ndarray:
        return np.concatenate([[0], self.lengths.cumsum()])

    @cached_property
    def content(self) -> str:
        """A hash that a new name or another format of the files leaves alone."""
        digest = xxhash.xxh3_64(json.dumps(self.labels.names).encode())
        digest.update(self.lengths.tobytes())
        digest.update(self.ids.tobytes())
        return digest.hexdigest()


def read_examples(
    config: DataConfig, split: str, tokenizer: Tokenizer, needs_labels: bool = True
) -> Examples:
    """Those of `data.train` or `data.val`. Without `needs_labels`, the files may lack that column."""
    paths, folder = record_files(config, split), cache_folder(config)
    stamps = list(map(stamp, paths))

    def tokenize(output: Path) -> None:
        arrays = _tokenized(_checked_records(paths, config, needs_labels), config, tokenizer)
        require_unchanged(paths, stamps)
        with (draft := output.with_suffix(".partial")).open("wb") as file:
            np.savez(file, ids=arrays[0], lengths=arrays[1], labels=arrays[2])
        draft.replace(output)

    reading = config.text_options, config.pair_key, config.label_key, needs_labels, tokenizer.rules
    key = hash_of(VERSION, list(map(str, paths)), file_hashes(paths, folder), reading)
    with np.load(create_once(folder / f"{key}.examples", tokenize)) as stored:
        names, places = json.loads(stored["labels"].tobytes())
        examples = Examples(stored["ids"], stored["lengths"], Labels(names, places, config.label_key))
    if not len(examples):
        raise ValueError(f"data.{split}={getattr(config, split)} has no records")
    for column, lengths in zip((config.text_key, config.pair_key), examples.lengths.T, strict=True):
        if column is not None and not lengths.any():
            raise ValueError(
                f"every text under {column!r} is empty, from {places[0]} on; is it the right key?"
            )
    if _has_numbered_columns(config):
        examples.labels.refuse_header()
    return examples


def _has_numbered_columns(config: DataConfig) -> bool:
    return config.text_key.isdecimal()


def _checked_records(paths: list[Path], config: DataConfig, needs_labels: bool) -> Iterator[Record]:
    """Each has the keys of its texts. The first of a file also shows whether the file has labels."""
    keys = {"text_key": config.text_key, "pair_key": config.pair_key, "label_key": config.label_key}
    named = {setting: key for setting, key in keys.items() if key is not None}
    if len(set(named.values())) < len(named):
        raise ValueError(f"data.text_key, data.pair_key and data.label_key must all differ, but are {keys}")
    for path in paths:
        is_table = file_format(path, config.format)[0] in ("csv", "tsv")
        records = records_in([path], config.text_options, has_header=not _has_numbered_columns(config))
        for number, record in enumerate(records):
            for setting, key in named.items():
                _match_loosely(record, key)
                is_needed = setting != "label_key" or (needs_labels and number == 0)
                if is_needed and key not in record.fields:
                    raise _no_key(record, setting, key, is_table)
            yield record


def _match_loosely(record: Record, key: str) -> None:
    """A header may spell a key in capitals, or with spaces around it."""
    if key not in record.fields:
        alike = [name for name in record.fields if name.strip().casefold() == key.casefold()]
        if len(alike) == 1:
            record.fields[key] = record.fields[alike[0]]


def _no_key(record: Record, setting: str, key: str, is_table: bool) -> ValueError:
    way_out = f"choose one with data.{setting} or --{setting.replace('_', '-')}"
    if is_table:
        way_out += (
            ". If the file has no header, number its columns from 1, as in data.text_key=1 data.label_key=2"
        )
    return ValueError(f"{record.place}: there is no {key!r} among {list(record.fields)!r:.300}; {way_out}")


def _tokenized(
    records: Iterator[Record], config: DataConfig, tokenizer: Tokenizer
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ids, the lengths, and the labels with their places as the bytes of JSON."""
    ids, lengths, names, places = [np.zeros(0, np.uint32)], list[int](), list[str](), list[str]()
    while chunk := list(islice(records, RECORDS_AT_A_TIME)):
        texts = []
        for record in chunk:
            texts += [record.text(config.text_key), record.text(config.pair_key) if config.pair_key else ""]
            places.append(record.place)
            try:
                names.append(label_name(record.fields.get(config.label_key)))
            except ValueError as error:
                raise ValueError(f"{record.place}: {error}") from None
        chunk_ids, chunk_lengths = tokenizer.encode_batch(texts, config.special_tokens)
        ids.append(chunk_ids)
        lengths += chunk_lengths
    labels = np.frombuffer(json.dumps([names, places]).encode(), np.uint8)
    return np.concatenate(ids, dtype=np.uint32), np.array(lengths, np.int64).reshape(-1, 2), labels
