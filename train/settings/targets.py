"""Finds the user's own classes in a config."""

import re
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from .config import Config


def targets(config: Config) -> dict[str, str]:
    """The value of every `_target_` that is set, by its key."""
    return dict(_find(asdict(config), ""))


def _find(node: Any, prefix: str) -> Iterator[tuple[str, str]]:
    if not isinstance(node, dict | list):
        return
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if key == "_target_" and isinstance(value, str):
            yield f"{prefix}{key}", value
        yield from _find(value, f"{prefix}{key}.")


def defined_in_main(config: Config) -> dict[str, Any]:
    """What the targets name in the running script or notebook. For `__main__.A.B`, that is `A`."""
    main = vars(sys.modules["__main__"])
    matches = (re.match(r"__main__[.:](\w+)", target) for target in targets(config).values())
    return {match[1]: main[match[1]] for match in matches if match and match[1] in main}
