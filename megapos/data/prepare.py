"""Tokenizes raw files into a Megatron pair, on every core and in constant memory."""

import glob
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import numpy as np
import xxhash
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from .documents import Piece, read_pieces
from .indexed import BIN, IDX, META, IndexedFile, Metadata, beside, write_index
from .tokenizer import Tokenizer

BATCH_SIZE = min(os.cpu_count() or 1, 64) << 17  # characters
IN_FLIGHT = 2  # batches: the cores tokenize one while Python unpacks the other

Encoded = tuple[np.ndarray, np.ndarray]  # tokens, and the position after each document that ends among them


def prepare(
    paths: Sequence[Path], output: Path, tokenizer: Tokenizer, text_key: str = "text", *, quiet: bool = False
) -> Metadata:
    """Tokenize `paths` into the `.bin` at `output`, with its `.idx` and `.meta.json` beside it.

    The three appear together or not at all. With `quiet`, progress shows only on a terminal, and is erased.
    """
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
        batches = _batches(paths, text_key, lambda done: bar.update(task, completed=done))
        draft = Path(folder, output.name)
        metadata = _write(_encode_all(batches, tokenizer), draft, tokenizer)
        if not metadata.tokens:
            others = f" and {len(paths) - 1} more files" if len(paths) > 1 else ""
            raise ValueError(f"there are no tokens in {paths[0]}{others}; name files that hold text")
        _publish(draft, output)
    return metadata


def _batches(paths: Iterable[Path], text_key: str, report: Callable[[int], None]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = done = 0
    for path in paths:
        with path.open("rb") as file:
            for piece in read_pieces(file, path, text_key):
                batch.append(piece)
                size += len(piece.text) + 16  # even an empty piece takes memory
                if size >= BATCH_SIZE:
                    yield batch
                    batch, size = [], 0
                    report(done + file.tell())
        done += path.stat().st_size
    yield batch
    report(done)


def _encode_all(batches: Iterable[list[Piece]], tokenizer: Tokenizer) -> Iterator[Encoded]:
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        pending: deque[Future[Encoded]] = deque()
        for batch in batches:
            pending.append(pool.submit(_encode, batch, tokenizer))
            if len(pending) > IN_FLIGHT:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _encode(batch: list[Piece], tokenizer: Tokenizer) -> Encoded:
    tokens, lengths = tokenizer.encode_batch([piece.text for piece in batch])
    starts = np.cumsum([0, *lengths])
    repeated: list[int] = []
    for i, piece in enumerate(batch):
        if piece.overlap:
            count = len(tokenizer.encode(piece.text[0]))
            repeated.extend(range(starts[i], starts[i] + count))
            lengths[i] -= count
    ends = np.cumsum(lengths, dtype=np.int64)[[piece.last for piece in batch]]
    return np.delete(tokens, repeated), ends


def _write(batches: Iterable[Encoded], path: Path, tokenizer: Tokenizer) -> Metadata:
    dtype = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<i4")
    digest = xxhash.xxh3_64()
    documents = skipped = written = unfinished = 0  # `unfinished` counts the open document's tokens so far
    with path.open("wb") as file, TemporaryFile(dir=path.parent) as all_ends:
        for tokens, ends in batches:
            filled = np.diff(ends, prepend=-unfinished) > 0
            unfinished = len(tokens) - int(ends[-1]) if len(ends) else unfinished + len(tokens)
            ends = ends[filled]
            tokens = np.insert(tokens.astype(dtype), ends, tokenizer.end_of_text_id)
            file.write(tokens.data)
            digest.update(tokens.data)
            all_ends.write((written + ends + np.arange(1, len(ends) + 1)).data)
            documents += len(ends)
            skipped += len(filled) - len(ends)
            written += len(tokens)
        all_ends.seek(0)
        write_index(path, dtype, all_ends)
    metadata = Metadata(
        tokenizer=tokenizer.name,
        tokenizer_identity=tokenizer.identity,
        vocab_size=tokenizer.vocab_size,
        end_of_text=tokenizer.end_of_text,
        documents=documents,
        skipped_documents=skipped,
        tokens=written,
        digest=digest.hexdigest(),
        fingerprint=IndexedFile(path).fingerprint(),
    )
    metadata.save(path)
    return metadata


def _publish(draft: Path, output: Path) -> None:
    """Move a finished set into place. The `.bin` goes first and comes last: without it nothing opens."""
    suffixes = META, IDX, BIN
    for suffix in suffixes:
        with beside(draft, suffix).open("rb") as file:
            os.fsync(file.fileno())
    output.unlink(missing_ok=True)
    for suffix in suffixes:
        beside(draft, suffix).replace(beside(output, suffix))
