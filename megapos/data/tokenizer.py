"""Text to ids and back, as `transformers.AutoTokenizer` does it: raw bytes, or any `tokenizer.json`."""

import copy
import json
import re
from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from .tokenizer_classes import FRAMES
from .tokenizer_files import CONFIG, DEFINITION, END_OF_TURN, TokenizerFiles

# For a tokenizer whose files name no tokens, as when tokenizer.json is all there is.
CONVENTIONAL_TOKENS = {
    "eos_token": ("<|endoftext|>", "</s>"),
    "sep_token": ("[SEP]",),
    "cls_token": ("[CLS]",),
    "mask_token": ("[MASK]", "<mask>"),
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
}
# Our key in tokenizer_config.json for an end token that is an ordinary one. As `eos_token`, transformers
# would make it special, and cut it out of the words that contain it.
ORDINARY_END = "end_of_text"

# Tells apart tokenizers that share a vocabulary but fold case, accents, digits or spaces differently.
PROBE = "The naïve Café's  1234567 tokenizers,\r\n\n\tunbelievably ﬁne: 東京 e\u0301 🙂 "
INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tokenizer(ABC):
    """What training, evaluation and generation need of a tokenizer; `load_tokenizer` makes one.

    Attributes:
        name: what `load_tokenizer` finds it by.
        files: all that it was read from, chat templates included.
        vocab_size: one more than the highest id.
        end_of_text: the token that ends a document, whose id is `end_of_text_id`.
        mask_id: the id of `[MASK]`, or None.
        named_tokens: the tokens that have a role, such as `{"eos_token": "</s>"}`.
        special_ids: the ids that stand for no text.
        added_tokens: the tokens that it finds in a text by their spelling, before it splits the rest.
        opening_ids, closing_ids: its frame, which it puts around a text: `<s>`, or `[CLS]` and `[SEP]`.
    """

    added_tokens: tuple[str, ...]
    opening_ids: tuple[int, ...] = ()
    closing_ids: tuple[int, ...] = ()

    def __init__(
        self,
        name: str,
        files: TokenizerFiles,
        vocabulary: dict[str, int],
        special: set[str],
        end_of_text: str | None,
    ) -> None:
        self.name, self.files, self._vocabulary = name, files, vocabulary
        self.vocab_size = max(vocabulary.values(), default=0) + 1
        conventional = {
            role: token
            for role, usual in CONVENTIONAL_TOKENS.items()
            for token in usual[::-1]
            if token in special
        }
        roles = conventional | files.named_tokens
        self.end_of_text: str = (
            end_of_text
            or files.settings.get(ORDINARY_END)
            or roles.get("eos_token")
            or roles.get("sep_token", "")
        )
        if self.end_of_text not in vocabulary:
            cause = f"has no token {self.end_of_text!r}" if self.end_of_text else "names no end-of-text token"
            raise ValueError(
                f"it {cause}; choose one with data.end_of_text or --end-of-text "
                f"(its special tokens include {sorted(special)[:8]})"
            )
        self.end_of_text_id = vocabulary[self.end_of_text]
        self.mask_id = vocabulary.get(roles.get("mask_token", ""))
        self._special = special | set(files.named_tokens.values())
        self.special_ids = frozenset(vocabulary[token] for token in (*self._special, self.end_of_text))

        self.named_tokens = dict(files.named_tokens or conventional)
        self._extra_settings = {}
        if self.end_of_text != (roles.get("eos_token") or roles.get("sep_token")):
            if self.end_of_text in self._special and ORDINARY_END not in files.settings:
                self.named_tokens["eos_token"] = self.end_of_text
            else:
                self._extra_settings[ORDINARY_END] = self.end_of_text

    @abstractmethod
    def encode_batch(
        self, texts: Sequence[str], special_tokens: str = "parse"
    ) -> tuple[np.ndarray, list[int]]:
        """The ids of all the texts as `encode` gives them, back to back, and how many each text has."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, with special tokens spelled out."""

    @abstractmethod
    def _byte_size(self, token: int) -> int:
        """How many bytes an ordinary token adds to a text."""

    def encode(self, text: str, special_tokens: str = "parse") -> list[int]:
        """The ids of `text`, with no frame. A spelled special token is that token, or else `"text"`."""
        return self.encode_batch([text], special_tokens)[0].tolist()

    def id_of(self, token: str) -> int:
        return self._vocabulary[token]

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """What a model that was trained with it writes at the end: of a text, and of any chat turn."""
        ends = (self.end_of_text, self.files.settings.get(END_OF_TURN))
        return tuple(self._vocabulary[token] for token in ends if token in self._vocabulary)

    def with_files(self, files: TokenizerFiles) -> Self:
        """A copy that saves other files, which must give the same ids."""
        changed = copy.copy(self)
        changed.files = files
        return changed

    def encode_input(self, text: str) -> list[int]:
        """The ids of `text` in the whole frame: the `input_ids` that `AutoTokenizer` gives."""
        return [*self.opening_ids, *self.encode(text), *self.closing_ids]

    def encode_prompt(self, text: str) -> list[int]:
        """The ids of a text to be continued: its frame is opened, and never closed.

        With no text and no start token, the end of an earlier document stands for the start of a new one.
        """
        return [*self.opening_ids, *self.encode(text)] or [self.end_of_text_id]

    def decode_stream(self, prompt_ids: Sequence[int], new_ids: Iterable[int]) -> Iterator[str]:
        """The text that `new_ids` add to a prompt, as they come. A character is held back until it is whole.

        >>> list(load_tokenizer("bytes").decode_stream([110], [195, 169, 33, 195]))
        ['é', '!']
        """
        shown, held = list(prompt_ids), []  # a token's text depends on the one before, as in "##ing"
        for token in new_ids:
            held.append(token)
            before, after = self.decode(shown).rstrip(INCOMPLETE), self.decode(shown + held)
            if after.endswith(INCOMPLETE) or after == before:
                continue
            # With byte fallback, one invalid byte spoils its whole run of bytes, even those already shown.
            yield after[len(before) :] if after.startswith(before) else self.decode(held)
            shown, held = held, []

    def byte_count(self, ids: Iterable[int]) -> int:
        """The bytes of UTF-8 that `ids` stand for. The end of a document is one, and its start is none."""
        total = 0
        for token, count in zip(*np.unique(list(ids), return_counts=True), strict=True):
            if token == self.end_of_text_id:
                total += count * (1 - self._added_bytes)  # less the space that its document did not have
            elif token not in self.opening_ids:
                total += count * self._byte_size(int(token))
        return int(total)

    @cached_property
    def _added_bytes(self) -> int:
        """1 if the tokenizer puts a space before each text, as SentencePiece does. No document holds it."""
        return int(sum(map(self._byte_size, self.encode("a"))) == 2)

    @property
    def definition(self) -> str:
        """The text of its `tokenizer.json`."""
        return self.files.definition

    @cached_property
    def parses_its_end(self) -> bool:
        """Whether spelling the end token ends a document. An ordinary one, such as a newline, does not."""
        return self.end_of_text in self._special and self.end_of_text_id in self.encode(self.end_of_text)

    @cached_property
    def identity(self) -> str:
        """A hash of what the ids mean, which a new name or a new version of `tokenizers` leaves alone."""
        return _identity(self._vocabulary, self.end_of_text_id, self.encode(PROBE))

    @property
    def rules(self) -> str:
        """Everything that decides the ids of a text. Unlike `identity`, it may change with no effect."""
        return self.definition

    def has_identity(self, recorded: str) -> bool:
        """Whether this is the tokenizer whose `identity` a token file or a checkpoint has recorded."""
        return recorded == self.identity

    def extends(self, other: "Tokenizer") -> bool:
        """Whether it is `other` with more added tokens, so that every id of `other` keeps its meaning."""
        new = self._vocabulary.keys() - other._vocabulary.keys()
        if not new or not new <= set(self.added_tokens):
            return False
        new_ids = {self._vocabulary[token] for token in new}
        probes = [word for word in re.split("(?= )", PROBE) if new_ids.isdisjoint(self.encode(word))]
        keeps_ids = other._vocabulary.items() <= self._vocabulary.items()
        return keeps_ids and all(self.encode(word) == other.encode(word) for word in probes)

    def save(self, folder: str | Path) -> None:
        """Write the files that it was read from, for `load_tokenizer` and `transformers.AutoTokenizer`.

        Write a model's `config.json` into the folder first. A setting is then added only where
        transformers 4 or 5 would otherwise get other ids, or give that model token types that it has not.
        """
        self.files.save(Path(folder), self.named_tokens, self._extra_settings)


class ByteTokenizer(Tokenizer):
    """Ids 0-255 are the bytes of UTF-8, 256 is `<|endoftext|>` and 257 is `[MASK]`."""

    added_tokens = SPECIAL = ("<|endoftext|>", "[MASK]")

    def __init__(self, end_of_text: str | None = None, files: TokenizerFiles | None = None) -> None:
        # Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 up.
        unprintable = [*range(33), *range(127, 161), 173]
        letters = [chr(256 + unprintable.index(b) if b in unprintable else b) for b in range(256)]
        vocabulary = {token: i for i, token in enumerate([*letters, *self.SPECIAL])}
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
        definition = {
            "version": "1.0",
            "added_tokens": [{"id": vocabulary[token], "content": token, **flags} for token in self.SPECIAL],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        }
        files = files or TokenizerFiles({DEFINITION: json.dumps(definition).encode(), CONFIG: b"{}"}, {})
        super().__init__("bytes", files, vocabulary, set(self.SPECIAL), end_of_text)
        self._spellings = dict(
            enumerate([bytes([b]) for b in range(256)] + [t.encode() for t in self.SPECIAL])
        )

    def encode_batch(
        self, texts: Sequence[str], special_tokens: str = "parse"
    ) -> tuple[np.ndarray, list[int]]:
        encoded = [text.encode() for text in texts]
        joined, end, mask = b"".join(encoded), self._spellings[256], self._spellings[257]
        if special_tokens == "text" or not (end in joined or mask in joined):
            return np.frombuffer(joined, np.uint8), list(map(len, encoded))
        # 0xfe and 0xff are never valid UTF-8, so they can stand for the two.
        encoded = [text.replace(end, b"\xfe").replace(mask, b"\xff") for text in encoded]
        ids = np.frombuffer(b"".join(encoded), np.uint8).astype(np.uint16)
        ids[ids >= 0xFE] += 2
        return ids, list(map(len, encoded))

    def decode(self, ids: Iterable[int]) -> str:
        # A model may have more ids than we do. They come out as U+FFFD.
        return b"".join(self._spellings.get(int(i), b"\xff") for i in ids).decode(errors="replace")

    def _byte_size(self, token: int) -> int:
        return len(self._spellings.get(token, b"\xff"))


class LibraryTokenizer(Tokenizer):
    """A `tokenizer.json` and the files beside it, run by the `tokenizers` library on every core."""

    def __init__(self, name: str, files: TokenizerFiles, end_of_text: str | None = None) -> None:
        self._backend = backend = files.backend()
        added = backend.get_added_tokens_decoder().values()
        self.added_tokens = tuple(token.content for token in added)
        special = {token.content for token in added if token.special}
        super().__init__(name, files, backend.get_vocab(), special, end_of_text)
        if files.class_name in FRAMES:
            self.opening_ids, self.closing_ids = (
                tuple(self._vocabulary[files.named_tokens[role]] for role in roles)
                for roles in FRAMES[files.class_name]
            )
        else:
            framed = backend.encode(self.end_of_text)  # any text will do that has a token
            inside = [i for i, added in enumerate(framed.special_tokens_mask) if not added] or [0]
            self.opening_ids = tuple(framed.ids[: inside[0]])
            self.closing_ids = tuple(framed.ids[inside[-1] + 1 :])
        self.special_ids |= {*self.opening_ids, *self.closing_ids}

    def __reduce__(self) -> tuple:
        return type(self), (self.name, self.files, self.end_of_text)  # a pickled backend loses settings

    def encode_batch(
        self, texts: Sequence[str], special_tokens: str = "parse"
    ) -> tuple[np.ndarray, list[int]]:
        backend = self._backend if special_tokens == "parse" else self._plain_backend
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        ids = array("I")  # the quickest way from lists to numpy
        for encoding in encodings:
            ids.fromlist(encoding.ids)
        return np.asarray(ids), list(map(len, encodings))

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(i) for i in ids], skip_special_tokens=False)

    @cached_property
    def rules(self) -> str:
        return f"{self._backend.to_str()} {self._backend.encode_special_tokens}"

    def has_identity(self, recorded: str) -> bool:
        return recorded == self.identity or recorded == self._identity_as_written

    @cached_property
    def _identity_as_written(self) -> str:
        """Files of version 1 record the identity of `tokenizer.json` alone."""
        backend = self.files.backend_as_written()
        probe = backend.encode(PROBE, add_special_tokens=False).ids
        return _identity(backend.get_vocab(), self.end_of_text_id, probe)

    @cached_property
    def _plain_backend(self) -> Any:
        return plain_backend(self._backend, self._special)

    def _byte_size(self, token: int) -> int:
        if re.fullmatch("<0x[0-9A-F]{2}>", spelling := self._backend.id_to_token(token) or ""):
            return 1
        end = [self.end_of_text_id]  # after another token, or a decoder would drop the space before a word
        text = self.decode([*end, token]).removeprefix(self.decode(end))
        # Only byte-level BPE has other tokens that hold part of a character, with one letter for each byte.
        return len(spelling) if INCOMPLETE in text and INCOMPLETE not in spelling else len(text.encode())


def plain_backend(backend: Any, special: Collection[str]) -> Any:
    """A copy of a `tokenizers.Tokenizer` to which these tokens, and its own special ones, are text."""
    import tokenizers

    definition = json.loads(backend.to_str())
    for token in definition["added_tokens"]:
        token["special"] |= token["content"] in special
    if definition["model"]["type"] == "Unigram":
        # It would find them among its pieces, so they get names that begin with a noncharacter.
        hidden = {token: f"\ufdd0{token}" for token in special}
        for token in definition["added_tokens"]:
            token["content"] = hidden.get(token["content"], token["content"])
        for piece in definition["model"]["vocab"]:
            piece[0] = hidden.get(piece[0], piece[0])
    plain = tokenizers.Tokenizer.from_str(json.dumps(definition))
    plain.encode_special_tokens = True
    return plain


def _identity(vocabulary: dict[str, int], end_of_text_id: int, probe: list[int]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([sorted(vocabulary.items()), end_of_text_id, probe]).encode())


def load_tokenizer(name: str, end_of_text: str | None = None) -> Tokenizer:
    """The tokenizer called `bytes`, the one in a folder, or the one on the Hugging Face hub.

    `end_of_text` replaces the token that the tokenizer's own config names.

    >>> tokenizer = load_tokenizer("bytes")
    >>> tokenizer.encode("né[MASK]"), tokenizer.decode([104, 105, tokenizer.end_of_text_id])
    ([110, 195, 169, 257], 'hi<|endoftext|>')
    """
    if name != "bytes" and (folder := Path(name).expanduser()).is_dir():
        name = str(folder.absolute())
    try:
        if name == "bytes":
            return ByteTokenizer(end_of_text)
        files = TokenizerFiles.read(name)
        if files.definition == ByteTokenizer().definition and files.declares_only(ByteTokenizer.SPECIAL):
            return ByteTokenizer(end_of_text, files)
        return LibraryTokenizer(name, files, end_of_text)
    except ValueError as error:
        raise ValueError(f"cannot load tokenizer {name}: {error}") from None
    except (AttributeError, KeyError, TypeError) as error:  # a setting of the wrong type
        raise ValueError(
            f"cannot load tokenizer {name}: the files beside its {DEFINITION} do not fit it ({error!r})"
        ) from None
