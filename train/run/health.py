"""Keeps a run that diverges from losing its last healthy checkpoint.

Weights are known to be healthy once the next step has had a finite loss and gradient with them. A checkpoint
is written before that is known. So the saver holds on to an older one until then, and a run that diverges
sets aside the checkpoints that no step has vouched for.
"""

import math
from contextlib import suppress

import torch.distributed as dist

from megapos.checkpoint import Checkpoint, DamagedError
from megapos.tasks.task import TaskData

from ..settings import hardware
from ..settings.config import Config
from ..storage.run_folder import RunFolder
from . import feed
from .outcome import resume_command
from .progress import DivergedError, Progress
from .resolve import usual_learning_rate

# fp16 skips a few steps in a row while it finds its loss scale. A run that skips this many is stuck.
STUCK_STEPS = 10


def require_finite(val_loss: float, step: int) -> None:
    if not math.isfinite(val_loss):
        raise DivergedError(f"the validation loss is {val_loss} after step {step}")


def is_worth_saving(progress: Progress, data: TaskData, val_loss: float | None, is_leaving: bool) -> bool:
    """False while the run is stuck but may yet recover. Raises `DivergedError` if it cannot recover."""
    if not progress.engine.has_finite_weights():
        raise DivergedError(f"the weights are not finite after step {progress.step}")
    if progress.failed_in_a_row and val_loss is None:
        # The last batch or the loss scale may be to blame. Validation shows whether the weights are.
        require_finite(feed.validate(progress.engine, data)["val_loss"], progress.step)
    if progress.engine.update.loss_scale < 1:  # it halves at each overflow, and gradients now round to zero
        raise DivergedError(
            f"the gradient was not finite so often that the loss scale fell below 1 by step {progress.step}"
        )
    if progress.failed_in_a_row >= STUCK_STEPS and is_leaving:
        raise DivergedError(progress.describe_failures())
    return progress.failed_in_a_row < STUCK_STEPS


def _step_before(resumed: Checkpoint, run: RunFolder, config: Config) -> int:
    """Where to go back to if no step has worked since a resume: the newest checkpoint with other weights.

    It is `resumed` itself if there is none, or if a new precision may be at fault.
    """

    def updates(checkpoint: Checkpoint) -> int:
        return checkpoint.step - checkpoint.manifest.skipped_steps

    if resumed.manifest.config["train"]["precision"] == config.train.precision:
        for step, folder in run.saved_steps().items():
            with suppress(DamagedError):
                if updates(Checkpoint.open(folder)) < updates(resumed):
                    return step
    return resumed.step


def retreat(error: DivergedError, config: Config, progress: Progress, resumed: Checkpoint | None) -> str:
    """Set the doubtful checkpoints aside, once all saves have ended. Returns what to tell the user."""
    run, last_kept = RunFolder(str(config.run_dir)), progress.healthy_until
    if resumed is not None and last_kept < resumed.step:
        last_kept = _step_before(resumed, run, config)
    start = next((step for step in run.saved_steps() if step <= last_kept), None)
    dist.barrier()
    if dist.get_rank() == 0:
        run.set_aside_after(last_kept, "diverged")
    dist.barrier()  # a rank that failed sooner would end the job before that

    learning_rate = min(config.optim.peak_lr / 10, usual_learning_rate(config))
    remedy, command = "lower optim.lr", f"{resume_command(config)} optim.lr={learning_rate:.3g}"
    if config.train.precision == "fp16":  # healthy weights may still be at the edge of its range
        remedy += ", or use train.precision=bf16 or fp32"
        command += f" train.precision={hardware.fast_precision(config.train.device)}"
    if start is None:
        way = "No healthy checkpoint was saved, so this starts again"
    elif start > progress.healthy_until:
        way = (
            f"No step has worked since step {start}, whose weights may be beyond help. This tries them again"
        )
    else:
        way = f"This goes on from step {start}, the last healthy checkpoint"
    return f"{error}; {remedy}. {way}:\n{command}"
