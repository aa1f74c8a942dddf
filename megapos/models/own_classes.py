"""What a run records of the user's own classes. The names are only ever shown, and never imported."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from megapos.layers.parts import PART_NAMES


@dataclass(frozen=True)
class RecordedClass:
    """The `_target_` and the `args` of a model or of a part."""

    target: str
    args: dict[str, Any]

    @classmethod
    def read(cls, key: str, settings: Any) -> "RecordedClass":
        if not isinstance(settings, dict):
            raise ValueError(f"{key}={settings!r} names no class")
        target, args = settings.get("_target_"), settings.get("args") or {}
        if not isinstance(target, str) or not target.isprintable():
            raise ValueError(f"{key}._target_={target!r} is not the name of a class")
        if not isinstance(args, dict):
            raise ValueError(f"{key}.args={args!r} is not a mapping")
        return cls(target, args)

    def settings(self) -> dict[str, Any]:
        return {"_target_": self.target, "args": self.args}

    def has_name(self, target: str) -> bool:
        """Whether `target` names this class, which may have moved to another module.

        >>> RecordedClass("__main__.Mixer", {}).has_name("models.mixer:Mixer")
        True
        """
        ours, theirs = (name.replace(":", ".").rpartition(".")[2] for name in (self.target, target))
        return ours == theirs

    def with_args(self, given: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
        """The user's class with the recorded arguments. Those that a `functools.partial` has set stay."""
        args = self.args | (given.keywords if isinstance(given, partial) else {})
        try:
            inspect.signature(given).bind_partial(**args)
        except TypeError as error:
            raise ValueError(
                f"{getattr(given, '__name__', given)} does not take the arguments {self.args} that "
                f"{self.target} was trained with ({error}); name that class"
            ) from None
        return partial(given, **args)


@dataclass(frozen=True)
class OwnClasses:
    """The class of the whole model, and those of its parts. It is false for a plain GPT or BERT."""

    model: RecordedClass | None = None
    parts: Mapping[str, RecordedClass] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.model or self.parts)

    def __str__(self) -> str:
        names = [f"the class {self.model.target}"] if self.model else []
        return " and ".join(names + [f"the {name} {part.target}" for name, part in self.parts.items()])

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> "OwnClasses":
        """From the section `model` of a config."""
        parts = settings.get("parts") or {}
        if not isinstance(parts, dict) or parts.keys() - set(PART_NAMES):
            raise ValueError(f"model.parts={parts!r} must give classes for some of {', '.join(PART_NAMES)}")
        return cls(
            None if settings.get("_target_") is None else RecordedClass.read("model", settings),
            {name: RecordedClass.read(f"model.parts.{name}", part) for name, part in parts.items()},
        )

    def settings(self) -> dict[str, Any]:
        """The reverse of `read`."""
        parts = {name: part.settings() for name, part in self.parts.items()}
        return (self.model.settings() if self.model else {}) | {"parts": parts}

    def missing(self, model: object | None, parts: Mapping[str, object]) -> "OwnClasses":
        """Those for which the user has given nothing."""
        absent = {name: part for name, part in self.parts.items() if name not in parts}
        return OwnClasses(self.model if model is None else None, absent)
