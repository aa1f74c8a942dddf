"""Choosing parameters by shell-style patterns of their names."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn


def matching_parameters(module: nn.Module, patterns: Iterable[str], purpose: str) -> list[nn.Parameter]:
    """Those with a name that matches. A pattern that matches none is an error, which mentions the `purpose`.

    >>> len(matching_parameters(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), ["*.bias"], "freezing"))
    2
    """
    named = dict(module.named_parameters(remove_duplicate=False))
    found = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = [parameter for name, parameter in named.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(
                f"the {purpose} pattern {pattern!r} matches no parameter; it must match a whole name, "
                f"such as {next(iter(named), 'weight')!r}, with * for any part"
            )
        found += matches
    return found
