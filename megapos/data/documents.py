"""Streams the text of raw files: plain text, JSON, CSV, TSV and Parquet."""

import codecs
import csv
import io
import json
import lzma
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

from .config import TextOptions
from .formats import file_format, refuse_misnamed

RECORD_LIMIT = 64 << 20  # bytes in one JSON line, row or Parquet value
ARRAY_LIMIT = 1 << 30  # bytes in a JSON array, which is read whole
BLOCK_SIZE = 1 << 15  # characters; a tokenizer needs about a hundred bytes of memory for each
HEAD_SIZE = 1 << 14  # bytes that are looked at before a file is read

Block = tuple[str, bool]  # some text, and whether its document ends there


class RawFile:
    """A file of documents: one for each record, or one for the whole of a text file."""

    def __init__(self, path: Path, options: TextOptions) -> None:
        self.path, self._key, self._format_is_stated = path, options.text_key, options.format is not None
        self._format, self._compression = file_format(path, options.format)
        self._file: BinaryIO | None = None

    @property
    def position(self) -> int:
        """How many of the file's bytes on disk have been read."""
        return self._file.tell() if self._file and not self._file.closed else 0

    def blocks(self) -> Iterator[Block]:
        """Every document, in blocks of up to `BLOCK_SIZE` characters."""
        try:
            if self._format != "parquet" and not self._format_is_stated:
                refuse_misnamed(self.path, self._head(), self._format, self._key)
            if self._format == "text":
                yield from ((text, False) for text in self._text())
                yield "", True
                return
            readers = {"jsonl": self._json, "csv": self._csv, "tsv": self._tsv, "parquet": self._parquet}
            for text in readers[self._format]():
                start = 0
                while len(text) - start > BLOCK_SIZE:
                    yield text[start : start + BLOCK_SIZE], False
                    start += BLOCK_SIZE
                yield text[start:], True
        except (OSError, EOFError, lzma.LZMAError) as error:  # these do not name the file
            raise ValueError(f"{self.path} cannot be read; is it truncated or misnamed? ({error})") from None

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        """The unpacked bytes, from their start."""
        with self.path.open("rb") as file:
            self._file = file
            if self._compression == "xz":
                yield io.BufferedReader(lzma.LZMAFile(file))  # noqa: SIM115
            elif self._compression:
                import pyarrow

                yield io.BufferedReader(pyarrow.input_stream(file, self._compression), 1 << 20)
            else:
                yield file

    def _head(self) -> bytes:
        with self._open() as file:
            return file.read(HEAD_SIZE)

    def _error(self, place: str, error: Exception) -> ValueError:
        where = f"{self.path}, {place}" if place else self.path
        return ValueError(f"{where}: {_cause(error)}")

    def _text(self) -> Iterator[str]:
        line = 1
        try:
            with self._open() as file:
                for block in codecs.iterdecode(iter(lambda: file.read(BLOCK_SIZE), b""), "utf-8-sig"):
                    line += block.count("\n")
                    yield block
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise self._error(f"line {line}", error) from None

    def _json(self) -> Iterator[str]:
        is_array = self._head().removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
        return self._json_array() if is_array else self._json_lines()

    def _json_lines(self) -> Iterator[str]:
        with self._open() as file:
            for number, line in enumerate(iter(lambda: file.readline(RECORD_LIMIT + 1), b""), 1):
                try:
                    _check_size(len(line))
                    if source := line.removeprefix(codecs.BOM_UTF8).decode().rstrip():
                        yield self._field(json.loads(source))
                except (ValueError, RecursionError) as error:
                    raise self._error(f"line {number}", error) from None

    def _json_array(self) -> Iterator[str]:
        place = ""
        try:
            with self._open() as file:
                if (
                    self.path.stat().st_size > ARRAY_LIMIT
                    or len(data := file.read(ARRAY_LIMIT)) == ARRAY_LIMIT
                ):
                    raise ValueError(
                        f"a JSON array must be under {ARRAY_LIMIT >> 20} MiB; save it as JSON Lines"
                    )
            for number, record in enumerate(json.loads(data.decode("utf-8-sig")), 1):
                place = f"record {number}"
                yield self._field(record)
        except (ValueError, RecursionError) as error:
            place = f"line {error.lineno}" if isinstance(error, json.JSONDecodeError) else place
            raise self._error(place, error) from None

    def _field(self, record: object) -> str:
        if not isinstance(record, dict):
            raise ValueError(f'expected an object for each document, such as {{"{self._key}": "..."}}')
        if self._key not in record:
            raise ValueError(_no_key(self._key, record))
        return _as_text(record[self._key], self._key)

    def _csv(self) -> Iterator[str]:
        """Spreadsheets may separate by semicolons. We take the mark under which the header has our key."""
        header = self._head().decode("utf-8-sig", "replace").lstrip("\r\n").splitlines()[:1]
        marks = (mark for mark in ",;\t" if self._key in next(csv.reader(header, delimiter=mark), ()))
        return self._column(next(marks, ","), quoted=True)

    def _tsv(self) -> Iterator[str]:
        """Spreadsheets quote as in CSV, while data sets leave quotation marks as text.

        A file is of the first kind if all of it is valid as such.
        """
        try:
            rows = self._rows("\t", quoted=True)
            rows_in_a_field = sum("\t" in field and "\n" in field for row in rows for field in row)
        except ValueError as error:
            if not self._is_valid_unquoted():
                raise error from None
            return self._column("\t", quoted=False)
        if rows_in_a_field and self._is_valid_unquoted():
            raise ValueError(
                f"{self.path} has a quotation mark that closes on a later line, and is valid both as one "
                "field and as several rows; save it as CSV or JSON Lines"
            )
        return self._column("\t", quoted=True)

    def _is_valid_unquoted(self) -> bool:
        try:
            return sum(1 for _ in self._column("\t", quoted=False)) > 0
        except ValueError:
            return False

    def _column(self, delimiter: str, *, quoted: bool) -> Iterator[str]:
        rows = self._rows(delimiter, quoted=quoted)
        if header := next(rows, None):
            index = header.index(self._key)
            yield from (row[index] for row in rows)

    def _rows(self, delimiter: str, *, quoted: bool) -> Iterator[list[str]]:
        """The header, which has our key, and then every row that is not empty."""
        csv.field_size_limit(max(RECORD_LIMIT, csv.field_size_limit()))
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        header: list[str] = []
        line = 1
        with self._open() as file:
            # Invalid bytes are kept until their row is known.
            text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="")
            lines = iter(lambda: text.readline(RECORD_LIMIT + 1), "")
            reader = csv.reader(map(_checked_line, lines), delimiter=delimiter, quoting=quoting, strict=True)
            try:
                for row in reader:
                    if any(field.strip() for field in row):
                        header = header or _checked_header(row, self._key)
                        if len(row) != len(header):
                            raise ValueError(
                                f"the row has {len(row)} fields and the header has {len(header)}; put "
                                f"quotation marks around a field that holds {delimiter!r} or a line break"
                            )
                        yield row
                    line = reader.line_num + 1
            except (ValueError, csv.Error) as error:
                raise self._error(f"line {line}", error) from None

    def _parquet(self) -> Iterator[str]:
        from pyarrow import parquet

        place, key = "", self._key
        try:
            with self._open() as file:
                table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                _checked_header(table.schema_arrow.names, key)
                batches = table.iter_batches(batch_size=128, columns=[key], use_threads=False)
                for number, cell in enumerate((cell for batch in batches for cell in batch[key]), 1):
                    place = f"row {number}"
                    value = cell.as_py()
                    yield _as_text(value.decode() if isinstance(value, bytes) else value, key)
        except ValueError as error:
            raise self._error(place, error) from None


def _as_text(value: object, key: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise ValueError(f"{key!r} holds {value!r:.40}, which is not a string")
    _check_size(len(value if value.isascii() else value.encode()))  # encoding refuses a lone surrogate
    return value


def _checked_line(line: str) -> str:
    data = line.encode(errors="surrogateescape")
    _check_size(len(data))
    return data.decode()


def _checked_header(names: list[str], key: str) -> list[str]:
    if key not in names:
        raise ValueError(_no_key(key, names))
    if names.count(key) > 1:
        raise ValueError(f"{names.count(key)} columns are called {key!r}; rename all but one")
    return names


def _check_size(size: int) -> None:
    if size > RECORD_LIMIT:
        raise ValueError(
            f"the record is over the limit of {RECORD_LIMIT >> 20} MiB; split it, or save it as a text file"
        )


def _no_key(key: str, keys: Iterable[str]) -> str:
    return (
        f"there is no {key!r} among the keys {list(keys)!r:.500}; choose one with --text-key or data.text_key"
    )


def _cause(error: Exception) -> str:
    match error:
        case UnicodeDecodeError():
            return f"byte {error.object[error.start]:#04x} is not UTF-8; convert the file, or leave it out"
        case UnicodeEncodeError():
            return f"{error.object[error.start]!a} is half of a surrogate pair, not UTF-8 text; remove it"
        case json.JSONDecodeError():
            return (
                f"invalid JSON at column {error.colno} ({error.msg}); the file must be one array of objects, "
                "or have one whole object on each line"
            )
        case csv.Error():
            return f"invalid row ({error}); close each quoted field, and double the quotation marks inside it"
        case RecursionError():
            return "the JSON is nested too deeply"
    return str(error)
