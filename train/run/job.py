"""One training job on this machine, from a composed config to its result."""

import errno
from collections.abc import Collection
from dataclasses import replace

import torch

from ..launch import in_process
from ..launch.agent import launch
from ..launch.liveness import stop_requests
from ..settings.config import Config
from ..settings.targets import defined_in_main
from .outcome import Outcome, already_done, conclude, result_of
from .preparation import Job, prepared
from .result import Result


def run_job(
    command: Config,
    stated: Collection[str] = (),
    *,
    lone_rank_here: bool = False,
    relay_output: bool = False,
    owns_process: bool = False,
) -> Result:
    """Start the ranks and train.

    Args:
        stated: the keys of `command` that the user wrote. A run that is resumed takes only those from it.
        lone_rank_here: run a layout of one rank in this process, unless it is to be restarted.
        relay_output: as for `launch`.
        owns_process: the process ends with the job, so a late stop signal need not kill it.
    """
    with prepared(command, stated) as job:
        if job.finished:
            return result_of(job, already_done(job.config, job.finished))
        config, device = job.config, job.config.train.device
        needs_supervisor = config.parallel.ranks > 1 or config.launch.restarts > 0
        with stop_requests(until_exit=owns_process) as stop:
            if lone_rank_here and not needs_supervisor and in_process.is_possible(device):
                outcome = in_process.call(train_rank, (job,), device)
            else:
                outcome = launch(
                    train_rank,
                    (job,),
                    ranks=config.parallel.ranks,
                    device=device,
                    stop=stop,
                    from_main=defined_in_main(config),
                    relay_output=relay_output,
                    **vars(config.launch),
                )
            conclude(job, outcome)
    return result_of(job, replace(outcome, stop_signal=stop.signal or outcome.stop_signal))


def train_rank(device: torch.device, job: Job) -> Outcome:
    """One rank's part in a job, once it has joined the others."""
    from .loop import train  # it imports DeepSpeed, which must first be told the device

    try:
        return train(device, job)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(
            f"there is no room left in {job.config.run_dir}; free some, and run the same command again"
        ) from error
