"""Memory-mapped arrays of tokens, and the two formats that are little more: nanoGPT's and llm.c's."""

import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path

import numpy as np
import xxhash

from .content import file_hashes, stamp
from .formats import refuse_signature

LLMC_HEADER_SIZE = 1024
LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version

SPOTS, SPOT_SIZE = 32, 1 << 12  # what is read of a large array to check it and to fingerprint it
SMALL = 1 << 22  # an array of up to this many items is read whole
LARGEST_VOCABULARY = 1 << 18  # about that of any published tokenizer


class MappedFile:
    """A read-only file that is mapped while in use, as a corpus may have more shards than we may open.

    `cache` is the folder in which its hash is remembered.
    """

    def __init__(self, path: Path, cache: Path | None = None) -> None:
        self.path, self.cache = path, cache
        self._stamp = stamp(path)
        self.size = self._stamp[0]
        self._digest: str | None = None

    @property
    def digest(self) -> str:
        """A hash of every byte."""
        if self._digest is None:
            (digest,) = file_hashes([self.path], self.cache)
            self.verify()
            self._digest = digest
        return self._digest

    def verify(self) -> None:
        """Raise if the content is not what it was. A file that was only touched is hashed again."""
        try:
            now = stamp(self.path)
        except FileNotFoundError:
            raise ValueError(f"{self.path} was removed while it was in use; put it back and resume") from None
        if now != self._stamp:
            if (
                self._digest is None
                or now[0] != self.size
                or file_hashes([self.path], self.cache) != [self._digest]
            ):
                raise ValueError(
                    f"{self.path} changed while it was in use; put the earlier file back and resume, "
                    "or start a new run"
                )
            self._stamp = now

    def array(self, dtype: np.dtype | str, offset: int = 0, count: int = -1) -> np.ndarray:
        files = _files_being_read.get(set())
        if self not in files:
            self.verify()
            files.add(self)
        return np.frombuffer(_map(self, self._stamp), dtype, count, offset)


_files_being_read: ContextVar[set[MappedFile]] = ContextVar("files_being_read")


@contextmanager
def verified_reads() -> Iterator[None]:
    """Verify each file that this thread reads within it twice: before its first read, and after its last."""
    files: set[MappedFile] = set()
    outer = _files_being_read.set(files)
    try:
        yield
    finally:
        _files_being_read.reset(outer)
        for file in files:  # also after an error, which a change may have caused
            file.verify()


@lru_cache(maxsize=128)
def _map(file: MappedFile, version: tuple[int, ...]) -> mmap.mmap | bytes:
    """`version` is only part of the cache's key, so that a file with a new stamp is mapped again."""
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
    """Tokens back to back, as in nanoGPT's `.bin`, where an end-of-text token follows each document.

    Attributes:
        stored_frame: how many tokens of its frame each document is known to have in the file.
    """

    stored_frame = 0

    def __init__(self, path: Path, dtype: str = "<u2", offset: int = 0, cache: Path | None = None) -> None:
        self.path = path
        self.dtype = np.dtype(dtype)
        self._file = MappedFile(path, cache)
        self._offset = offset
        self._length = (self._file.size - offset) // self.dtype.itemsize

    def __len__(self) -> int:
        return self._length

    @property
    def tokens(self) -> np.ndarray:
        return self._file.array(self.dtype, self._offset, self._length)

    @property
    def digest(self) -> str:
        """A hash of every token."""
        return self._file.digest

    @property
    def index_digest(self) -> str | None:
        """A hash of the index, if there is one."""
        return None

    def fingerprint(self) -> str:
        """A hash of some stretches, by which checkpoints of version 1 know a file."""
        return fingerprint(self.tokens)

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        """Tokens `start` to `stop`, all known to be within the vocabulary."""
        tokens = self.tokens[start:stop]
        if len(tokens) and (  # on one row, these are several times as quick as max and min
            tokens.item(tokens.argmax()) >= vocab_size or tokens.item(tokens.argmin()) < 0
        ):
            at = int(np.argmax((tokens >= vocab_size) | (tokens < 0)))
            raise ValueError(
                f"{self.path} has token {tokens[at]} at position {start + at}, outside the model's "
                f"vocabulary of {vocab_size}; set data.tokenizer to the one that wrote the file, "
                "or model.vocab_size to the size of its vocabulary"
            )
        return tokens

    def check(self, vocab_size: int) -> None:
        """Look for tokens beyond the vocabulary in `spots`, and hash the file to notice later changes."""
        for start, stop in spots(len(self)):
            self.read(start, stop, vocab_size)
        _ = self.digest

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

    def __init__(self, path: Path, magic: int, version: int, count: int, cache: Path | None) -> None:
        if (magic, version) not in LLMC_TYPES:
            raise ValueError(
                f"{path} is an llm.c shard with magic number {magic} and version {version}; "
                f"the pairs that can be read are {list(LLMC_TYPES)}"
            )
        super().__init__(path, LLMC_TYPES[magic, version], LLMC_HEADER_SIZE, cache)
        if count < 0:
            raise ValueError(f"{path} has a header that counts {count} tokens; copy or prepare it again")
        self._expect_size(count, "its header")

    def document_starts(self, start: int, stop: int, end_of_text_id: int | None) -> np.ndarray:
        return start + np.flatnonzero(self.tokens[start:stop] == end_of_text_id)


class BareFile(TokenFile):
    """A `.bin` with neither an index nor a header, so that nothing records the width of its tokens."""

    def __init__(self, path: Path, dtype: str | None, cache: Path | None) -> None:
        super().__init__(path, np.dtype(dtype or "uint16").newbyteorder("<").str, cache=cache)
        self._dtype_is_stated = dtype is not None
        if self._file.size % self.dtype.itemsize:
            size = "an odd number of" if self._file.size % 2 else self._file.size
            raise ValueError(
                f"{path} has {size} bytes, but is read as {self.dtype.name} tokens: it is truncated, has "
                "lost its .idx or holds another type; copy it again, or set data.token_dtype"
            )

    def check(self, vocab_size: int) -> None:
        if not self._dtype_is_stated and self.looks_wider(vocab_size):
            raise ValueError(
                f"{self.path} has no header, and its tokens look wider than the 16 bits that such a file has "
                "by default; set data.token_dtype to uint32 or int64, or to uint16 if that is right"
            )
        super().check(vocab_size)

    def looks_wider(self, vocab_size: int = LARGEST_VOCABULARY) -> bool:
        """Whether it makes sense as 32-bit tokens. Real 16-bit tokens, read in pairs, give huge numbers."""
        if self._file.size % 4 or not self._file.size:
            return False
        pairs = self._file.array("<u4")
        highest = max(int(pairs[start:stop].max()) for start, stop in spots(len(pairs)))
        tiny_vocabulary = vocab_size < 256  # such as DNA's, in which a pair of real tokens is a small number
        return 0 < highest < (1 << 16 if tiny_vocabulary else max(vocab_size, LARGEST_VOCABULARY))


def open_flat(path: Path, dtype: str | None = None, cache: Path | None = None) -> TokenFile:
    """A `.bin` that has no index: an llm.c shard if it starts like one, and otherwise tokens of `dtype`."""
    with path.open("rb") as file:
        head = file.read(LLMC_HEADER_SIZE)
    magic, version, count = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
    # A header with an unknown or damaged magic number must not be trained on as tokens.
    body_size = path.stat().st_size - LLMC_HEADER_SIZE
    counts_the_rest = count > 0 and body_size in (2 * count, 4 * count)
    is_padded = body_size > 0 and not any(head[12:]) and version in {known for _, known in LLMC_TYPES}
    header_like = is_padded or (counts_the_rest and head.count(0) > LLMC_HEADER_SIZE - 64)
    if header_like or magic in {known for known, _ in LLMC_TYPES}:
        return LlmcShard(path, magic, version, count, cache)
    if dtype is None:
        refuse_signature(path, head)
    return BareFile(path, dtype, cache)
