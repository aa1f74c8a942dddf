"""What the `data` settings of a run of version 1 need, for it to go on with the same batches."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .cache import cache_folder
from .config import DataConfig, TextOptions
from .dataset import knows_tokenizer, tokenizer_for
from .documents import RawFile
from .formats import COMPRESSIONS, IDX, file_format, is_token_file
from .indexed import open_token_file
from .opening import train_sources, val_sources
from .sources import find_files
from .token_file import BareFile
from .tokenizer import load_tokenizer

VERSION_1_RECORDS = {".jsonl", ".ndjson", ".json", ".parquet"}  # it read any other raw file as text


@dataclass(frozen=True)
class Migration:
    """A `data` config in today's terms, and sentences to print when its run resumes."""

    config: dict[str, Any]
    notes: list[str]


def migrate_data_config(
    stored: Mapping[str, Any], *, masked: bool, run_tokenizer: Path | None = None
) -> Migration:
    """Add to the `data` config of a version 1 run the settings that give the batches it would have had.

    A later config comes back as it is. Files that have moved raise nothing here; they get only the settings
    that do not depend on them, so put a newly stated `train` or `val` into `stored` first. It may
    replace `train`, `val`, `text_key` and `tokenizer`, so their old values must not be put on top again.

    Args:
        stored: the `data` section of the run's config.
        masked: whether the run trains a BERT.
        run_tokenizer: the run's own `tokenizer` folder.

    >>> migrate_data_config({"train": None, "tokenizer": "bytes"}, masked=False).config
    {'train': None, 'tokenizer': 'bytes', 'special_tokens': 'text', 'start_token': False}
    """
    if "special_tokens" in stored:
        return Migration(dict(stored), [])
    config = {**stored, "special_tokens": "text", "start_token": False}
    notes = []
    try:
        config |= _version_1_reading(DataConfig(**config))
        known = knows_tokenizer(DataConfig(**config))
    except ValueError:
        known = config.get("tokenizer") is not None  # opening the data will say what is wrong
    if known and run_tokenizer is not None and run_tokenizer.is_dir():
        kept = load_tokenizer(str(run_tokenizer))
        try:
            is_the_same = tokenizer_for(DataConfig(**config)).rules == kept.rules
        except ValueError:
            is_the_same = False
        if not is_the_same:  # the run's copy names the class that takes tokenizer.json as it is
            config["tokenizer"] = kept.name
        if masked and (kept.opening_ids or kept.closing_ids or "cls_token" in kept.files.named_tokens):
            notes.append(
                "This run goes on with a new framing: each of BERT's inputs now begins and ends as the "
                "tokenizer frames a text, so its batches and losses differ from those it would have had."
            )
    return Migration(config, notes)


def _version_1_reading(config: DataConfig) -> dict[str, Any]:
    """The settings under which the same files are found, and are read in the same way."""
    changes: dict[str, Any] = {key: _with_papers(getattr(config, key)) for key in ("train", "val")}
    changes = {key: value for key, value in changes.items() if value != getattr(config, key)}
    config = replace(config, **changes)
    sources = [source for source in train_sources(config) + val_sources(config) if not source.built_in]
    paths = [path for source in sources for path in source.paths]
    raw = [path for path in paths if not is_token_file(path)]
    if not any(map(_had_records, raw)):
        if not all(map(_is_plain_text, raw)):
            changes["format"] = "text"
        if config.text_key != DataConfig.text_key:
            changes["text_key"] = DataConfig.text_key
    token_files = (
        open_token_file(path, "uint16", cache_folder(config)) for path in paths if is_token_file(path)
    )
    if any(isinstance(file, BareFile) and file.looks_wider() for file in token_files):
        changes["token_dtype"] = "uint16"
    return changes


def _is_plain_text(path: Path) -> bool:
    """Whether a file is still read as text with no `data.format`."""
    try:
        return file_format(path)[0] == "text" and bool(next(RawFile(path, TextOptions()).blocks()))
    except ValueError:
        return False


def _had_records(path: Path) -> bool:
    inner = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return inner.suffix.lower() in VERSION_1_RECORDS


def _with_papers(value: Any) -> Any:
    """Version 1 took a folder's README for a document. A glob that matches it still does."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_with_papers(item) for item in value]
    if isinstance(value, str) and Path(value).expanduser().is_dir() and not Path(f"{value}{IDX}").exists():
        everything = f"{glob.escape(value.rstrip('/'))}/**"
        return everything if find_files(everything) != find_files(value) else value
    return value
