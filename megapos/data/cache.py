"""Raw text is tokenized once, and found again by its content and its tokenizer."""

import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import xxhash
from filelock import FileLock

from .config import DataConfig
from .documents import file_format
from .indexed import BIN
from .tokenizer import Tokenizer

VERSION = 2  # raise it when the same text would give other files
QUICK_TO_HASH = 64 << 20  # bytes


def cache_folder(config: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "megapos")
    return Path(config.cache_dir or default).expanduser().absolute()


def tokenized(paths: Sequence[Path], tokenizer: Tokenizer, text_key: str, folder: Path) -> Path:
    """The `.bin` in `folder` that holds the tokens of the raw files at `paths`."""

    def tokenize(output: Path) -> None:
        from .prepare import prepare

        prepare(paths, output, tokenizer, text_key, quiet=True)

    content, formats = _content_hash(paths, folder), list(map(file_format, paths))
    key = _hash(VERSION, content, formats, text_key, tokenizer.definition, tokenizer.end_of_text)
    return _once(folder / f"{key}{BIN}", tokenize)


def cached_text(path: Path, compute: Callable[[], str]) -> Path:
    """`path`, which holds the result of `compute` from this or an earlier call."""

    def write(output: Path) -> None:
        draft = output.with_suffix(".partial")
        draft.write_text(compute(), "utf-8")
        draft.replace(output)

    return _once(path, write)


def _once(path: Path, create: Callable[[Path], None]) -> Path:
    """Create `path` unless it exists. Of several processes, one does the work while the others wait."""
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    create(path)
        except OSError as error:
            raise ValueError(
                f"cannot fill the cache in {path.parent} ({error}); set data.cache_dir"
            ) from None
    return path


def _content_hash(paths: Sequence[Path], folder: Path) -> str:
    def read_all() -> str:
        return _hash(*map(_file_hash, paths))

    stats = [path.stat() for path in paths]
    if sum(stat.st_size for stat in stats) <= QUICK_TO_HASH:
        return read_all()
    # Each rank would read all of a large corpus again. Any write moves ctime, which no tool can set back.
    stamps = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return cached_text(folder / f"{_hash(list(map(str, paths)), stamps)}.hash", read_all).read_text()


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _hash(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())
