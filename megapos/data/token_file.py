"""Memory-mapped arrays of tokens, and the two formats that are little more: nanoGPT's and llm.c's."""

import mmap
import struct
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import xxhash

LLMC_HEADER_SIZE = 1024
LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version

SPOTS, SPOT_SIZE = 32, 1 << 12  # what is read of a large array to check it and to fingerprint it
SMALL = 1 << 22  # an array of up to this many items is read whole


class MappedFile:
    """A read-only file that is mapped while in use, as a corpus may have more shards than we may open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stat = path.stat()
        self.size = self.stat.st_size

    def array(self, dtype: np.dtype | str, offset: int = 0, count: int = -1) -> np.ndarray:
        return np.frombuffer(_map(self), dtype, count, offset)


@lru_cache(maxsize=128)
def _map(file: MappedFile) -> mmap.mmap | bytes:
    now = file.path.stat()
    if (now.st_size, now.st_mtime_ns) != (file.size, file.stat.st_mtime_ns):
        raise ValueError(f"{file.path} changed while it was in use; start the run again")
    if file.size == 0:
        return b""
    with file.path.open("rb") as stream:
        mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    mapping.madvise(mmap.MADV_RANDOM)  # samples are shuffled, so reading ahead is wasted
    return mapping


def spots(length: int) -> list[tuple[int, int]]:
    """Ranges that stand for an array: all of a small one, or a fixed number from its start to its end."""
    if length <= SMALL:
        return [(0, length)]
    starts = (spot * (length - SPOT_SIZE) // (SPOTS - 1) for spot in range(SPOTS))
    return [(start, start + SPOT_SIZE) for start in starts]


def fingerprint(*arrays: np.ndarray) -> str:
    """A hash of the arrays' lengths and `spots`, in a time that does not grow with them."""
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(struct.pack("<Q", len(array)))
        for start, stop in spots(len(array)):
            digest.update(array[start:stop].data)
    return digest.hexdigest()


class TokenFile:
    """Tokens back to back, as in nanoGPT's `.bin`, where an end-of-text token follows each document."""

    def __init__(self, path: Path, dtype: str = "<u2", offset: int = 0) -> None:
        self.path = path
        self.dtype = np.dtype(dtype)
        self._file = MappedFile(path)
        self._offset = offset
        self._length = (self._file.size - offset) // self.dtype.itemsize

    def __len__(self) -> int:
        return self._length

    @property
    def tokens(self) -> np.ndarray:
        return self._file.array(self.dtype, self._offset, self._length)

    @cached_property
    def identity(self) -> str:
        """Stands for the content."""
        return fingerprint(self.tokens)

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        """Tokens `start` to `stop`, all known to be within the vocabulary."""
        tokens = self.tokens[start:stop]
        if len(tokens) and (tokens.max() >= vocab_size or (self.dtype.kind == "i" and tokens.min() < 0)):
            at = int(np.argmax((tokens >= vocab_size) | (tokens < 0)))
            raise ValueError(
                f"{self.path} has token {tokens[at]} at position {start + at}, outside the model's "
                f"vocabulary of {vocab_size}; set data.tokenizer to the one that wrote the file, "
                "or model.vocab_size to the size of its vocabulary"
            )
        return tokens

    def check(self, vocab_size: int) -> None:
        """Find a wrong vocabulary now and not hours into a run, as far as a bounded scan can."""
        for start, stop in spots(len(self)):
            self.read(start, stop, vocab_size)

    def document_starts(self, start: int, stop: int, end_of_text_id: int | None) -> np.ndarray:
        """The positions from `start` to `stop` at which a document begins."""
        before = max(start - 1, 0)
        starts = before + 1 + np.flatnonzero(self.tokens[before : stop - 1] == end_of_text_id)
        return starts if start else np.append(0, starts)

    def _expect_size(self, tokens: int, according_to: str) -> None:
        expected = self._offset + tokens * self.dtype.itemsize
        if self._file.size != expected:
            raise ValueError(
                f"{self.path} has {self._file.size} bytes, but {according_to} describes {expected}: "
                "it is truncated or mismatched; copy or prepare it again"
            )


class LlmcShard(TokenFile):
    """An llm.c shard: a header, then tokens with the delimiter before each document."""

    def __init__(self, path: Path, magic: int, version: int, count: int) -> None:
        if (magic, version) not in LLMC_TYPES:
            raise ValueError(
                f"{path} is an llm.c shard with magic number {magic} and version {version}; "
                f"the pairs that can be read are {list(LLMC_TYPES)}"
            )
        super().__init__(path, LLMC_TYPES[magic, version], LLMC_HEADER_SIZE)
        self._expect_size(count, "its header")

    def document_starts(self, start: int, stop: int, end_of_text_id: int | None) -> np.ndarray:
        return start + np.flatnonzero(self.tokens[start:stop] == end_of_text_id)


def open_flat(path: Path) -> TokenFile:
    """A `.bin` that has no index: an llm.c shard if it starts like one, and otherwise nanoGPT's."""
    with path.open("rb") as file:
        magic, version, count = struct.unpack("<3i", file.read(12).ljust(12, b"\0"))
    if any(magic == known for known, _ in LLMC_TYPES):
        return LlmcShard(path, magic, version, count)
    if path.stat().st_size % 2:
        raise ValueError(
            f"{path} has an odd number of bytes, but a .bin with no .idx beside it holds 16-bit tokens: "
            "it is truncated or has lost its .idx; copy it again"
        )
    return TokenFile(path)
