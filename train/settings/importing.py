"""Imports a class that the user has named, in a config or on a command line."""

from typing import Any

from .config import load_target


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
