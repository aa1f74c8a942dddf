"""How a rank learns that it should stop, and notices that it has stalled."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

_last_progress = time.monotonic()


@dataclass
class StopRequest:
    """`signal` is the number of the first stop signal that arrived, or 0."""

    signal: int = 0
    interrupts: int = 0


@contextmanager
def stop_requests(at_once: Callable[[], None] = lambda: os._exit(130)) -> Iterator[StopRequest]:
    """Note stop signals instead of dying of them. A second Ctrl-C calls `at_once`."""
    request = StopRequest()

    def note(number: int, frame: object) -> None:
        request.signal = request.signal or number
        request.interrupts += number == signal.SIGINT
        if request.interrupts > 1:
            at_once()

    earlier = {number: signal.signal(number, note) for number in STOP_SIGNALS}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # ranks start with them blocked
    try:
        yield request
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in earlier.items():
            signal.signal(number, handler)


def note_progress() -> None:
    global _last_progress
    _last_progress = time.monotonic()


def watch_progress(timeout: float, fail: Callable[[str], None]) -> None:
    """Call `fail` from another thread, with the main thread's stack, once progress has stopped.

    It waits a little longer than a collective does, since the ranks that time out in one are not at fault.
    """

    def watch() -> None:
        while (left := _last_progress + timeout + 5 - time.monotonic()) > 0:
            time.sleep(left)
        stack = traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0])
        fail(f"it stalled, with no progress in launch.timeout={timeout:g} s\n{''.join(stack)}")

    note_progress()
    threading.Thread(target=watch, daemon=True).start()
