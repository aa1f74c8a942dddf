"""Starts ranks on this machine, watches them, and starts them again after a failure.

The ranks meet through a file and talk over loopback, so nothing listens on the network and two runs cannot
collide. torch's own launcher opens a TCP store on every interface, and reports whichever exit it happens to
see first, which is often a rank that merely lost its peer.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from . import failures, forks
from .child import Report, Task, pack, run_rank
from .failures import Failure
from .liveness import Stall, StopRequest
from .relay import Relay

POLL_SECONDS = 0.1  # between looks at the stop request
SETTLING_SECONDS = 2.0  # within which the ranks notice the same stall


def launch(
    function: Callable[..., Any],
    arguments: tuple,
    *,
    ranks: int,
    device: str,
    timeout: float = 1800.0,
    restarts: int = 0,
    shared_memory: bool = True,
    stop: StopRequest | None = None,
    from_main: Mapping[str, Any] | None = None,
    relay_output: bool = False,
) -> Any:
    """Call `function(device, *arguments)` on each of `ranks` joined ranks, and return rank 0's result.

    No rank outlives this call or this process.

    Args:
        timeout: the seconds without progress after which a rank counts as stalled.
        restarts: the new tries after a failure. The last failure raises `ChildProcessError`.
        shared_memory: without it, CPU ranks use gloo alone.
        stop: a signal noted here is passed on to the ranks, which find it with `stop_requests`.
        from_main: what the ranks find in their `__main__`. They never run this process's script.
        relay_output: send what the ranks print to `sys.stdout` and `sys.stderr`, as a notebook needs.
    """
    task = Task(pack(function, arguments, from_main or {}), ranks, device, timeout, shared_memory)
    stop, restarts_left = stop or StopRequest(), restarts
    while True:
        with tempfile.TemporaryDirectory(prefix="megapos-") as folder, closing(_Attempt(task)) as attempt:
            attempt.start(Path(folder, "store"), relay_output)
            failure = attempt.supervise(stop)
        if failure is None:
            return attempt.reports[0].result
        if restarts_left == 0 or stop.signal or failure.would_recur:
            raise ChildProcessError(failure.message)
        restarts_left -= 1
        print(f"{failure.message}\nRestarting from the last checkpoint.", file=sys.stderr, flush=True)


class _Attempt:
    """One set of ranks, from their start to their end."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.processes: list[BaseProcess] = []
        self.connections: list[Connection] = []
        self.relays: list[Relay] = []
        self.reports: dict[int, Report] = {}
        self.dead: list[int] = []  # the ranks that ended without a report

    def start(self, store_path: Path, relay_output: bool) -> None:
        context = forks.context(self.task.device)
        if relay_output:
            self.relays = [Relay(sys.stdout), Relay(sys.stderr)]
        outputs = [relay.entrance for relay in self.relays]
        for index in range(self.task.ranks):
            ours, theirs = context.Pipe()
            self.connections.append(ours)
            process = context.Process(
                target=run_rank, args=(self.task, index, str(store_path), theirs, outputs)
            )
            process.start()
            self.processes.append(process)
            theirs.close()

    def supervise(self, stop: StopRequest) -> Failure | None:
        """Wait until all ranks have finished or one has failed, and pass on a request to stop."""
        were_told_to_stop = False
        while self._running():
            if stop.signal and not were_told_to_stop:
                were_told_to_stop = True
                for connection in self.connections:
                    with suppress(OSError):  # that rank has ended already
                        connection.send(stop.signal)
            self._listen(POLL_SECONDS)
            if self.dead or any(report.error for report in self.reports.values()):
                return self._first_failure()
        return None

    def close(self) -> None:
        """End the ranks, and whatever they have started."""
        for process in self.processes:
            for member in [*_descendants(process), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        for process in self.processes:
            process.join()
        for connection in self.connections:
            connection.close()
        for relay in self.relays:
            relay.close()

    def _running(self) -> list[int]:
        return [i for i in range(self.task.ranks) if i not in self.reports and i not in self.dead]

    def _listen(self, seconds: float) -> None:
        """Take in what the ranks have reported or printed, waiting at most this long for something new."""
        running = self._running()
        # A child of a killed rank may keep its connection open, so the process is watched as well.
        ends: list[Any] = [end for i in running for end in (self.connections[i], self.processes[i].sentinel)]
        wait([*ends, *(relay.exit for relay in self.relays)], seconds)
        for relay in self.relays:
            relay.pass_on()
        for index in running:
            was_alive = self.processes[index].is_alive()  # asked first, or a last report could be missed
            try:
                if self.connections[index].poll():
                    self.reports[index] = self.connections[index].recv()
                elif not was_alive:
                    self.dead.append(index)
            except (EOFError, ConnectionResetError):
                self.dead.append(index)

    def _first_failure(self) -> Failure:
        """A rank that died silently comes before those that raised, since they may only have lost it."""
        self._listen(0)
        if self.dead:
            process = self.processes[self.dead[0]]
            process.join(5)
            return failures.of_death(self.dead[0], process.exitcode or 0)
        _, index, error = min((r.time, i, r.error) for i, r in self.reports.items() if r.error)
        if isinstance(error, str):
            return failures.of_exception(index, error)
        deadline = time.monotonic() + SETTLING_SECONDS
        while self._running() and time.monotonic() < deadline:
            self._listen(POLL_SECONDS)
        stalls = {i: r.error for i, r in sorted(self.reports.items()) if isinstance(r.error, Stall)}
        return failures.of_stalls(stalls, self._running())


def _descendants(process: BaseProcess) -> list[Any]:
    """The id of a process that has ended may be another's by now, so it is not looked up."""
    try:
        return psutil.Process(process.pid).children(recursive=True) if process.is_alive() else []
    except psutil.NoSuchProcess:
        return []
