"""The `megapos` command: picks a subcommand, and turns a user's mistake into a line without a traceback."""

import importlib
import sys
from collections.abc import Sequence

from .commands.errors import errors_as_exit

COMMANDS = {
    "train": "train a model; starts its own ranks",
    "verify": "show that a layout trains as one process does",
    "plan": "list the memory and traffic of each possible layout",
    "prepare": "tokenize a corpus",
    "eval": "measure a model's loss on a corpus",
    "generate": "continue a prompt, or fill in [MASK]",
    "export": "write a run as a Hugging Face folder",
    "plot": "draw the loss curves of runs",
}

USAGE = "\n".join(
    [
        "usage: megapos COMMAND [ARGUMENTS]\n",
        *(f"  {name:<10}{job}" for name, job in COMMANDS.items()),
        "\n`megapos COMMAND --help` describes one.",
    ]
)


def main(argv: Sequence[str] | None = None) -> None:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
        return
    if command not in COMMANDS:
        sys.exit(f"error: there is no command {command!r}\n{USAGE}")
    with errors_as_exit():
        importlib.import_module(f".commands.{command}", __package__).main(arguments)
