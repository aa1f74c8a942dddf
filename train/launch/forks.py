"""Where rank processes come from. It imports no torch, so that the ranks' imports can start first."""

import atexit
import functools
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import context as contexts
from multiprocessing import forkserver, resource_tracker
from types import ModuleType
from typing import Any

from .allocator import tuned_allocator
from .liveness import STOP_SIGNALS

_server = forkserver.ForkServer()  # our own, since the calling program may use that of `multiprocessing`


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Processes started here hold stop signals back until they are ready for them.

    A terminal and Slurm signal every process of a job, and a helper process that died would fail the run.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # starting the tracker unblocks some
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def _starting() -> Iterator[None]:
    """While a process is started, set the globals of `multiprocessing` for which it has no arguments."""
    with _signals_blocked(), ExitStack() as undo:
        # It would run the program's script again in the new process, so it is shown an empty one.
        undo.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = ModuleType("__main__")
        undo.callback(setattr, forkserver, "connect_to_new_process", forkserver.connect_to_new_process)
        forkserver.connect_to_new_process = _server.connect_to_new_process
        # It would settle the start method, which the program may still want to choose.
        method = multiprocessing.get_start_method(allow_none=True)
        undo.callback(multiprocessing.set_start_method, method, force=True)
        yield


class _Forked(contexts.ForkServerProcess):
    def start(self) -> None:
        with _starting():
            super().start()


class _Spawned(contexts.SpawnProcess):
    def start(self) -> None:
        with _starting():
            super().start()


class _Forking(contexts.ForkServerContext):
    Process = _Forked


class _Spawning(contexts.SpawnContext):
    Process = _Spawned


@functools.cache
def warm_up() -> None:
    """Start a server that imports torch and DeepSpeed once, in the background, and forks CPU ranks."""
    _server.set_forkserver_preload(["megapos.train.preload"])
    with _starting(), tuned_allocator():
        _server.ensure_running()
    atexit.register(_kill_server)


def _kill_server() -> None:
    """Left to itself, it would first finish its imports."""
    with suppress(ProcessLookupError):
        os.kill(_server._forkserver_pid, signal.SIGKILL)  # type: ignore[attr-defined]


def context(device: str) -> Any:
    """The multiprocessing context for ranks on a device. CUDA does not survive a fork."""
    if device == "cuda":
        return _Spawning()
    warm_up()
    return _Forking()
