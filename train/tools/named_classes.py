"""The user's own classes, as a command line names them. What a checkpoint names is never imported."""

from __future__ import annotations

import argparse
import shlex
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megapos.models.pretrained import Source


def add_class_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model-class", metavar="MODULE.CLASS", help="your own class, if it was trained with model._target_")
    add(
        "--part",
        type=_part,
        action="append",
        default=[],
        metavar="PART=MODULE.CLASS",
        help="your own class for each of the model.parts that it was trained with",
    )


def _part(text: str) -> tuple[str, str]:
    name, _, target = text.partition("=")
    if not target:
        raise argparse.ArgumentTypeError(f"{text} must name a part and its class, as in mlp=MODULE.CLASS")
    return name, target


def check_named_classes(source: Source, args: argparse.Namespace, command: list[str]) -> None:
    """Raise unless all the source's classes are named and can be imported. `command` is what was typed."""
    if missing := source.own_classes.missing(args.model_class, dict(args.part)):
        words = ["--model-class", missing.model.target] if missing.model else []
        for name, part in missing.parts.items():
            words += ["--part", f"{name}={part.target}"]
        is_from_script = any("__main__" in word for word in words)
        advice = ", with the name of its script in place of __main__" if is_from_script else ""
        raise ValueError(
            f"{source.name} was trained with {missing}, and megapos imports nothing that a file names. "
            f"If you trust that code, run this{advice}:\n  {shlex.join(['megapos', *command, *words])}"
        )
    import_named_classes(args)


def import_named_classes(args: argparse.Namespace) -> dict[str, Any]:
    """As keywords for `load_pretrained`."""
    from ..settings.importing import import_class

    parts = {name: import_class(f"--part {name}=", target) for name, target in args.part}
    model_class = import_class("--model-class ", args.model_class) if args.model_class else None
    return {"model_class": model_class, "parts": parts}
