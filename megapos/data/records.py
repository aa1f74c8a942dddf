"""Whole records, for tasks that read several fields of each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .config import DataConfig, TextOptions
from .documents import RawFile, as_text, cause_of
from .formats import is_token_file
from .sources import find_sources


@dataclass(frozen=True)
class Record:
    """A JSON object, or a row of a table. In CSV and TSV every value is a string.

    Attributes:
        place: where it is, for errors: `/data/train.csv, line 3`.
    """

    fields: dict[str, Any]
    place: str

    def text(self, key: str) -> str:
        """The text under `key`, which is empty if that is null or missing. An error names the place."""
        try:
            return as_text(self.fields.get(key), key)
        except ValueError as error:
            raise ValueError(f"{self.place}: {cause_of(error)}") from None


def read_records(config: DataConfig, split: str) -> Iterator[Record]:
    """Every record of the files that `data.train` or `data.val` names. `split` is "train" or "val"."""
    return records_in(record_files(config, split), config.text_options)


def record_files(config: DataConfig, split: str) -> list[Path]:
    """The files that `read_records` reads, in its order."""
    setting, value = f"data.{split}", getattr(config, split)
    if value is None:
        raise ValueError(f"{setting} is not set; name a JSON Lines, JSON, CSV, TSV or Parquet file")
    source, *others = find_sources(setting, value)
    if others:
        raise ValueError(f"{setting}={value} is a blend, which is for pretraining; list the files alone")
    if tokens := next(filter(is_token_file, source.paths), None):
        raise ValueError(f"{setting}: {tokens} holds tokens; name the records that it was made from")
    return source.paths


def records_in(paths: Iterable[Path], options: TextOptions, has_header: bool = True) -> Iterator[Record]:
    """The columns of a table that has no header are called "1", "2" and so on."""
    for path in paths:
        for place, fields in RawFile(path, options, whole_records=True, has_header=has_header).records():
            if not isinstance(fields, dict):
                raise ValueError(f"{path}, {place}: expected an object with named fields, not {fields!r:.40}")
            yield Record(fields, f"{path}, {place}")
