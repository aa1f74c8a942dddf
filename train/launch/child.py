"""The life of a rank that our own launcher starts: it gets a `Task`, and answers with one `Report`."""

import importlib
import multiprocessing
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch.distributed as dist

from . import rank, relay
from .console import expendable_console
from .liveness import Stall, StopRequest, stop_requests, watch_progress


@dataclass(frozen=True)
class Task:
    """`work` is what `pack` gave. The last two are the parent's as they are now, not as a fork server's."""

    work: bytes
    ranks: int
    device: str
    timeout: float
    shared_memory: bool
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    import_path: list[str] = field(default_factory=lambda: list(sys.path))


@dataclass(frozen=True)
class Report:
    result: Any = None
    error: str | Stall | None = None
    time: float = field(default_factory=time.time)


def pack(function: Callable[..., Any], arguments: tuple, from_main: Mapping[str, Any]) -> bytes:
    """A rank cannot import what a script or a notebook defines, so cloudpickle sends the code itself."""
    try:
        return cloudpickle.dumps((function, arguments, dict(from_main)))
    except (TypeError, pickle.PicklingError) as error:
        if not from_main:
            raise
        raise ValueError(
            f"{' or '.join(from_main)} uses a global that cannot be sent to the ranks ({error}); "
            "make that object inside the class, or move the class into a module"
        ) from error


@expendable_console()
def run_rank(task: Task, index: int, store_path: str, parent: Connection, outputs: list[Connection]) -> None:
    """`outputs` has the entrances of the relays for stdout and stderr, or nothing."""
    multiprocessing.set_start_method("fork", force=True)  # or libraries' locks get names, and leak on exit
    os.environ.clear()
    os.environ.update(task.environment | rank.local_variables(index, task.ranks, task.device))
    sys.path[:] = task.import_path
    importlib.invalidate_caches()
    for stream, entrance in zip((sys.stdout, sys.stderr), outputs, strict=False):
        relay.divert(stream, entrance)

    # The rank leaves from inside this block, so no stop signal can kill it. A second Ctrl-C is the parent's.
    with stop_requests(at_once=lambda: None) as stop:
        threading.Thread(target=_obey, args=(parent, stop), daemon=True).start()
        try:
            result = _work(task, store_path, parent)
            _send_last(parent, Report(result))
        except BaseException as error:
            _send_last(parent, Report(error=rank.describe_failure(error)))
            rank.leave(1)
        rank.leave(0)


def _work(task: Task, store_path: str, parent: Connection) -> Any:
    function, arguments, from_main = pickle.loads(task.work)
    vars(sys.modules["__main__"]).update(from_main)
    # A rank that has stalled stays until it is killed, or the others would report a lost peer instead.
    with watch_progress(task.timeout, lambda stall: parent.send(Report(error=stall))):
        store = dist.FileStore(store_path, task.ranks)
        device = rank.join(task.device, task.timeout, store, shared_memory=task.shared_memory)
        result = function(device, *arguments)
        dist.all_gather_object([None] * task.ranks, None)  # nobody hangs up on a rank that is still talking
    return result


def _send_last(parent: Connection, report: Report) -> None:
    """The parent may end this rank as soon as it has the report, so all output goes first."""
    sys.stdout.flush()
    sys.stderr.flush()
    parent.send(report)


def _obey(parent: Connection, stop: StopRequest) -> None:
    """All that the parent ever sends is the number of a stop signal. When it dies, so does the rank."""
    with suppress(EOFError, OSError):
        while True:
            stop.signal = parent.recv()
    os._exit(1)
