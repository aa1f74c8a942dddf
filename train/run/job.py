"""One training job, from a composed config to its validation loss, under our launcher or another's."""

import errno
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..launch import rank
from ..launch.agent import launch
from ..launch.liveness import stop_requests, watch_progress
from ..settings import hardware
from ..settings.config import Config
from ..storage.run_folder import RunFolder, check_same_experiment, new_name
from .outcome import Outcome, conclude
from .resolve import open_data, resolve


def run_job(config: Config, stated: Collection[str] = (), command: Sequence[str] = ()) -> float | None:
    """Start ranks here and train. A run that a signal stops early exits the process, as the signal would."""
    with _prepared(config, stated, launched=0) as (config, outcome):
        if outcome is None:
            options: dict[str, Any] = {"device": config.train.device, **vars(config.launch)}
            with stop_requests(at_once=lambda: sys.exit(130)) as stop:
                outcome = launch(_train, (config,), ranks=config.parallel.ranks, stop=stop, **options)
            outcome = replace(outcome, stop_signal=stop.signal or outcome.stop_signal)
            conclude(config, outcome, command)
    return _result(outcome)


def join_job(config: Config, stated: Collection[str] = (), command: Sequence[str] = ()) -> float | None:
    """Be one of the ranks that an outside launcher has started. Rank 0's config is everyone's."""
    index, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def fail(error: str) -> None:
        print(f"error: rank {index} failed: {error}", file=sys.stderr)
        rank.leave(1)

    # A rank may see its own GPU alone. That there is one for each rank is checked as they join.
    device_type = hardware.choose_device(config.train.device, ranks=1)
    device = rank.join(device_type, config.launch.timeout)
    with ExitStack() as stack:
        shared: list[Any] = [None]
        try:
            if index == 0:
                shared = [stack.enter_context(_prepared(config, stated, launched=size))]
        finally:
            dist.broadcast_object_list(shared, device=torch.device("cpu"))
        if shared[0] is None:
            sys.exit(1)  # rank 0 says why
        config, outcome = shared[0]
        if outcome is None:
            watch_progress(config.launch.timeout, fail)
            try:
                outcome = _train(device, config)
            except Exception as error:
                fail(rank.describe_failure(error))
            if index == 0:
                conclude(config, outcome, command)
            # Wait for rank 0, which the launcher would end once another rank exits with a signal's code.
            dist.all_reduce(torch.zeros(()))
    dist.destroy_process_group()
    return _result(outcome)


def _train(device: torch.device, config: Config) -> Outcome:
    from .loop import train  # it imports DeepSpeed, which must first be told the device

    try:
        return train(device, config)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(
            f"there is no room left in {config.run_dir}; free some, and run the same command again"
        ) from error


def _result(outcome: Outcome) -> float | None:
    if outcome.stop_signal:
        sys.exit(128 + outcome.stop_signal)
    return outcome.val_loss


@contextmanager
def _prepared(
    config: Config, stated: Collection[str], launched: int
) -> Iterator[tuple[Config, Outcome | None]]:
    """Check all that needs no ranks, and hold the run's folder. Only a finished run has an outcome."""
    config = resolve(
        replace(config, run_dir=str(Path(config.run_dir or new_name()).expanduser())), stated, launched
    )
    tokenizer, data = open_data(config)
    run = RunFolder(str(config.run_dir))
    with run.claimed():
        # Reading every byte is left to the ranks, unless there will be none.
        checkpoint, _ = run.newest_checkpoint(
            lambda found: found.damage() if found.step >= config.last_step else []
        )
        if checkpoint is not None:
            check_same_experiment(checkpoint, config, data.identity)
        if checkpoint is not None and checkpoint.step >= config.last_step:
            state = "is finished" if checkpoint.step >= config.train.steps else "has reached train.stop_at"
            print(f"The run in {run.path} {state} at step {checkpoint.step}; nothing was changed.")
            yield config, Outcome(checkpoint.step, checkpoint.manifest["val_loss"])
        else:
            run.describe(config, tokenizer, resumed=checkpoint is not None)
            yield config, None
