"""Megatron's indexed format, `PREFIX.bin` and `PREFIX.idx`, and our own record of how a pair was made."""

import json
import shutil
import struct
from bisect import bisect_left
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO, get_origin, get_type_hints

import numpy as np

from .content import remembered
from .formats import IDX, META, beside
from .token_file import MappedFile, TokenFile, fingerprint, open_flat

HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, documents + 1
MAGIC = b"MMIDIDX\0\0"
TOKEN_TYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LONGEST_SEQUENCE = 2**31 - 1
CHECK_SIZE = 1 << 18  # entries of the index at a time


@dataclass(frozen=True)
class Metadata:
    """`PREFIX.meta.json`: what Megatron's header leaves out. Version 1 lacks the fields with defaults."""

    tokenizer: str
    tokenizer_identity: str
    vocab_size: int
    end_of_text: str
    documents: int
    skipped_documents: int
    tokens: int
    digest: str
    """A hash of every token."""
    fingerprint: str
    """A hash of a few stretches of the pair. It stands in for `index_digest` where that is None."""
    index_digest: str | None = None
    opening_ids: list[int] = field(default_factory=list)
    """What each document begins with."""
    special_tokens: str = "text"
    spelled_special_tokens: int = 0

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(Metadata).items():
            value, kind = getattr(self, name), list if get_origin(hint) is list else hint
            if not isinstance(value, kind):
                raise ValueError(f"{name} is {value!r:.40}")

    def save(self, path: Path) -> None:
        beside(path, META).write_text(json.dumps(asdict(self), indent=2) + "\n")

    @staticmethod
    def load(path: Path) -> "Metadata | None":
        """The record beside the `.bin` at `path`, if there is one."""
        record = beside(path, META)
        try:
            return Metadata(**json.loads(record.read_bytes())) if record.exists() else None
        except (ValueError, TypeError) as error:
            raise ValueError(f"{record} is damaged ({error}); delete it, or prepare the data again") from None


class IndexedFile(TokenFile):
    """A Megatron pair. Its documents are the index's, whether or not they end in an end-of-text token."""

    def __init__(self, path: Path, cache: Path | None = None) -> None:
        self._index = index = MappedFile(beside(path, IDX), cache)
        dtype, self._sequences, self._boundaries = _read_header(index)
        super().__init__(path, dtype, cache=cache)
        if fault := remembered("fault", [index.path], cache, self._fault):
            raise ValueError(f"{index.path} is damaged: {fault}; copy or prepare it again")
        lengths, pointers, _ = self._tables()
        tokens = int(pointers[-1]) // self.dtype.itemsize + int(lengths[-1]) if self._sequences else 0
        self._expect_size(tokens, index.path.name)
        self.metadata = Metadata.load(path)
        self.stored_frame = len(self.metadata.opening_ids) + 1 if self.metadata else 0

    @property
    def index_digest(self) -> str:
        return self._index.digest

    def fingerprint(self) -> str:
        return fingerprint(self.tokens, self._index.array("u1"))

    def check(self, vocab_size: int) -> None:
        super().check(vocab_size)
        index_digest, record = self.index_digest, self.metadata
        if record and (
            record.digest != self.digest
            or record.index_digest not in (None, index_digest)
            or record.fingerprint != self.fingerprint()
        ):
            raise ValueError(
                f"{self.path} and its {IDX} are not the pair that {beside(self.path, META).name} describes; "
                "copy or prepare the set again"
            )

    def document_starts(self, start: int, stop: int, end_of_text_id: int | None) -> np.ndarray:
        _, pointers, boundaries = self._tables()
        # np.searchsorted would copy these tables whole, because the format leaves them unaligned.
        first, last = (
            bisect_left(boundaries, bisect_left(pointers, position * self.dtype.itemsize))
            for position in (start, stop)
        )
        return pointers[boundaries[first:last]] // self.dtype.itemsize

    def _tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each sequence's length, each sequence's start in bytes, and each document's first sequence."""
        count, index = self._sequences, self._index.array("u1")
        return (
            np.frombuffer(index, "<i4", count, HEADER.size),
            np.frombuffer(index, "<i8", count, HEADER.size + 4 * count),
            np.frombuffer(index, "<i8", self._boundaries, HEADER.size + 12 * count),
        )

    def _fault(self) -> str | None:
        """What is wrong with the tables, if anything."""
        lengths, pointers, boundaries = self._tables()
        position = 0
        for first in range(0, len(lengths), CHECK_SIZE):
            sizes = lengths[first : first + CHECK_SIZE].astype(np.int64) * self.dtype.itemsize
            ends = position + sizes.cumsum()
            if (wrong := (sizes < 0) | (pointers[first : first + CHECK_SIZE] != ends - sizes)).any():
                return f"sequence {first + wrong.argmax()} does not lie right after the one before it"
            position = ends[-1]
        # Megatron's builder leaves the table at [0] if it is never told where a document ends.
        if len(boundaries) == 0 or boundaries[0] != 0 or not 0 <= boundaries[-1] <= len(lengths):
            return f"its documents do not lie within sequences 0 to {len(lengths)}"
        for first in range(0, len(boundaries), CHECK_SIZE):
            part = boundaries[first : first + CHECK_SIZE + 1]
            if (wrong := part[1:] < part[:-1]).any():
                return f"document {first + wrong.argmax()} ends before it begins"
        return None


def _read_header(index: MappedFile) -> tuple[str, int, int]:
    header = index.array("u1")[: HEADER.size].tobytes().ljust(HEADER.size, b"\0")
    magic, version, code, sequences, boundaries = HEADER.unpack(header)
    expected = HEADER.size + 12 * sequences + 8 * boundaries
    if magic != MAGIC:
        cause = "does not start with MMIDIDX, so it is not a Megatron index"
    elif index.size < expected:
        cause = f"is truncated: it has {index.size} bytes and needs {expected}"
    elif index.size not in (expected, expected + sequences):  # a multimodal index adds a byte a sequence
        cause = f"has {index.size} bytes, but its header describes {expected}"
    elif version != 1:
        cause = f"has version {version}, not 1"
    elif code not in TOKEN_TYPES:
        cause = f"has token type {code}, which is none of the integer types {list(TOKEN_TYPES)}"
    else:
        return TOKEN_TYPES[code], sequences, boundaries
    raise ValueError(f"{index.path} {cause}; copy or prepare it again")


def open_token_file(path: Path, dtype: str | None = None, cache: Path | None = None) -> TokenFile:
    """The `.bin` at `path`, in whichever of the three formats it has. `dtype` is for one with no header."""
    if beside(path, IDX).exists():
        return IndexedFile(path, cache)
    if beside(path, META).exists():
        raise ValueError(f"{beside(path, IDX)} is missing; copy or prepare the set again")
    return open_flat(path, dtype, cache)


def write_index(path: Path, dtype: np.dtype, ends: BinaryIO) -> None:
    """Write the index of the `.bin` at `path`, in constant memory.

    `ends` is a file of int64: the position after each document. A document is one sequence, unless it has
    more tokens than the format can count in one.
    """
    code = {name: code for code, name in TOKEN_TYPES.items()}[dtype.str]
    spools = [beside(path, suffix) for suffix in (".pointers", ".boundaries")]
    sequences = documents = position = 0
    with beside(path, IDX).open("wb") as index:
        index.seek(HEADER.size)
        with spools[0].open("wb") as pointers, spools[1].open("wb") as boundaries:
            boundaries.write(bytes(8))
            while block := ends.read(1 << 19):
                edges = np.append(position, np.frombuffer(block, np.int64))
                long = np.flatnonzero(np.diff(edges) > LONGEST_SEQUENCE)
                extra = [np.arange(edges[i], edges[i + 1], LONGEST_SEQUENCE) for i in long]
                cuts = np.unique(np.concatenate([edges, *extra])) if extra else edges
                index.write(np.diff(cuts).astype("<i4").data)
                pointers.write((cuts[:-1] * dtype.itemsize).astype("<i8").data)
                boundaries.write((sequences + np.searchsorted(cuts, edges[1:])).astype("<i8").data)
                sequences += len(cuts) - 1
                documents += len(edges) - 1
                position = edges[-1]
        for spool in spools:
            with spool.open("rb") as table:
                shutil.copyfileobj(table, index)
            spool.unlink()
        index.seek(0)
        index.write(HEADER.pack(MAGIC, 1, code, sequences, documents + 1))
