"""Runs a chat template, a stranger's program, in Jinja's sandbox and with what transformers offers."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

# What `strftime_now` takes for today. With the real date, a run that is resumed tomorrow would get other ids.
TODAY = datetime(2025, 1, 1)


class GenerationMarks(Extension):
    """Accepts `{% generation %}`. Answers are found without it, since most templates have none."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def compile_template(source: str) -> Callable[..., str]:
    """A function from the template's variables to its text. Either step raises ValueError if it fails.

    >>> compile_template("{% generation %}{{ word | tojson }}{% endgeneration %}")(word="<é>")
    '"<é>"'
    """
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationMarks, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": TODAY.strftime}
    try:
        template = sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template is invalid in its line {error.lineno}: {error}") from None

    def render(**variables: Any) -> str:
        try:
            return template.render(variables)
        except Exception as error:  # a program can raise anything
            raise ValueError(f"the chat template failed: {error}") from None

    return render


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
