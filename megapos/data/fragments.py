"""Cuts streamed documents into fragments that can be tokenized apart, and give the tokens of the whole."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .documents import Block
from .tokenizer import ByteTokenizer, Tokenizer

FRAGMENT_SIZE = 1 << 14  # characters, after which a document is cut at the next chance
UNBROKEN_LIMIT = 1 << 23  # characters with no such chance; a tokenizer needs about a gigabyte for these

# No token runs on from a letter or digit into white space, or into a Chinese comma or full stop.
LAST_WORD_END = re.compile(r".*[^\W_](?=[ \t\r\n\u3002\uff0c])", re.DOTALL)
LAST_CHARACTER = re.compile(r".*.(?=.)", re.DOTALL)


class Fragment(NamedTuple):
    """A document, or a part of a long one.

    Attributes:
        text: the characters.
        overlap: whether the first character repeats the last of the fragment before. Its tokens are to be
            dropped: it is there because many tokenizers treat the start of a text specially.
        last: whether the document ends here.
        spelled_end: whether it ends because the text spelled the end-of-text token.
    """

    text: str
    overlap: bool = False
    last: bool = True
    spelled_end: bool = False


class UnbrokenTextError(ValueError):
    """A stretch of text is too long to tokenize at once, and has nowhere to cut it."""


def cut(blocks: Iterable[Block], tokenizer: Tokenizer, special_tokens: str) -> Iterator[Fragment]:
    """One file's documents, in fragments. If special tokens are parsed, a spelled end ends a document."""
    end = tokenizer.end_of_text if special_tokens == "parse" and tokenizer.parses_its_end else None
    has_words = not isinstance(tokenizer, ByteTokenizer)
    last_cut = LAST_WORD_END if has_words else LAST_CHARACTER
    text, overlap, after_end = "", False, False
    searched = 0  # `text` has no place for a cut before this
    for block, last in blocks:
        text += block
        if end and text.find(end, -len(block) - len(end)) >= 0:
            *documents, text = text.split(end)
            for document in documents:
                yield Fragment(document, overlap, spelled_end=True)
                overlap, after_end, searched = False, True, 0
        if last:
            if text or not after_end:  # a document that spells its own end ends once
                yield Fragment(text, overlap)
            text, overlap, after_end, searched = "", False, False, 0
        elif len(text) > FRAGMENT_SIZE:
            stop, searched = _find_cut(text, searched, last_cut, tokenizer.added_tokens)
            if stop:
                yield Fragment(text[:stop], overlap, last=False)
                text, overlap, searched = text[stop - 1 if has_words else stop :], has_words, 0
            elif len(text) > UNBROKEN_LIMIT:
                raise UnbrokenTextError(
                    f"over {UNBROKEN_LIMIT:,} characters follow {text[:20]!r} in which no word ends, and "
                    "cutting them would change their tokens; break them into lines, or tokenize as bytes"
                )


def _find_cut(text: str, start: int, last_cut: re.Pattern, added: tuple[str, ...]) -> tuple[int | None, int]:
    """The last place after `start` to cut at, if any, and how far the text has been searched.

    It touches no spelled token, and leaves room for one whose end is yet to come.
    """
    reach = max(map(len, added), default=0)
    searched = stop = max(len(text) - reach, start)
    while found := last_cut.match(text, max(start - 1, 1), stop):
        place = found.end()
        if not any(token in text[max(place - len(token), 0) : place + len(token) - 1] for token in added):
            return place, searched
        stop = place
    return None, searched
