"""Imports a class that the user has named, in a config or on a command line, and checks its arguments."""

import inspect
from typing import Any

from .config import load_target

GIVEN_BY_TRAINER = {"group", "layer", "lr", "parts", "recompute", "sequence_parallel"}


def import_class(setting: str, target: str) -> Any:
    """`setting` is what the user wrote before the name, for the error."""
    try:
        found = load_target(target)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise ValueError(
            f"{setting}{target} cannot be imported ({error}); install its package, or run from its folder"
        ) from error
    if not callable(found):
        raise ValueError(f"{setting}{target} is not a class; name one, as in MODULE.CLASS")
    return found


def check_arguments(key: str, target: str, args: dict[str, Any]) -> None:
    """Raise unless the class that `key._target_` names can be imported, and be built with these `args`."""
    signature = inspect.signature(import_class(f"{key}._target_=", target))
    try:
        signature.bind_partial(**args)
    except TypeError as error:
        raise ValueError(f"{target} does not take {key}.args={args} ({error}); change either") from None
    after_the_first = list(signature.parameters.values())[1:]  # the trainer gives that one by position
    for one in after_the_first:
        is_required = one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        if is_required and one.name not in {*args, *GIVEN_BY_TRAINER}:
            raise ValueError(f"{target} needs the argument {one.name}; add +{key}.args.{one.name}=VALUE")
