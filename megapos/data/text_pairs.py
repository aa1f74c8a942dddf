"""Frames and cuts one text or a pair, as `AutoTokenizer(text, pair, truncation=True)` does."""

from dataclasses import dataclass

import numpy as np

from .tokenizer import Tokenizer
from .tokenizer_classes import FRAMES, GENERIC

Token = tuple[int, int]
"""An id and its token type. The ids `FIRST` and `SECOND` stand for the two texts."""
FIRST, SECOND = -1, -2
CLASSES_WITH_TYPES = ("BertTokenizer",)  # of those in `FRAMES`; the others double the separator or have none


@dataclass(frozen=True)
class Template:
    """What a tokenizer puts around its texts.

    >>> template = Template([(101, 0), (FIRST, 0), (102, 0), (SECOND, 1), (102, 1)], cuts_left=False)
    >>> [part.tolist() for part in template.fill(np.array([1, 2, 3, 4]), np.array([5]), context=6)]
    [[101, 1, 2, 102, 5, 102], [0, 0, 0, 0, 1, 1]]
    """

    tokens: list[Token]
    cuts_left: bool

    @classmethod
    def of(cls, tokenizer: Tokenizer, is_pair: bool) -> "Template":
        ids = [*tokenizer.opening_ids, FIRST, *tokenizer.closing_ids]
        tokens = _pair_tokens(tokenizer, ids) if is_pair else [(token, 0) for token in ids]
        return cls(tokens, tokenizer.files.settings.get("truncation_side") == "left")

    @property
    def added(self) -> int:
        """The number of tokens that it adds to the texts."""
        return sum(token >= 0 for token, _ in self.tokens)

    def fill(self, first: np.ndarray, second: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the token types of at most `context` tokens. A single text has an empty `second`."""
        counts = _longest_first(len(first), len(second), context - self.added)
        texts = {
            place: text[len(text) - count :] if self.cuts_left else text[:count]
            for place, text, count in zip((FIRST, SECOND), (first, second), counts, strict=True)
        }
        parts = [texts[token] if token in texts else np.array([token]) for token, _ in self.tokens]
        types = np.repeat([token_type for _, token_type in self.tokens], list(map(len, parts)))
        return np.concatenate(parts, dtype=np.int64), types


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The longer text is cut, and both if they are over half the room. An odd token goes to the longer."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def _pair_tokens(tokenizer: Tokenizer, single: list[int]) -> list[Token]:
    name, closing = tokenizer.files.class_name, tokenizer.closing_ids
    if name in FRAMES:  # these classes ignore what tokenizer.json says
        between = closing if tokenizer.opening_ids and name not in CLASSES_WITH_TYPES else ()
        second_type = int(name in CLASSES_WITH_TYPES)
        return [(token, 0) for token in single] + [(i, second_type) for i in (*between, SECOND, *closing)]
    probe = tokenizer.files.backend().encode(tokenizer.end_of_text, tokenizer.end_of_text)
    tokens: list[Token] = []
    for token, text, token_type in zip(probe.ids, probe.sequence_ids, probe.type_ids, strict=True):
        entry = (token if text is None else (FIRST, SECOND)[text], token_type)
        if text is None or entry not in tokens:
            tokens.append(entry)
    return tokens


def gives_token_types(tokenizer: Tokenizer) -> bool:
    """Whether transformers passes token types to an exported model that has them."""
    name = tokenizer.files.class_name
    if (inputs := tokenizer.files.settings.get("model_input_names")) is not None:
        return "token_type_ids" in inputs
    return name in CLASSES_WITH_TYPES or name == GENERIC
