"""Files are known by their content. It is read once, and remembered by their size and time of change."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

QUICK_TO_READ = 1 << 20  # bytes


def stamp(path: Path) -> tuple[int, ...]:
    """Differs after any write to the file: that moves its ctime, which no tool can set back."""
    stat = path.stat()
    return stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns


def file_hashes(paths: Sequence[Path], cache: Path | None) -> list[str]:
    """A hash of every byte of each file."""

    def read(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()

    return remembered("hashes", paths, cache, lambda: list(map(read, paths)))


def remembered(question: str, paths: Sequence[Path], cache: Path | None, answer: Callable[[], Any]) -> Any:
    """What `answer` finds out about some files, in JSON's types, from this or an earlier call."""
    stamps = list(map(stamp, paths))

    def checked_answer() -> Any:
        result = answer()
        require_unchanged(paths, stamps)
        return result

    if cache is None or sum(size for size, *_ in stamps) <= QUICK_TO_READ:
        return checked_answer()
    key = hash_of(question, [str(path.resolve()) for path in paths], stamps)
    try:
        return json.loads(
            cached_text(cache / "files" / key, lambda: json.dumps(checked_answer())).read_text()
        )
    except (CacheError, json.JSONDecodeError):  # token files need no cache; it only saves time
        return checked_answer()


def require_unchanged(paths: Sequence[Path], stamps: Sequence[tuple[int, ...]]) -> None:
    for path, before in zip(paths, stamps, strict=True):
        if stamp(path) != before:
            raise ValueError(f"{path} changed while it was being read; wait until it is complete")


class CacheError(ValueError):
    """The cache cannot be written."""


def cached_text(path: Path, compute: Callable[[], str]) -> Path:
    """`path`, which holds the result of `compute` from this or an earlier call."""

    def write(output: Path) -> None:
        draft = output.with_suffix(".partial")
        draft.write_text(compute(), "utf-8")
        draft.replace(output)

    return create_once(path, write)


def create_once(path: Path, create: Callable[[Path], None]) -> Path:
    """Create `path` unless it exists. Of several processes, one does the work while the others wait."""
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    create(path)
    except OSError as error:
        raise CacheError(f"cannot fill the cache in {path.parent} ({error}); set data.cache_dir") from None
    return path


def hash_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())
