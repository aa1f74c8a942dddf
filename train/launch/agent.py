"""Starts ranks on this machine under torch's elastic agent, and reports the first real failure.

The ranks meet through a file and talk over loopback, so nothing listens on the network and two runs cannot
collide. torch's own local agent opens a TCP store on every interface, and reports whichever exit it
happens to see first, which is often a rank that merely lost its peer.
"""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from . import forks, rank
from .console import expendable_console
from .liveness import Stall, StopRequest, stop_requests, watch_progress
from .network import ON_LOOPBACK

SETTLING_SECONDS = 2.0  # within which the ranks notice the same stall


@dataclass(frozen=True)
class _Job:
    function: Callable[..., Any]
    arguments: tuple
    ranks: int
    device: str
    timeout: float
    shared_memory: bool


@dataclass(frozen=True)
class _Report:
    time: float
    result: Any = None
    error: str | Stall | None = None


@expendable_console()
def _run_rank(job: _Job, environment: dict[str, str], store_path: str, parent: Connection) -> None:
    def report_stall(stall: Stall) -> None:
        """The rank stays until it is killed, or the others would report a lost peer instead."""
        parent.send(_Report(time.time(), error=stall))

    def obey_parent(stop: StopRequest) -> None:
        """All that it ever sends is the number of a stop signal. When it dies, so does the rank."""
        with suppress(EOFError, OSError):
            while True:
                stop.signal = parent.recv()
        os._exit(1)

    multiprocessing.set_start_method("fork", force=True)  # or libraries' locks get names, and leak on exit
    os.environ.clear()
    os.environ.update(environment)
    # The rank leaves from inside this block, so no stop signal can kill it. A second Ctrl-C is the parent's.
    with stop_requests(at_once=lambda: None) as stop:
        threading.Thread(target=obey_parent, args=(stop,), daemon=True).start()
        watch_progress(job.timeout, report_stall)
        try:
            store = dist.FileStore(store_path, job.ranks)
            device = rank.join(job.device, job.timeout, store, shared_memory=job.shared_memory)
            result = job.function(device, *job.arguments)
            dist.all_gather_object(
                [None] * job.ranks, None
            )  # nobody hangs up on a rank that is still talking
            parent.send(_Report(time.time(), result))
        except BaseException as error:
            parent.send(_Report(time.time(), error=rank.describe_failure(error)))
            rank.leave(1)
        rank.leave(0)


class _Alone(StaticTCPRendezvous):
    """The rendezvous of a single agent, which needs no socket."""

    def next_rendezvous(self) -> RendezvousInfo:
        return RendezvousInfo(dist.HashStore(), 0, 1, RendezvousStoreInfo("localhost", 0))


class _Agent(SimpleElasticAgent):
    def __init__(self, job: _Job, restarts: int, folder: str, stop: StopRequest) -> None:
        rendezvous = _Alone("localhost", 0, 0, 1, "megapos", 0)
        spec = WorkerSpec(
            "rank", job.ranks, rendezvous, entrypoint=_run_rank, max_restarts=restarts, monitor_interval=0.001
        )
        super().__init__(spec)
        self.job, self.folder, self.stop = job, folder, stop
        self.failure = ""
        self.processes: list[multiprocessing.Process] = []
        self.connections: list[Connection] = []
        self.reports: dict[int, _Report | None] = {}  # None for a rank that died without a word

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        if self.failure:
            print(f"{self.failure}\nRestarting from the last checkpoint.", file=sys.stderr, flush=True)
        context, size = forks.context(self.job.device), str(self.job.ranks)
        store_path = str(Path(self.folder, f"store-{self._remaining_restarts}"))
        shared = dict(os.environ, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, **ON_LOOPBACK)
        self.processes, self.connections, self.reports = [], [], {}
        for index in range(self.job.ranks):
            ours, theirs = context.Pipe()
            environment = dict(shared, RANK=str(index), LOCAL_RANK=str(index))
            process = context.Process(target=_run_rank, args=(self.job, environment, store_path, theirs))
            with forks.signals_blocked():
                process.start()
            theirs.close()
            self.processes.append(process)
            self.connections.append(ours)
        self.untold = list(self.connections)
        return {index: process.pid for index, process in enumerate(self.processes)}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        self._listen(0.1)
        if self.stop.signal:
            self._remaining_restarts = 0
            while self.untold:
                with suppress(OSError):  # it has ended already
                    self.untold.pop().send(self.stop.signal)
        if any(report is None or report.error for report in self.reports.values()):
            self.failure = self._first_failure()
            return RunResult(WorkerState.FAILED)
        return RunResult(
            WorkerState.SUCCEEDED if len(self.reports) == self.job.ranks else WorkerState.HEALTHY
        )

    def _listen(self, seconds: float) -> None:
        silent = [index for index in range(self.job.ranks) if index not in self.reports]
        # A child of a killed rank may keep its connection open, so the process is watched as well.
        wait([end for i in silent for end in (self.connections[i], self.processes[i].sentinel)], seconds)
        for index in silent:
            alive = self.processes[index].is_alive()
            try:
                if self.connections[index].poll():
                    self.reports[index] = self.connections[index].recv()
                elif not alive:
                    self.reports[index] = None
            except (EOFError, ConnectionResetError):
                self.reports[index] = None

    def _first_failure(self) -> str:
        """A rank that died silently comes before those that raised."""
        self._listen(0)
        if dead := [index for index, report in self.reports.items() if report is None]:
            self.processes[dead[0]].join(5)
            code = self.processes[dead[0]].exitcode or 0
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            return f"rank {dead[0]} {how}" + ", perhaps for want of memory" * (code == -signal.SIGKILL)
        _, index, error = min(
            (report.time, i, report.error) for i, report in self.reports.items() if report and report.error
        )
        if isinstance(error, Stall):
            return self._stalled_rank()
        if error.startswith("FloatingPointError"):  # the same steps would diverge again
            self._remaining_restarts = 0
        if error.startswith(("ValueError", "OSError", "FloatingPointError", "megapos.")):
            error = error.partition("\nTraceback")[0].partition(": ")[2]  # these say all there is to know
        return f"rank {index} failed: {error.rstrip()}"

    def _stalled_rank(self) -> str:
        """One stalled rank soon holds up all. It is the one that waits for nobody, or cannot even report."""
        deadline = time.monotonic() + SETTLING_SECONDS
        while len(self.reports) < self.job.ranks and time.monotonic() < deadline:
            self._listen(0.1)
        stalls = {i: r.error for i, r in sorted(self.reports.items()) if r and isinstance(r.error, Stall)}
        busy = [index for index, stall in stalls.items() if not stall.is_waiting]
        silent = [index for index in range(self.job.ranks) if index not in self.reports]
        suspects = busy or silent or list(stalls)
        stack = f"\n{stalls[suspects[0]].stack.rstrip()}" if suspects[0] in stalls else ""
        return (
            f"rank {' or '.join(map(str, suspects))} stalled, with no progress in launch.timeout="
            f"{self.job.timeout:g} s; raise that if a step or a save can take longer{stack}"
        )

    def _record_worker_events(self, result: RunResult) -> None:
        """There is no event log to write to."""

    def _stop_workers(self, worker_group: WorkerGroup, *_: Any) -> None:
        self._shutdown()

    def _shutdown(self, *_: Any, **__: Any) -> None:
        for process in self.processes:
            try:
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    member.kill()
            except psutil.NoSuchProcess:
                process.kill()
        for process in self.processes:
            process.join()
        self.processes = []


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
) -> Any:
    """Call `function(device, *arguments)` on each of `ranks` joined ranks, and return rank 0's result.

    A failure raises `ChildProcessError`, after `restarts` new tries. A signal noted in `stop` is passed on
    to the ranks. No rank outlives this call or this process. With `shared_memory=False`, CPU
    ranks use gloo alone.
    """
    logging.getLogger("torch.distributed.elastic").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="megapos-") as folder:
        job = _Job(function, arguments, ranks, device, timeout, shared_memory)
        agent = _Agent(job, restarts, folder, stop or StopRequest())
        result = agent.run()
    if result.is_failed():
        raise ChildProcessError(agent.failure)
    return getattr(agent.reports[0], "result", None)
