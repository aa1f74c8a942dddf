"""The `megapos` command: picks a subcommand, and turns a user's mistake into a line without a traceback."""

import importlib
import sys
from collections.abc import Sequence

from .commands.errors import errors_as_exit
from .launch.allocator import restart_tuned
from .launch.program import is_the_program

COMMANDS = {
    "train": "train a model; starts its own ranks",
    "config": "print the settings that train would use on this machine",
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
        "\n`megapos COMMAND --help` describes one, and `megapos --version` prints the version.",
    ]
)


def main(argv: Sequence[str] | None = None) -> None:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
        return
    if command == "--version" or (command == "train" and "--version" in arguments):  # or Hydra gives its own
        from importlib.metadata import version

        print(f"megapos {version('megapos')}")
        return
    if command not in COMMANDS:
        sys.exit(f"error: there is no command {command!r}\n{USAGE}")
    if command == "train" and is_the_program():
        restart_tuned()  # a layout of one rank trains in this very process
    with errors_as_exit():
        importlib.import_module(f".commands.{command}", __package__).main(arguments)
