"""Streams the text or the records of raw files: plain text, JSON, CSV, TSV and Parquet."""

import codecs
import csv
import io
import json
import lzma
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

from .config import TextOptions
from .formats import file_format, refuse_misnamed

RECORD_LIMIT = 64 << 20  # bytes in one JSON line, row or Parquet value
ARRAY_LIMIT = 1 << 30  # bytes in a JSON array, which is read whole
BLOCK_SIZE = 1 << 15  # characters; a tokenizer needs about a hundred bytes of memory for each
HEAD_SIZE = 1 << 14  # bytes that are looked at before a file is read

Block = tuple[str, bool]  # some text, and whether its document ends there
Placed = tuple[str, Any]  # a place in a file, such as "line 3", and the record that is there


class RawFile:
    """A file of documents: one for each record, or one for the whole of a text file.

    With `whole_records`, every column of a table is read, and `options.text_key` need not be among them.
    """

    def __init__(
        self, path: Path, options: TextOptions, *, whole_records: bool = False, has_header: bool = True
    ) -> None:
        self.path, self._key, self._format_is_stated = path, options.text_key, options.format is not None
        self._format, self._compression = file_format(path, options.format)
        self._whole_records, self._has_header = whole_records, has_header
        self._file: BinaryIO | None = None

    @property
    def position(self) -> int:
        """How many of the file's bytes on disk have been read."""
        return self._file.tell() if self._file and not self._file.closed else 0

    def blocks(self) -> Iterator[Block]:
        """Every document, in blocks of up to `BLOCK_SIZE` characters."""
        if self._format == "text":
            with self._reading():
                yield from ((text, False) for text in self._text())
            yield "", True
            return
        for place, record in self.records():
            try:
                text = self._field(record)
            except ValueError as error:
                raise self._error(place, error) from None
            start = 0
            while len(text) - start > BLOCK_SIZE:
                yield text[start : start + BLOCK_SIZE], False
                start += BLOCK_SIZE
            yield text[start:], True

    def records(self) -> Iterator[Placed]:
        """Every JSON value, or every row as a dictionary, after its place."""
        readers = {"jsonl": self._json, "csv": self._csv, "tsv": self._tsv, "parquet": self._parquet}
        with self._reading():
            if self._format == "text":
                raise ValueError(
                    f"{self.path} is read as plain text, which has no records; end its name in .jsonl, .csv, "
                    ".tsv or .parquet, or set data.format to one of these"
                )
            yield from readers[self._format]()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Refuses a misnamed file, and names the file in errors that do not."""
        try:
            if self._format != "parquet" and not self._format_is_stated:
                refuse_misnamed(self.path, self._head(), self._format, self._key)
            yield
        except (OSError, EOFError, lzma.LZMAError) as error:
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
        return ValueError(f"{where}: {cause_of(error)}")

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

    def _json(self) -> Iterator[Placed]:
        is_array = self._head().removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
        return self._json_array() if is_array else self._json_lines()

    def _json_lines(self) -> Iterator[Placed]:
        with self._open() as file:
            for number, line in enumerate(iter(lambda: file.readline(RECORD_LIMIT + 1), b""), 1):
                try:
                    _check_size(len(line))
                    if source := line.removeprefix(codecs.BOM_UTF8).decode().rstrip():
                        yield f"line {number}", json.loads(source)
                except (ValueError, RecursionError) as error:
                    raise self._error(f"line {number}", error) from None

    def _json_array(self) -> Iterator[Placed]:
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
                yield f"record {number}", record
        except (ValueError, RecursionError) as error:
            place = f"line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise self._error(place, error) from None

    def _field(self, record: object) -> str:
        if not isinstance(record, dict):
            raise ValueError(f'expected an object for each document, such as {{"{self._key}": "..."}}')
        if self._key not in record:
            raise ValueError(_no_key(self._key, record))
        return as_text(record[self._key], self._key)

    def _csv(self) -> Iterator[Placed]:
        """Spreadsheets may separate by semicolons.

        We take the mark under which the header has our key, or for whole records the most columns.
        """
        header = self._head().decode("utf-8-sig", "replace").lstrip("\r\n").splitlines()[:1]
        columns = {mark: next(csv.reader(header, delimiter=mark), []) for mark in ",;\t"}
        marks = [mark for mark in columns if self._has_header and self._key in columns[mark]]
        if self._whole_records and not marks:
            marks = [max(columns, key=lambda mark: len(columns[mark]))]
        return self._table(marks[0] if marks else ",", quoted=True)

    def _tsv(self) -> Iterator[Placed]:
        """Spreadsheets quote as in CSV, while data sets leave quotation marks as text.

        A file is of the first kind if all of it is valid as such.
        """
        try:
            rows = self._rows("\t", quoted=True)
            rows_in_a_field = sum("\t" in field and "\n" in field for _, row in rows for field in row)
        except ValueError as error:
            if not self._is_valid_unquoted():
                raise error from None
            return self._table("\t", quoted=False)
        if rows_in_a_field and self._is_valid_unquoted():
            raise ValueError(
                f"{self.path} has a quotation mark that closes on a later line, and is valid both as one "
                "field and as several rows; save it as CSV or JSON Lines"
            )
        return self._table("\t", quoted=True)

    def _is_valid_unquoted(self) -> bool:
        try:
            return sum(1 for _ in self._table("\t", quoted=False)) > 0
        except ValueError:
            return False

    def _table(self, delimiter: str, *, quoted: bool) -> Iterator[Placed]:
        rows = self._rows(delimiter, quoted=quoted)
        _, header = next(rows, (0, []))
        yield from ((f"line {line}", dict(zip(header, row, strict=True))) for line, row in rows)

    def _rows(self, delimiter: str, *, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        """The header and then every row that is not empty, each after the number of its first line."""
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
                        if not header and not self._has_header:
                            header = [str(column) for column in range(1, len(row) + 1)]
                            yield 0, header
                        header = header or self._checked_header(row)
                        if len(row) != len(header):
                            raise ValueError(
                                f"the row has {len(row)} fields and the header has {len(header)}; put "
                                f"quotation marks around a field that holds {delimiter!r} or a line break"
                            )
                        yield line, row
                    line = reader.line_num + 1
            except (ValueError, csv.Error) as error:
                raise self._error(f"line {line}", error) from None

    def _parquet(self) -> Iterator[Placed]:
        from pyarrow import parquet

        place = ""
        try:
            with self._open() as file:
                table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                names = self._checked_header(table.schema_arrow.names)
                names = names if self._whole_records else [self._key]
                batches = table.iter_batches(batch_size=128, columns=names, use_threads=False)
                rows = (row for batch in batches for row in zip(*batch.columns, strict=True))
                for number, row in enumerate(rows, 1):
                    place = f"row {number}"
                    yield place, {name: _cell_value(cell) for name, cell in zip(names, row, strict=True)}
        except ValueError as error:
            raise self._error(place, error) from None

    def _checked_header(self, names: list[str]) -> list[str]:
        for key in filter(None, names) if self._whole_records else [self._key]:
            if key not in names:
                raise ValueError(_no_key(key, names))
            if names.count(key) > 1:
                raise ValueError(f"{names.count(key)} columns are called {key!r}; rename all but one")
        return names


def _cell_value(cell: Any) -> Any:
    """Some writers store text as bytes. Other bytes, such as an image's, stay as they are."""
    value = cell.as_py()
    with suppress(UnicodeDecodeError):
        return value.decode() if isinstance(value, bytes) else value
    return value


def as_text(value: object, key: str) -> str:
    """The text in the field `key` of a record. Raises if it holds anything else."""
    if value is None:
        return ""
    if isinstance(value, bytes):
        value = value.decode()
    if not isinstance(value, str):
        raise ValueError(f"{key!r} holds {value!r:.40}, which is not a string")
    _check_size(len(value if value.isascii() else value.encode()))  # encoding refuses a lone surrogate
    return value


def _checked_line(line: str) -> str:
    data = line.encode(errors="surrogateescape")
    _check_size(len(data))
    return data.decode()


def _check_size(size: int) -> None:
    if size > RECORD_LIMIT:
        raise ValueError(
            f"the record is over the limit of {RECORD_LIMIT >> 20} MiB; split it, or save it as a text file"
        )


def _no_key(key: str, keys: Iterable[str]) -> str:
    return (
        f"there is no {key!r} among the keys {list(keys)!r:.500}; choose one with --text-key or data.text_key"
    )


def cause_of(error: Exception) -> str:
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
