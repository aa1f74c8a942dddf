"""Lets a process outlive its terminal, or the reader of its pipe."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO


class _Expendable:
    """A stream whose text goes nowhere from the first time that it cannot be written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError:
            self._give_up()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._give_up()

    def _give_up(self) -> None:
        """The descriptor itself is redirected, so that C libraries and Python's last flush are safe too."""
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def expendable_console() -> Iterator[None]:
    """Inside this block, printing never raises."""
    with Path(os.devnull).open("w") as nowhere:  # for a stream that was closed from the start
        output: Any = _Expendable(sys.stdout or nowhere)
        errors: Any = _Expendable(sys.stderr or nowhere)
        with redirect_stdout(output), redirect_stderr(errors):
            try:
                yield
            finally:
                output.flush()
                errors.flush()
