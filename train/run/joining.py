"""One training job, as one of the ranks that an outside launcher has started."""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ..launch import rank
from ..launch.in_process import borrowed_device
from ..launch.liveness import Stall, StopRequest, stop_requests, watch_progress
from ..settings import hardware
from ..settings.config import Config
from .job import train_rank
from .outcome import already_done, conclude, result_of
from .preparation import Job, prepared
from .result import Result
from .resume import joining_settings


def join_job(command: Config, stated: Collection[str] = (), owns_process: bool = False) -> Result:
    """Join the other ranks and train. Rank 0's config is everyone's.

    Args:
        owns_process: the process ends with the job. A failure then ends it at once, with a message that
            names the rank, where it would otherwise be raised.
    """
    is_first = int(os.environ["RANK"]) == 0
    device_name, timeout = joining_settings(command, stated)
    # A rank may see its own GPU alone. That there is one for each rank is checked as they join.
    device_type = hardware.choose_device(device_name, ranks=1)
    borrowed = nullcontext() if owns_process else borrowed_device(device_type)
    with borrowed, _joined(device_type, timeout) as device, ExitStack() as stack:

        def heed_signals() -> StopRequest:
            if owns_process:
                return stack.enter_context(stop_requests(at_once=lambda: os._exit(130), until_exit=True))
            return stack.enter_context(stop_requests())

        if is_first:
            try:
                job = stack.enter_context(prepared(command, stated, launched=dist.get_world_size()))
            except Exception as error:
                heed_signals()  # or the launcher could end this rank before it has said why
                _share(str(error), timeout)
                raise
            stop = heed_signals()
            _share(job, timeout)
        else:
            job = _receive_job(timeout, owns_process)
            stop = heed_signals()
        if job.finished:
            return result_of(job, already_done(job.config, job.finished, quiet=not is_first))

        with watch_progress(job.config.launch.timeout, _fail):
            try:
                outcome = train_rank(device, job)
            except Exception as error:
                if owns_process:
                    _fail(rank.describe_failure(error))
                raise
            if is_first:
                conclude(job, outcome)
            # Wait for rank 0, which the launcher would end once another rank exits with a signal's code.
            last_signal = torch.tensor(stop.signal)
            dist.all_reduce(last_signal, dist.ReduceOp.MAX)
    if not owns_process:  # a signal that was too late to stop the run must still stop the program
        outcome = replace(outcome, stop_signal=outcome.stop_signal or int(last_signal))
    return result_of(job, outcome)


@contextmanager
def _joined(device_type: str, timeout: float) -> Iterator[torch.device]:
    """A process group that the calling program has made is used, and stays."""
    if dist.is_initialized():
        needed = {"gloo", "nccl"} if device_type == "cuda" else {"gloo"}
        if not all(name in dist.get_backend_config() for name in needed):
            raise ValueError(
                f"this program's process group has {dist.get_backend_config()}, and training needs "
                f"{' and '.join(sorted(needed))}; make it with backend='cpu:gloo,cuda:nccl'"
            )
        yield rank.take_device(device_type)
        return
    device = rank.join(device_type, timeout)
    try:
        yield device
    finally:
        dist.destroy_process_group()


def _receive_job(timeout: float, owns_process: bool) -> Job:
    job_or_refusal = _share(None, timeout)
    if isinstance(job_or_refusal, Job):
        return job_or_refusal
    if owns_process:
        sys.exit(1)  # rank 0 says why
    raise ValueError(job_or_refusal)


def _share(value: Any, timeout: float) -> Any:
    """Rank 0's value."""
    shared = [value]
    late = f"rank 0 took more than launch.timeout={timeout:g} s to open the data and the model"
    with rank.time_limit(timeout, f"{late}; raise that, or tokenize first with `megapos prepare`"):
        dist.broadcast_object_list(shared, device=torch.device("cpu"))
    return shared[0]


def _fail(error: str | Stall) -> NoReturn:
    print(f"error: rank {os.environ['RANK']} failed: {error}", file=sys.stderr)
    rank.leave(1)
