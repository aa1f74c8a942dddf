"""Streams the documents of text, JSON Lines and Parquet files, in pieces of bounded size."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

RECORD_LIMIT = 64 << 20  # bytes in one JSON line or Parquet value
PIECE_SIZE = 1 << 15  # characters; a tokenizer needs about a hundred bytes of memory for each

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}

# No token runs on from a letter or digit into white space, or into a Chinese comma or full stop.
LAST_WORD_END = re.compile(r".*[^\W_](?=[ \t\r\n\u3002\uff0c])", re.DOTALL)


class Piece(NamedTuple):
    """A document, or a part of a long one.

    Attributes:
        text: the characters.
        overlap: whether the first character repeats the last of the piece before. Its tokens are to be
            dropped: it is there because many tokenizers treat the start of a text specially.
        last: whether the document ends here.
    """

    text: str
    overlap: bool = False
    last: bool = True


def file_format(path: Path) -> tuple[str, str | None]:
    """The format and the compression that a file's name announces.

    >>> file_format(Path("c4.00001.json.gz")), file_format(Path("README"))
    (('jsonl', 'gzip'), ('text', None))
    """
    compression = COMPRESSIONS.get(path.suffix.lower())
    inner = path.with_suffix("") if compression else path
    kind = FORMATS.get(inner.suffix.lower(), "text")
    return kind, None if kind == "parquet" else compression  # Parquet is compressed on the inside


def read_pieces(file: BinaryIO, path: Path, text_key: str) -> Iterator[Piece]:
    """The documents of `file`, opened from `path`: one for each record, or one for a whole text file."""
    kind, compression = file_format(path)
    try:
        if compression:
            import pyarrow

            file = io.BufferedReader(pyarrow.input_stream(file, compression), 1 << 20)
        if kind == "text":
            yield from _cut(_text_blocks(file, path))
            return
        for text in (_json_texts if kind == "jsonl" else _parquet_texts)(file, path, text_key):
            if len(text) <= PIECE_SIZE:
                yield Piece(text)
            else:
                yield from _cut(text[i : i + PIECE_SIZE] for i in range(0, len(text), PIECE_SIZE))
    except OSError as error:  # pyarrow's do not name the file
        raise ValueError(f"{path} cannot be read; is it truncated or misnamed? ({error})") from None


def _cut(blocks: Iterable[str]) -> Iterator[Piece]:
    """One document's blocks, cut again at the ends of words so that the cuts change no token."""
    text, overlap = "", False
    for block in blocks:
        if len(text) > PIECE_SIZE // 2:
            word = LAST_WORD_END.match(text, 1)
            yield Piece(text[: word.end()] if word else text, overlap, last=False)
            text, overlap = (text[word.end() - 1 :], True) if word else ("", False)
        text += block
    yield Piece(text, overlap)


def _text_blocks(file: BinaryIO, path: Path) -> Iterator[str]:
    line = 1
    try:
        for block in codecs.iterdecode(iter(lambda: file.read(PIECE_SIZE), b""), "utf-8-sig"):
            line += block.count("\n")
            yield block
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise ValueError(f"{path}, line {line}: {_cause(error)}") from None


def _json_texts(file: BinaryIO, path: Path, key: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(RECORD_LIMIT + 1), b""), 1):
        try:
            _check_size(len(line))
            if source := line.removeprefix(codecs.BOM_UTF8).decode().rstrip():
                record = json.loads(source)
                if not isinstance(record, dict):
                    raise ValueError(f'expected one object on each line, such as {{"{key}": "..."}}')
                if key not in record:
                    raise ValueError(_no_key(key, record))
                yield _text(record[key], key)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {_cause(error)}") from None


def _parquet_texts(file: BinaryIO, path: Path, key: str) -> Iterator[str]:
    from pyarrow import parquet

    place = str(path)
    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        if key not in table.schema_arrow.names:
            raise ValueError(_no_key(key, table.schema_arrow.names))
        batches = table.iter_batches(batch_size=128, columns=[key], use_threads=False)
        for number, cell in enumerate((cell for batch in batches for cell in batch[key]), 1):
            place = f"{path}, row {number}"
            value = cell.as_py()
            yield _text(value.decode() if isinstance(value, bytes) else value, key)
    except ValueError as error:
        raise ValueError(f"{place}: {_cause(error)}") from None


def _text(value: object, key: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise ValueError(f"{key!r} holds {value!r:.40}, which is not a string")
    _check_size(len(value.encode()))
    return value


def _check_size(size: int) -> None:
    if size > RECORD_LIMIT:
        raise ValueError(
            f"the record is over the limit of {RECORD_LIMIT >> 20} MiB; split it, or save it as a text file"
        )


def _no_key(key: str, keys: Iterable[str]) -> str:
    return f"there is no {key!r} among the keys {list(keys)}; choose one with --text-key or data.text_key"


def _cause(error: ValueError) -> str:
    match error:
        case UnicodeDecodeError():
            return f"byte {error.object[error.start]:#04x} is not UTF-8; convert the file, or leave it out"
        case UnicodeEncodeError():
            return f"{error.object[error.start]!a} is half of a surrogate pair, not UTF-8 text; remove it"
        case json.JSONDecodeError():
            return f"invalid JSON at column {error.colno} ({error.msg}); each line must be one whole object"
    return str(error)
