"""Megatron's indexed format, `PREFIX.bin` and `PREFIX.idx`, and our own record of how a pair was made."""

import json
import shutil
import struct
from bisect import bisect_left
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from .token_file import MappedFile, TokenFile, fingerprint, open_flat

BIN, IDX, META = ".bin", ".idx", ".meta.json"

HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, documents + 1
MAGIC = b"MMIDIDX\0\0"
TOKEN_TYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LONGEST_SEQUENCE = 2**31 - 1


def beside(path: Path, suffix: str) -> Path:
    """Another file of the set that the `.bin` at `path` belongs to."""
    return path.with_name(path.name.removesuffix(BIN) + suffix)


@dataclass(frozen=True)
class Metadata:
    """`PREFIX.meta.json`: what Megatron's own header leaves out."""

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
    """A hash of a few stretches of the pair, quick enough to check whenever it is opened."""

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

    def __init__(self, path: Path) -> None:
        self._index = MappedFile(beside(path, IDX))
        dtype, self._sequences, self._boundaries = _read_header(self._index)
        super().__init__(path, dtype)
        lengths, pointers, _ = self._tables()
        tokens = int(pointers[-1]) // self.dtype.itemsize + int(lengths[-1]) if self._sequences else 0
        self._expect_size(tokens, self._index.path.name)
        self.metadata = Metadata.load(path)

    @cached_property
    def identity(self) -> str:
        return self.metadata.digest if self.metadata else self.fingerprint()

    def fingerprint(self) -> str:
        return fingerprint(self.tokens, self._index.array("u1"))

    def check(self, vocab_size: int) -> None:
        super().check(vocab_size)
        if self.metadata and self.metadata.fingerprint != self.fingerprint():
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
        count = self._sequences
        return (
            self._index.array("<i4", HEADER.size, count),
            self._index.array("<i8", HEADER.size + 4 * count, count),
            self._index.array("<i8", HEADER.size + 12 * count, self._boundaries),
        )


def _read_header(index: MappedFile) -> tuple[str, int, int]:
    header = index.array("u1")[: HEADER.size].tobytes().ljust(HEADER.size, b"\0")
    magic, version, code, sequences, boundaries = HEADER.unpack(header)
    expected = HEADER.size + 12 * sequences + 8 * boundaries
    if magic != MAGIC:
        cause = "does not start with MMIDIDX, so it is not a Megatron index"
    elif index.size < expected:
        cause = f"is truncated: it has {index.size} bytes and needs {expected}"
    elif version != 1:
        cause = f"has version {version}, not 1"
    elif code not in TOKEN_TYPES:
        cause = f"has token type {code}, which is none of the integer types {list(TOKEN_TYPES)}"
    else:
        return TOKEN_TYPES[code], sequences, boundaries
    raise ValueError(f"{index.path} {cause}; copy or prepare it again")


def open_token_file(path: Path) -> TokenFile:
    """The `.bin` at `path`, in whichever of the three formats it has."""
    if beside(path, IDX).exists():
        return IndexedFile(path)
    if beside(path, META).exists():
        raise ValueError(f"{beside(path, IDX)} is missing; copy or prepare the set again")
    return open_flat(path)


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
