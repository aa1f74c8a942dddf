"""From what a user writes after `data.train=` to weights and files."""

import glob
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .formats import BIN, IDX, META, is_token_file

# What a published data set has beside its data.
PAPERS = re.compile(
    r"(readme([._-][a-z]{2})?|licen[cs]e|copying|notice|citation|changelog|(md5|sha\d+)sums)"
    r"(\.(md|txt|rst|cff))?|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class CorpusFiles:
    """One corpus of a blend.

    Attributes:
        name: how messages refer to it.
        weight: its share of the samples, relative to the other weights.
        entries: the files of each path, glob or prefix in it: either all raw files, or all `.bin` files.
        built_in: whether it is the default corpus, to which `data.text_key` and `data.format` do not apply.
    """

    name: str
    weight: float
    entries: list[list[Path]]
    built_in: bool = False

    @property
    def paths(self) -> list[Path]:
        return [path for entry in self.entries for path in entry]


def find_sources(key: str, value: Any) -> list[CorpusFiles]:
    """The corpora that the setting `key=value` names: one, unless it is a weighted list."""
    items = _as_list(value)
    if all(map(_is_number, items)) or not any(map(_is_number, items)):  # folders may be called 2023, 2024
        return [_source(key, 1, value)]
    weights, corpora = items[::2], items[1::2]
    if len(weights) != len(corpora) or not all(_is_number(w) and 0 < w < math.inf for w in weights):
        raise ValueError(
            f"{key}={value} needs a weight above 0 before each corpus, as in [0.7,web,0.3,books]"
        )
    return [_source(key, weight, corpus) for weight, corpus in zip(weights, corpora, strict=True)]


def _source(key: str, weight: float, value: Any) -> CorpusFiles:
    names = _as_list(value)
    if not names or not all(isinstance(name, str | os.PathLike | int) for name in names):
        raise ValueError(f"{key}={value} must be a path, a list of paths, or a blend like [3,web,1,books]")
    try:
        return CorpusFiles(f"{key}={value}", weight, [find_files(str(name)) for name in names])
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


def _as_list(value: Any) -> list:
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def find_files(name: str) -> list[Path]:
    """The files that a file's name, a Megatron prefix, a folder or a glob stands for, in sorted order.

    The first of the four that exists counts, and a final slash rules out the prefix. A Megatron set is
    listed as its `.bin`. A file that links lead to by several names is listed once.
    """
    path = Path(name).expanduser().absolute()
    if path.exists() and not path.is_dir():
        found = [path]
    elif Path(f"{path}{IDX}").is_file() and not name.endswith("/"):
        found = [Path(f"{path}{IDX}")]
    elif Path(f"{path}{BIN}").is_file() and not path.is_dir():
        raise ValueError(f"{name}{IDX} is missing; for a nanoGPT or llm.c file, name {name}{BIN} itself")
    else:
        matches = [path] if path.is_dir() else _glob(str(Path(name).expanduser()))
        found = [file for match in matches for file in _files_under(match)]
    if not name or not found:
        raise ValueError(f"{name!r} matches no file; name a file, a folder, a glob or a Megatron prefix")
    files = distinct(sorted({_bin_of(file.absolute()) for file in found}))
    for file in files:
        if not file.exists():
            raise ValueError(f"{file} is a link to a file that is gone; mend it or remove it")
        if not file.is_file():
            raise ValueError(
                f"{file} is a pipe or a device, and data is read more than once; save it to a file"
            )
    tokens = list(filter(is_token_file, files))
    if 0 < len(tokens) < len(files):
        other = next(file for file in files if not is_token_file(file))
        raise ValueError(
            f"{name} mixes token files ({tokens[0].name}) with others ({other.name}); "
            "name one kind, with a glob such as *.bin or *.txt"
        )
    return files


def _glob(pattern: str) -> list[Path]:
    # Unlike Path.glob, this takes absolute patterns, follows links, and passes over hidden files.
    return [Path(match) for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207


def distinct(paths: Iterable[Path]) -> list[Path]:
    """Each file once, under the first of its names."""
    first_names: dict[Path, Path] = {}
    for path in paths:
        first_names.setdefault(path.resolve(), path)
    return list(first_names.values())


def _files_under(path: Path) -> list[Path]:
    """A file itself, or the data in a folder: all but hidden files, and papers such as its README."""
    if not path.is_dir():
        return [path]
    files, seen = [], {path.resolve()}
    for folder, folders, names in os.walk(path, onerror=_raise, followlinks=True):
        visible = sorted(name for name in folders if not name.startswith("."))
        folders.clear()
        for name in visible:  # links may lead in a circle
            if (real := Path(folder, name).resolve()) not in seen:
                seen.add(real)
                folders.append(name)
        files += [
            Path(folder, name) for name in names if not name.startswith(".") and not PAPERS.fullmatch(name)
        ]
    return files


def _raise(error: OSError) -> None:
    raise error  # passing over a folder that cannot be listed would lose data in silence


def _bin_of(path: Path) -> Path:
    for suffix, tokens_suffix in (
        (IDX, BIN),
        (META, BIN),
        (IDX.upper(), BIN.upper()),
        (META.upper(), BIN.upper()),
    ):
        if path.name.endswith(suffix):
            tokens = path.with_name(path.name.removesuffix(suffix) + tokens_suffix)
            if tokens.exists():
                return tokens
            if suffix.lower() == IDX:
                raise ValueError(f"{tokens} is missing beside {path.name}; copy it again")
    return path


def refuse_repeats(sources: Iterable[CorpusFiles]) -> None:
    """Raise if a file is named twice, which would put validation text into training."""
    seen: dict[Path, CorpusFiles] = {}
    for source in sources:
        for path in source.paths:
            if (real := path.resolve()) in seen:
                raise ValueError(
                    f"{path} is in {seen[real].name} and again in {source.name}; name each file once, "
                    "so that validation cannot overlap training (data.val=null holds out the corpus's end)"
                )
            seen[real] = source
