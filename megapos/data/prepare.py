"""Tokenizes raw files into a Megatron pair, on every core and in constant memory."""

import glob
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

import numpy as np
import xxhash
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from .config import TextOptions
from .documents import RawFile
from .formats import BIN, IDX, META, beside
from .fragments import Fragment, UnbrokenTextError, cut
from .indexed import IndexedFile, Metadata, write_index
from .tokenizer import Tokenizer

BATCH_SIZE = min(os.cpu_count() or 1, 64) << 17  # characters
IN_FLIGHT = 2  # batches: the cores tokenize one while Python unpacks the other

DEFAULT_OPTIONS = TextOptions()


class Encoded(NamedTuple):
    """Tokens with no frame, the position after each document among them, and how many were spelled."""

    tokens: np.ndarray
    ends: np.ndarray
    spelled: int


def prepare(
    paths: Sequence[Path],
    output: Path,
    tokenizer: Tokenizer,
    options: TextOptions = DEFAULT_OPTIONS,
    *,
    quiet: bool = False,
    check: Callable[[], None] = lambda: None,
) -> Metadata:
    """Tokenize `paths` into the `.bin` at `output`, with its `.idx` and `.meta.json` beside it.

    The three appear together, or not at all: `check` runs just before, and may raise. With `quiet`, progress
    shows only on a terminal, and is erased.
    """
    files = [RawFile(path, options) for path in paths]
    output.parent.mkdir(parents=True, exist_ok=True)
    drafts = f".{output.name}.partial-"
    for abandoned in output.parent.glob(f"{glob.escape(drafts)}*"):  # by a run that was killed
        shutil.rmtree(abandoned)
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn()
    with (
        Progress(
            *columns, console=console, transient=quiet, disable=quiet and not console.is_terminal
        ) as bar,
        TemporaryDirectory(prefix=drafts, dir=output.parent) as folder,
    ):
        task = bar.add_task("tokenizing", total=sum(path.stat().st_size for path in paths))
        batches = _batches(files, tokenizer, options, lambda done: bar.update(task, completed=done))
        draft = Path(folder, output.name)
        metadata = _write(_encode_all(batches, tokenizer, options), draft, tokenizer, options)
        if not metadata.tokens:
            others = f" and {len(paths) - 1} more files" if len(paths) > 1 else ""
            raise ValueError(f"there are no tokens in {paths[0]}{others}; name files that hold text")
        check()
        _publish(draft, output)
    return metadata


def _batches(
    files: Iterable[RawFile], tokenizer: Tokenizer, options: TextOptions, report: Callable[[int], None]
) -> Iterator[list[Fragment]]:
    batch: list[Fragment] = []
    size = done = 0
    for file in files:
        try:
            for fragment in cut(file.blocks(), tokenizer, options.special_tokens):
                batch.append(fragment)
                size += len(fragment.text) + 16  # even an empty fragment takes memory
                if size >= BATCH_SIZE:
                    yield batch
                    batch, size = [], 0
                    report(done + file.position)
        except UnbrokenTextError as error:
            raise ValueError(f"{file.path}: {error}") from None
        done += file.path.stat().st_size
    yield batch
    report(done)


def _encode_all(
    batches: Iterable[list[Fragment]], tokenizer: Tokenizer, options: TextOptions
) -> Iterator[Encoded]:
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        pending: deque[Future[Encoded]] = deque()
        for batch in batches:
            pending.append(pool.submit(_encode, batch, tokenizer, options.special_tokens))
            if len(pending) > IN_FLIGHT:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _encode(batch: list[Fragment], tokenizer: Tokenizer, special_tokens: str) -> Encoded:
    tokens, lengths = tokenizer.encode_batch([fragment.text for fragment in batch], special_tokens)
    starts = np.cumsum([0, *lengths])
    repeated: list[int] = []
    for i, fragment in enumerate(batch):
        if fragment.overlap:
            count = len(tokenizer.encode(fragment.text[0], special_tokens))
            repeated.extend(range(starts[i], starts[i] + count))
            lengths[i] -= count
    ends = np.cumsum(lengths, dtype=np.int64)[[fragment.last for fragment in batch]]
    spelled = sum(fragment.spelled_end for fragment in batch)
    if special_tokens == "parse":
        spelled += _count_spelled(batch, tokens, tokenizer)
    return Encoded(np.delete(tokens, repeated) if repeated else tokens, ends, spelled)


def _count_spelled(batch: list[Fragment], tokens: np.ndarray, tokenizer: Tokenizer) -> int:
    """The ids alone would also count each `[UNK]` that stands for an unknown word."""
    highest = int(tokens.max(initial=0))
    possible = [token for token in tokenizer.special_ids - {tokenizer.end_of_text_id} if token <= highest]
    if not possible:
        return 0
    present = np.unique(tokens[np.isin(tokens, possible)])
    spellings = [tokenizer.decode([token]).strip() for token in present]
    return sum(fragment.text.count(spelling) for spelling in filter(None, spellings) for fragment in batch)


def _write(batches: Iterable[Encoded], path: Path, tokenizer: Tokenizer, options: TextOptions) -> Metadata:
    dtype = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<i4")
    opening = list(tokenizer.opening_ids) if options.start_token else []
    digest = xxhash.xxh3_64()
    documents = skipped = spelled = written = 0
    unfinished = 0  # the open document's tokens so far
    with path.open("wb") as file, TemporaryFile(dir=path.parent) as all_ends:
        for batch in batches:
            tokens, ends = _frame(batch.tokens.astype(dtype), batch.ends, unfinished, opening, tokenizer)
            file.write(tokens.data)
            digest.update(tokens.data)
            all_ends.write((written + ends).data)
            documents += len(ends)
            skipped += len(batch.ends) - len(ends)
            spelled += batch.spelled
            written += len(tokens)
            unfinished = len(tokens) - int(ends[-1]) if len(ends) else unfinished + len(tokens)
        all_ends.seek(0)
        write_index(path, dtype, all_ends)
    pair = IndexedFile(path)
    metadata = Metadata(
        tokenizer=tokenizer.name,
        tokenizer_identity=tokenizer.identity,
        vocab_size=tokenizer.vocab_size,
        end_of_text=tokenizer.end_of_text,
        documents=documents,
        skipped_documents=skipped,
        tokens=written,
        digest=digest.hexdigest(),
        fingerprint=pair.fingerprint(),
        index_digest=pair.index_digest,
        opening_ids=opening,
        special_tokens=options.special_tokens,
        spelled_special_tokens=spelled,
    )
    metadata.save(path)
    return metadata


def _frame(
    tokens: np.ndarray, ends: np.ndarray, unfinished: int, opening: list[int], tokenizer: Tokenizer
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens with each document opened and ended, and the position after each. Empty ones are left out.

    The first document has `unfinished` tokens in earlier batches, and the last may go on in later ones.
    """
    ends = ends[np.diff(ends, prepend=-unfinished) > 0]
    starts = ends if unfinished else np.append(0, ends)
    starts = starts[starts < len(tokens)]
    # np.insert keeps the order of values that go to one place, so an end precedes the next start.
    places = np.concatenate([ends, starts.repeat(len(opening))])
    values = np.concatenate([np.full(len(ends), tokenizer.end_of_text_id), np.tile(opening, len(starts))])
    added = np.arange(1, len(ends) + 1) + len(opening) * np.searchsorted(starts, ends)
    return np.insert(tokens, places, values), ends + added


def _publish(draft: Path, output: Path) -> None:
    """Move a finished set into place.

    Nothing opens without a `.bin`. So the old one is removed first and the new one arrives last, and no
    reader ever sees a mixed set.
    """
    suffixes = META, IDX, BIN
    for suffix in suffixes:
        with beside(draft, suffix).open("rb") as file:
            os.fsync(file.fileno())
    output.unlink(missing_ok=True)
    for suffix in suffixes:
        beside(draft, suffix).replace(beside(output, suffix))
