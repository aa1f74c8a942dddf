"""The lines of a command's standard input, for all the ranks that it starts."""

import os
import sys
import threading
from collections.abc import Iterator
from multiprocessing.reduction import DupFd
from typing import TextIO

from ..launch.liveness import TICK_SECONDS, note_progress


class TypedLines:
    """Each line that is not blank, without its ending. Make it before the ranks start, and iterate on all.

    A rank has no standard input of its own, so the first is handed the command's, and tells the others.
    """

    def __init__(self, ranks: int) -> None:
        self._handed_input = DupFd(sys.stdin.fileno()) if ranks > 1 else None

    def __iter__(self) -> Iterator[str]:
        import torch.distributed as dist

        if self._handed_input is None:
            yield from _lines(sys.stdin)
            return
        is_first = dist.get_rank() == 0
        lines = _lines(os.fdopen(self._handed_input.detach())) if is_first else iter(())
        while True:
            done = threading.Event()
            threading.Thread(target=_note_progress_until, args=(done,), daemon=True).start()
            try:
                shared = [next(lines, None)]
                dist.broadcast_object_list(shared, src=0)
            finally:
                done.set()
            if shared[0] is None:
                return
            yield shared[0]


def _lines(file: TextIO) -> Iterator[str]:
    while True:
        if file.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := file.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _note_progress_until(done: threading.Event) -> None:
    """Waiting for a person is no stall, however long it takes."""
    while not done.wait(TICK_SECONDS):
        note_progress()
