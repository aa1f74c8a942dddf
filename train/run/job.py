"""One training job, from a composed config to its validation loss, under our launcher or another's."""

import errno
import os
import sys
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from ..launch import rank
from ..launch.agent import launch
from ..launch.liveness import Stall, stop_requests, watch_progress
from ..settings import hardware
from ..settings.config import Config
from .outcome import Outcome, already_done, conclude
from .preparation import Job, prepared
from .resume import joining_settings


def run_job(command: Config, stated: Collection[str] = ()) -> float | None:
    """Start ranks here and train. A run that a signal stops early exits the process, as the signal would.

    `stated` has the keys of `command` that the user wrote. A run that is resumed takes only those from it.
    """
    with prepared(command, stated) as job:
        if job.finished:
            return already_done(job.config, job.finished).val_loss
        config = job.config
        options: dict[str, Any] = {"device": config.train.device, **vars(config.launch)}
        with stop_requests(at_once=lambda: sys.exit(130)) as stop:
            outcome = launch(_train, (job,), ranks=config.parallel.ranks, stop=stop, **options)
            outcome = replace(outcome, stop_signal=stop.signal or outcome.stop_signal)
            conclude(job, outcome)
    return _result(outcome)


def join_job(command: Config, stated: Collection[str] = ()) -> float | None:
    """Be one of the ranks that an outside launcher has started. Rank 0's config is everyone's."""
    index, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def fail(error: str | Stall) -> None:
        print(f"error: rank {index} failed: {error}", file=sys.stderr)
        rank.leave(1)

    # A rank may see its own GPU alone. That there is one for each rank is checked as they join.
    device_name, timeout = joining_settings(command, stated)
    device = rank.join(hardware.choose_device(device_name, ranks=1), timeout)
    with ExitStack() as stack:
        shared: list[Any] = [None]
        try:
            if index == 0:
                shared = [stack.enter_context(prepared(command, stated, launched=size))]
        finally:
            late = f"rank 0 took more than launch.timeout={timeout:g} s to open the data and the model"
            with rank.time_limit(timeout, f"{late}; raise that, or tokenize first with `megapos prepare`"):
                dist.broadcast_object_list(shared, device=torch.device("cpu"))
        if (job := shared[0]) is None:
            sys.exit(1)  # rank 0 says why
        stack.enter_context(stop_requests(at_once=lambda: os._exit(130), until_exit=True))
        if job.finished:
            outcome = already_done(job.config, job.finished, quiet=index > 0)
        else:
            watch_progress(job.config.launch.timeout, fail)
            try:
                outcome = _train(device, job)
            except Exception as error:
                fail(rank.describe_failure(error))
            if index == 0:
                conclude(job, outcome)
            # Wait for rank 0, which the launcher would end once another rank exits with a signal's code.
            dist.all_reduce(torch.zeros(()))
    dist.destroy_process_group()
    return _result(outcome)


def _train(device: torch.device, job: Job) -> Outcome:
    from .loop import train  # it imports DeepSpeed, which must first be told the device

    try:
        return train(device, job)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(
            f"there is no room left in {job.config.run_dir}; free some, and run the same command again"
        ) from error


def _result(outcome: Outcome) -> float | None:
    if outcome.stop_signal:
        sys.exit(128 + outcome.stop_signal)
    return outcome.val_loss
