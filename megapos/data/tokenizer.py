"""Text to ids and back: raw bytes, or any tokenizer of the `tokenizers` library."""

import json
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

# GPT-2 and BERT leave their special tokens out of their configs, because transformers knows them by heart.
CONVENTIONAL_TOKENS = {
    "eos_token": ("<|endoftext|>", "</s>"),
    "sep_token": ("[SEP]",),
    "cls_token": ("[CLS]",),
    "mask_token": ("[MASK]", "<mask>"),
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
}

# Tells apart tokenizers that share a vocabulary but fold case, accents, digits or spaces differently.
PROBE = "The naïve Café's  1234567 tokenizers,\r\n\n\tunbelievably ﬁne: 東京 e\u0301 🙂 "


class Tokenizer(ABC):
    """What training needs of a tokenizer; `load_tokenizer` makes one.

    Attributes:
        name: what `load_tokenizer` finds it by.
        definition: the text of its `tokenizer.json`.
        vocab_size: one more than the highest id.
        end_of_text: the token that ends a document, whose id is `end_of_text_id`.
        mask_id: the id of `[MASK]`, or None.
        start_id: the id of BERT's `[CLS]`, or None.
        special_ids: the ids that stand for no text.
    """

    def __init__(
        self, name: str, definition: str, vocabulary: dict[str, int], special: Iterable[str], config: dict
    ) -> None:
        self.name = name
        self.definition = definition
        self.vocab_size = max(vocabulary.values()) + 1
        self._vocabulary = vocabulary
        self._config = config
        self.end_of_text: str = config.get("eos_token") or config.get("sep_token", "")
        if self.end_of_text not in vocabulary:
            cause = f"has no token {self.end_of_text!r}" if self.end_of_text else "names no end-of-text token"
            raise ValueError(
                f"tokenizer {name} {cause}; choose one with data.end_of_text or --end-of-text "
                f"(its special tokens include {sorted(special)[:8]})"
            )
        self.end_of_text_id = vocabulary[self.end_of_text]
        self.mask_id = vocabulary.get(config.get("mask_token", ""))
        self.start_id = vocabulary.get(config.get("cls_token", ""))
        roles = {self.end_of_text_id, self.mask_id, self.start_id}
        self.special_ids = frozenset(i for i in (*roles, *map(vocabulary.get, special)) if i is not None)

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> tuple[np.ndarray, list[int]]:
        """The ids of all the texts, back to back, and how many each text has."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, with special tokens spelled out."""

    def encode(self, text: str) -> list[int]:
        """The ids of `text`. No special token is added, and text that spells one stays text."""
        return self.encode_batch([text])[0].tolist()

    @cached_property
    def identity(self) -> str:
        """A hash of what the ids mean, which a new name or a new version of `tokenizers` leaves alone."""
        meaning = [sorted(self._vocabulary.items()), self.end_of_text_id, self.encode(PROBE)]
        return xxhash.xxh3_64_hexdigest(json.dumps(meaning).encode())

    def save(self, folder: str | Path) -> None:
        """Write the files that `load_tokenizer` and `transformers.AutoTokenizer` read."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        # The generic class takes tokenizer.json as it is; a model's own class would rebuild parts of it.
        config = {**self._config, "tokenizer_class": "PreTrainedTokenizerFast"}
        if self.start_id is not None:  # BERT tells the two texts of a pair apart
            config.setdefault("model_input_names", ["input_ids", "token_type_ids", "attention_mask"])
        (folder / "tokenizer.json").write_text(self.definition, "utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), "utf-8")


class ByteTokenizer(Tokenizer):
    """Ids 0-255 are the bytes of UTF-8, 256 is `<|endoftext|>` and 257 is `[MASK]`."""

    def __init__(self, end_of_text: str | None = None) -> None:
        special = ["<|endoftext|>", "[MASK]"]
        # Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 up.
        unprintable = [*range(33), *range(127, 161), 173]
        letters = [chr(256 + unprintable.index(b) if b in unprintable else b) for b in range(256)]
        vocabulary = {token: i for i, token in enumerate(letters + special)}
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
        definition = {
            "version": "1.0",
            "added_tokens": [{"id": vocabulary[token], "content": token, **flags} for token in special],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        }
        config = {"eos_token": end_of_text or special[0], "mask_token": special[1]}
        super().__init__("bytes", json.dumps(definition), vocabulary, special, config)
        self._spellings = dict(enumerate([bytes([b]) for b in range(256)] + [t.encode() for t in special]))

    def encode_batch(self, texts: Sequence[str]) -> tuple[np.ndarray, list[int]]:
        encoded = [text.encode() for text in texts]
        return np.frombuffer(b"".join(encoded), np.uint8), list(map(len, encoded))

    def decode(self, ids: Iterable[int]) -> str:
        # A model may have more ids than we do. 0xff is never valid UTF-8, so they come out as U+FFFD.
        return b"".join(self._spellings.get(int(i), b"\xff") for i in ids).decode(errors="replace")


class LibraryTokenizer(Tokenizer):
    """A `tokenizer.json`, run by the `tokenizers` library on every core."""

    def __init__(self, name: str, definition: str, config: dict, end_of_text: str | None = None) -> None:
        import tokenizers

        try:
            self._backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"tokenizer {name} has an invalid tokenizer.json: {error}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        special = [t.content for t in self._backend.get_added_tokens_decoder().values() if t.special]
        roles = {}
        for role, conventional in CONVENTIONAL_TOKENS.items():
            token = config.get(role) or next((token for token in conventional if token in special), None)
            if token:
                roles[role] = token["content"] if isinstance(token, dict) else token
        if end_of_text:
            roles["eos_token"] = end_of_text
        super().__init__(name, definition, self._backend.get_vocab(), special, config | roles)

    def encode_batch(self, texts: Sequence[str]) -> tuple[np.ndarray, list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        ids = array("I")  # the quickest way from lists to numpy
        for encoding in encodings:
            ids.fromlist(encoding.ids)
        return np.asarray(ids), list(map(len, encodings))

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(i) for i in ids], skip_special_tokens=False)


def load_tokenizer(name: str, end_of_text: str | None = None) -> Tokenizer:
    """The tokenizer called `bytes`, the one in a folder, or the one on the Hugging Face hub.

    `end_of_text` replaces the token that the tokenizer's own config names.

    >>> tokenizer = load_tokenizer("bytes")
    >>> tokenizer.encode("né"), tokenizer.decode([104, 105, tokenizer.end_of_text_id])
    ([110, 195, 169], 'hi<|endoftext|>')
    """
    if name == "bytes":
        return ByteTokenizer(end_of_text)
    folder = Path(name).expanduser()
    if folder.is_dir():
        name = str(folder.absolute())
    definition = _read(name, "tokenizer.json")
    if definition is None:
        raise ValueError(f"tokenizer {name} has no tokenizer.json; transformers' save_pretrained writes one")
    try:
        config = json.loads(_read(name, "tokenizer_config.json") or "{}")
    except json.JSONDecodeError as error:
        raise ValueError(f"tokenizer {name} has an invalid tokenizer_config.json: {error}") from None
    if definition == ByteTokenizer().definition:
        return ByteTokenizer(end_of_text or config.get("eos_token"))
    return LibraryTokenizer(name, definition, config, end_of_text)


def _read(name: str, file: str) -> str | None:
    """The text of a file in a folder or a hub repository, or None if it has no such file."""
    path = Path(name, file) if Path(name).is_dir() else _download(name, file)
    return path.read_text("utf-8") if path and path.exists() else None


def _download(repository: str, file: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        # The cache comes first, so that a thousand ranks do not ask the hub, and all read one revision.
        found = try_to_load_from_cache(repository, file) or hf_hub_download(repository, file)
    except errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise ValueError(
            f"tokenizer {repository!r} is not `bytes` or a folder, and the hub did not serve it "
            f"({str(error).strip().splitlines()[0]})"
        ) from None
    return Path(found) if isinstance(found, str) else None
