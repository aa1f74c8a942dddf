"""The user's classes in a config. Each is an entry with a `_target_`, which names it, and any `args`."""

import copy
from collections.abc import Mapping
from typing import Any


def check_entry(key: str, entry: Any, needs_target: bool = True) -> None:
    if not (
        isinstance(entry, dict)
        and entry.keys() <= {"_target_", "args"}
        and isinstance(entry.get("_target_", None if needs_target else ""), str)
        and isinstance(entry.get("args", {}), dict)
    ):
        raise ValueError(
            f"{key} takes a class and its arguments, as in "
            f"+{key}._target_=MODULE.CLASS +{key}.args.NAME=VALUE"
        )


def named_callbacks(callbacks: Any) -> dict[str, Any]:
    """The entries of the `callbacks` setting by name, but for any that are null.

    Those of a list are named after their classes: `Stop`, and then `Stop_2` if there is a second.
    """
    if callbacks is None:
        return {}
    if isinstance(callbacks, dict):
        if "_target_" in callbacks:
            raise ValueError(
                "each of the callbacks needs a name, as in +callbacks.NAME._target_=MODULE.CLASS"
            )
        return {str(name): entry for name, entry in callbacks.items() if entry is not None}
    if not isinstance(callbacks, list) or not all(_names_class(entry) for entry in callbacks):
        raise ValueError(
            f"callbacks={callbacks} must be a list like [{{_target_:MODULE.CLASS}}], or have names, as in "
            "+callbacks.NAME._target_=MODULE.CLASS"
        )
    classes = [entry["_target_"].replace(":", ".").rpartition(".")[2] for entry in callbacks]
    named = {}
    for index, (name, entry) in enumerate(zip(classes, callbacks, strict=True)):
        earlier = classes[:index].count(name)
        named[f"{name}_{earlier + 1}" if earlier else name] = entry
    return named


def _names_class(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("_target_"), str)


def merged_entry(stored: Mapping[str, Any], stated: Mapping[str, Any]) -> dict[str, Any]:
    """`stated` on top of `stored`. The stored arguments go with the stored class, and with no other."""
    stored_class = stored.get("_target_")
    if stored_class is not None and stated.get("_target_", stored_class) != stored_class:
        return dict(stated)
    merged = {**stored, **stated}
    if "args" in stored and "args" in stated:
        merged["args"] = _merged_arguments(stored["args"], stated["args"])
    return merged


def merged_entries(stored: Mapping[str, Any], stated: Mapping[str, Any]) -> dict[str, Any]:
    """The same for entries by name. One that is stated as null is removed."""
    merged = dict(stored)
    for name, entry in stated.items():
        if entry is None:
            merged.pop(name, None)
        else:
            merged[name] = merged_entry(stored.get(name, {}), entry)
    return merged


def _merged_arguments(stored: Any, stated: Any) -> Any:
    """As an override does, `args.a.b=1` leaves the rest of `args.a` alone."""
    if not (isinstance(stored, dict) and isinstance(stated, dict)):
        return copy.deepcopy(stated)
    return stored | {key: _merged_arguments(stored.get(key), value) for key, value in stated.items()}
