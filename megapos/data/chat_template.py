"""From a conversation to its ids, and to which of them the assistant wrote.

Control tokens are those that give a conversation its structure, such as `<|im_end|>`. Only the template may
write one. So before rendering, `SPELLED` is put in front of each that a message spells. After rendering,
every other gets `CONTROL` in front. The text then goes to a copy of the tokenizer that knows control tokens
only with that mark, and reads any without it as text.

To find an answer, the conversation is rendered once more with `BLANK` in its place. The answer is where the
two texts differ, whatever the template has trimmed, moved or left out.
"""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .messages import Conversation, Message
from .template_sandbox import compile_template
from .tokenizer import Tokenizer, plain_backend

# Unicode sets these noncharacters aside for a program's inner use.
SPELLED, CONTROL, BLANK = "\ufdd1", "\ufdd2", "\ufdd3"
NOT_TEXT = re.compile(f"[{SPELLED}{CONTROL}{BLANK}\ud800-\udfff]")

# For a tokenizer that has none. START and END are replaced by its own start and end-of-text tokens.
DEFAULT_TEMPLATE = """\
{{- START -}}
{%- for message in messages -%}
    {{- message.role | capitalize ~ ':\\n' ~ message.content ~ END ~ '\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- 'Assistant:\\n' -}}
{%- endif -%}
"""


@dataclass(frozen=True)
class Rendered:
    """A conversation's text with its control tokens marked, and the start and end of each answer in it."""

    text: str
    answers: list[tuple[int, int]]


class ChatTemplate:
    """A tokenizer's own chat template, or else the default one.

    Attributes:
        source: the template's text.
        end_of_turn_id: the token that ends an answer.

    >>> from megapos.data.tokenizer import load_tokenizer
    >>> tokenizer = load_tokenizer("bytes")
    >>> tokenizer.decode(ChatTemplate(tokenizer).encode_prompt([{"role": "user", "content": "Hi"}]))
    'User:\\nHi<|endoftext|>\\nAssistant:\\n'
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.source = tokenizer.files.chat_template or default_template(tokenizer)
        try:
            self._run = compile_template(self.source)
            self._control_tokens, self._end_of_turn = self._find_control_tokens()
        except ValueError as error:
            raise ValueError(f"tokenizer {tokenizer.name}: {error}") from None
        self.end_of_turn_id = tokenizer.id_of(self._end_of_turn)
        any_control = _any_of(self._control_tokens)
        self._before_control = re.compile(f"(?={any_control})")
        self._unspelled_control = re.compile(f"(?<!{SPELLED})(?:{any_control})")
        self._closing = re.compile(rf"\s*{CONTROL}(?:{any_control})")

    @property
    def is_default(self) -> bool:
        return self.source == default_template(self.tokenizer)

    def tokenizer_with_template(self) -> Tokenizer:
        """The tokenizer, with files that hold this template and name its end of turn."""
        files = self.tokenizer.files
        if not files.chat_template:
            files = files.with_chat_template(self.source)
        if self.end_of_turn_id != self.tokenizer.end_of_text_id:
            files = files.with_end_of_turn(self._end_of_turn)
        return self.tokenizer.with_files(files)

    def encode_prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids after which the model writes its next answer."""
        text = self._text(self._escaped(list(messages)), [], is_prompt=True)
        return self.encode([Rendered(text, [])])[0][0].tolist()

    def render(self, conversation: Conversation) -> Rendered:
        messages, tools = self._escaped(conversation.messages), self._escaped(conversation.tools)
        if "tool_calls" not in self.source and any(message.get("tool_calls") for message in messages):
            raise ValueError("the chat template would leave out its `tool_calls`; write them in `content`")
        text = self._text(messages, tools)
        return Rendered(text, [self._find_answer(text, messages, tools, i) for i in conversation.answers])

    def encode(self, conversations: Sequence[Rendered]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each conversation its ids, and for each id whether it holds any part of an answer."""
        backend, true_ids = self._marked_tokenizer
        encodings = backend.encode_batch([one.text for one in conversations], add_special_tokens=False)
        encoded = []
        for conversation, encoding in zip(conversations, encodings, strict=True):
            spans, in_answer = encoding.offsets, np.zeros(len(encoding), bool)
            for start, end in conversation.answers:
                first = bisect_right(spans, start, key=lambda span: span[1])
                in_answer[first : bisect_left(spans, end, key=lambda span: span[0])] = True
            encoded.append((true_ids[encoding.ids], in_answer))
        return encoded

    def _find_answer(
        self, text: str, messages: list[Message], tools: list[Any], index: int
    ) -> tuple[int, int]:
        """From the end of the prompt for `messages[index]` to the end of its end-of-turn token."""
        blank = {"role": "assistant", "content": BLANK}
        blanked = self._text([*messages[:index], blank, *messages[index + 1 :]], tools)
        if BLANK not in blanked:
            raise ValueError(f"the chat template leaves out message {index + 1}, which is an answer")
        before, _, after = blanked.partition(BLANK)
        start = _shared_start(text, before)
        end = len(text) - _shared_start(text[start:][::-1], after[::-1])
        if closing := self._closing.match(text, end):
            end = closing.end()

        # The model must also write what the template puts between the prompt and the content, such as a
        # space or an empty block of thought.
        if index and text.startswith(prompt := self._text(messages[:index], tools, is_prompt=True)):
            prompt_opens_turn = "add_generation_prompt" in self.source
            if prompt_opens_turn or text[len(prompt) : start].isspace():
                start = len(prompt)
        return start, end

    def _escaped(self, value: Any) -> Any:
        """The same lists and dictionaries, with `SPELLED` before each control token in a string."""
        if isinstance(value, str):
            if found := NOT_TEXT.search(value):
                raise ValueError(f"a message holds {found[0]!a}, which is no character of Unicode; remove it")
            return self._before_control.sub(SPELLED, value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self._escaped, value))
        return value if isinstance(value, int | float | None) else self._escaped(str(value))

    def _text(self, messages: list[Message], tools: list[Any], is_prompt: bool = False) -> str:
        text = self._unmarked_text(messages, tools, is_prompt)
        return self._unspelled_control.sub(rf"{CONTROL}\g<0>", text).replace(SPELLED, "")

    def _unmarked_text(self, messages: list[Message], tools: list[Any], is_prompt: bool) -> str:
        return self._run(
            messages=messages,
            tools=tools or None,
            documents=None,
            add_generation_prompt=is_prompt,
            **self.tokenizer.named_tokens,
        )

    def _find_control_tokens(self) -> tuple[set[str], str]:
        """All control tokens, and the one that ends an answer.

        They are the special tokens, and any other added tokens that the template puts around a turn. Those
        within the last answer, such as `<think>`, are for messages to use.
        """
        messages = [{"role": role, "content": BLANK} for role in ("user", "assistant") * 2]
        *frames, ending = self._unmarked_text(messages, [], is_prompt=False).split(BLANK)
        earlier_turns = BLANK.join(frames[:-1])
        added = {token for token in self.tokenizer.added_tokens if token.strip()}
        end_of_turn = re.match(rf"\s*({_any_of(added)})", ending)
        if not added or not end_of_turn:
            raise ValueError(
                f"the chat template ends an answer with {ending[:40]!r} and not with a special token, so "
                "the model could not learn where to stop"
            )
        special = {token for token in added if self.tokenizer.id_of(token) in self.tokenizer.special_ids}
        return {*special, *re.findall(_any_of(added), earlier_turns), end_of_turn[1]}, end_of_turn[1]

    @cached_property
    def _marked_tokenizer(self) -> tuple[Any, np.ndarray]:
        """A `tokenizers.Tokenizer` for marked text, and for each of its ids the model's."""
        from tokenizers import AddedToken

        original = self.tokenizer.files.backend()
        backend = plain_backend(original, self._control_tokens)
        backend.post_processor = None  # it would trim the spaces off each token's span
        controls = {
            number: token
            for number, token in original.get_added_tokens_decoder().items()
            if token.content in self._control_tokens
        }
        backend.add_tokens(
            [
                AddedToken(
                    CONTROL + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for token in controls.values()
            ]
        )
        true_ids = np.arange(self.tokenizer.vocab_size + len(controls), dtype=np.uint32)
        for number, token in controls.items():
            true_ids[backend.token_to_id(CONTROL + token.content)] = number
        return backend, true_ids


def default_template(tokenizer: Tokenizer) -> str:
    """Each turn is its role, its content and the end-of-text token, so the model needs no new token."""
    tokens = {"START": tokenizer.decode(tokenizer.opening_ids), "END": tokenizer.end_of_text}
    return re.sub("START|END", lambda name: json.dumps(tokens[name[0]], ensure_ascii=False), DEFAULT_TEMPLATE)


def _any_of(tokens: Collection[str]) -> str:
    """A regular expression that prefers the longest, as the tokenizer does."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))


def _shared_start(text: str, other: str) -> int:
    """How many characters the two have in common at their start."""
    if text.startswith(other):
        return len(other)
    return next((i for i, pair in enumerate(zip(text, other, strict=False)) if pair[0] != pair[1]), len(text))
