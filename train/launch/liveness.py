"""How a rank learns that it should stop, and notices that it has stalled."""

import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
TICK_SECONDS = 0.5
START_UP_SECONDS = 5.0  # granted on top of the timeout until the first progress
COMMUNICATION = ("torch/distributed/", "deepspeed/comm/", "launch/shared_memory.py")
# The timeout of every process group. Their clocks run on while a job is suspended, so stalls are left to
# `watch_progress`.
NEVER = timedelta(days=365)

_progress = 0


@dataclass
class StopRequest:
    """`signal` is the number of the first stop signal that arrived, or 0."""

    signal: int = 0
    interrupts: int = 0


_current_request: ContextVar[StopRequest | None] = ContextVar("stop_request", default=None)


def interrupt() -> None:
    raise KeyboardInterrupt


@contextmanager
def stop_requests(at_once: Callable[[], None] = interrupt, until_exit: bool = False) -> Iterator[StopRequest]:
    """Note stop signals instead of dying of them.

    A block inside another gets the outer one's request and changes nothing. Python gives signals to the main
    thread alone, so in any other thread none is noted.

    Args:
        at_once: what a second Ctrl-C does.
        until_exit: the process ends after this block, and ignores the signals from then on. Blocking them
            would not do: a mask holds for one thread, and any other thread would still die of them.
    """
    request = _current_request.get()
    if request is not None or threading.current_thread() is not threading.main_thread():
        yield request or StopRequest()
        return
    request = StopRequest()

    def note(number: int, frame: object) -> None:
        request.signal = request.signal or number
        if number == signal.SIGINT:
            request.interrupts += 1
            if request.interrupts > 1:
                at_once()

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    heeded = [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]
    earlier = {number: signal.signal(number, note) for number in heeded}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # ranks start with them blocked
    token = _current_request.set(request)
    try:
        yield request
    finally:
        _current_request.reset(token)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_IGN if until_exit else handler)


def note_progress() -> None:
    global _progress
    _progress += 1


@dataclass(frozen=True)
class Stall:
    """A rank has made no progress for `seconds`. `is_waiting` says that another rank holds it up."""

    seconds: float
    is_waiting: bool
    stack: str

    def __str__(self) -> str:
        cause = "it waited for another rank" if self.is_waiting else "it stalled"
        return f"{cause}, with no progress in launch.timeout={self.seconds:g} s\n{self.stack}"


@contextmanager
def watch_progress(timeout: float, fail: Callable[[Stall], None]) -> Iterator[None]:
    """Call `fail` from another thread if, inside this block, progress stops for `timeout` seconds.

    It counts its own ticks instead of reading a clock, so the time for which a job is suspended never counts.
    """
    watched, has_ended = threading.get_ident(), threading.Event()

    def watch() -> None:
        seen, idle = _progress, -START_UP_SECONDS
        while idle < timeout:
            if has_ended.wait(TICK_SECONDS):
                return
            seen, idle = _progress, idle + TICK_SECONDS if _progress == seen else 0.0
        stack = traceback.extract_stack(sys._current_frames()[watched])
        fail(Stall(timeout, _is_waiting(stack[-1]), "".join(stack.format())))

    watcher = threading.Thread(target=watch, name="watch_progress", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


def _is_waiting(frame: traceback.FrameSummary) -> bool:
    """Whether the innermost call of a stack is a collective, or the wait for one."""
    return any(place in frame.filename for place in COMMUNICATION) or ".wait(" in (frame.line or "")
