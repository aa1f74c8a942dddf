"""The forms in which records hold conversations, and the one form that a chat template is given."""

import json
from dataclasses import dataclass, field
from typing import Any

from .records import Record

Message = dict[str, Any]  # a `role`, its `content`, and whatever else the record has, such as `tool_calls`

MESSAGE_LISTS = ("messages", "conversations", "conversation")
ANSWERS = ("completion", "output", "response")
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",  # ShareGPT's two names
    "gpt": "assistant",
}


@dataclass(frozen=True)
class Conversation:
    """Messages, and the descriptions of any tools that the assistant may call."""

    messages: list[Message]
    tools: list[Any] = field(default_factory=list)

    @property
    def answers(self) -> list[int]:
        """The indices of the messages that are trained on: the assistant's, but for those of `weight` 0."""
        return [
            index
            for index, message in enumerate(self.messages)
            if message["role"] == "assistant" and message.get("weight") != 0
        ]

    @property
    def is_answered(self) -> bool:
        """False too if every answer is blank, which is how a table shows a missing one."""
        answers = (self.messages[index] for index in self.answers)
        return any(answer["content"].strip() or answer.get("tool_calls") for answer in answers)


def conversation_in(record: Record) -> Conversation:
    """Raises ValueError, without the record's place, if it holds none.

    >>> conversation_in(Record({"instruction": "Add.", "input": "1, 2", "output": "3"}, "")).messages
    [{'role': 'user', 'content': 'Add.\\n\\n1, 2'}, {'role': 'assistant', 'content': '3'}]
    """
    fields = {key.strip().lower(): value for key, value in _without_nulls(record.fields).items()}
    listed = next((key for key in MESSAGE_LISTS if fields.get(key, "") != ""), None)
    answer = next((key for key in ANSWERS if key in fields), None)
    if listed:
        messages = _messages(_list(fields, listed))
    elif answer and "instruction" in fields:
        parts = (_text(fields.get(key, ""), key) for key in ("instruction", "input", "context"))
        question = "\n\n".join(part for part in parts if part.strip())
        messages = [{"role": "user", "content": question}, *_turns(fields, answer, "assistant")]
    elif answer and "prompt" in fields:
        messages = _turns(fields, "prompt", "user") + _turns(fields, answer, "assistant")
    else:
        raise ValueError(
            "a conversation needs `messages`, or `prompt` and `completion`, or `instruction` and `output`, "
            f"but the record has values for {list(fields)!r:.300}"
        )
    if fields.get("system") and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": _text(fields["system"], "system")})
    return Conversation(messages, _list(fields, "tools") if fields.get("tools") else [])


def _without_nulls(value: Any) -> Any:
    """A table gives each record the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _list(fields: dict[str, Any], key: str) -> list[Any]:
    """A cell of a table holds a list as JSON."""
    value = fields[key]
    if isinstance(value, str):
        try:
            value = _without_nulls(json.loads(value))
        except json.JSONDecodeError as error:
            raise ValueError(f"{key!r} holds {value!r:.40}, which is not a list in JSON ({error})") from None
    if not isinstance(value, list):
        raise ValueError(f"{key!r} holds {value!r:.40}, which is not a list")
    return value


def _turns(fields: dict[str, Any], key: str, role: str) -> list[Message]:
    """A field that holds either messages, or the text of one."""
    if isinstance(fields[key], list):
        return _messages(fields[key])
    return [{"role": role, "content": _text(fields[key], key)}]


def _messages(listed: list[Any]) -> list[Message]:
    messages = []
    for number, given in enumerate(listed, 1):
        if not isinstance(given, dict):
            raise ValueError(f"message {number} is {given!r:.40}, not an object with `role` and `content`")
        role, content = given.get("role", given.get("from")), given.get("content", given.get("value"))
        if str(role).lower() not in ROLES:
            raise ValueError(f"message {number} has the role {role!r:.40}; use one of {', '.join(ROLES)}")
        if content is None and not given.get("tool_calls"):
            raise ValueError(f"message {number} has no `content`")
        if given.get("weight", 1) not in (0, 1):
            raise ValueError(f"message {number} has the weight {given['weight']!r:.40}; use 0 or 1")
        text = "" if content is None else _text(content, f"message {number}")
        messages.append(given | {"role": ROLES[str(role).lower()], "content": text})
    return messages


def _text(value: Any, name: str) -> str:
    """A string, or OpenAI's list of parts if all of them are text."""
    if isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value):
        return "".join(_text(part["text"], name) for part in value)
    if not isinstance(value, str):
        raise ValueError(f"{name} holds {value!r:.40}, which is not text")
    return value
