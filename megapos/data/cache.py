"""Raw text is tokenized once, and found again by its content and its tokenizer."""

import os
from collections.abc import Sequence
from pathlib import Path

from .config import DataConfig, TextOptions
from .content import create_once, file_hashes, hash_of, require_unchanged, stamp
from .formats import BIN, file_format
from .tokenizer import Tokenizer

VERSION = 3  # raise it when the same text would give other files


def cache_folder(config: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "megapos")
    return Path(config.cache_dir or default).expanduser().absolute()


def tokenized(
    paths: Sequence[Path], tokenizer: Tokenizer, options: TextOptions, folder: Path
) -> tuple[Path, list[str]]:
    """The `.bin` in `folder` that holds the tokens of the raw files at `paths`, and each one's hash."""
    stamps, hashes = list(map(stamp, paths)), file_hashes(paths, folder)

    def tokenize(output: Path) -> None:
        from .prepare import prepare

        prepare(paths, output, tokenizer, options, quiet=True, check=lambda: require_unchanged(paths, stamps))

    formats = [file_format(path, options.format) for path in paths]
    key = hash_of(
        VERSION, hashes, formats, options, tokenizer.rules, tokenizer.opening_ids, tokenizer.end_of_text
    )
    return create_once(folder / f"{key}{BIN}", tokenize), hashes
