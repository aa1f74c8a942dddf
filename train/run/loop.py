"""The training loop that every rank runs."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megapos.checkpoint import Checkpoint, Manifest
from megapos.data.batch import Batch
from megapos.tasks.task import TaskData

from ..engine.engine import Engine
from ..launch.liveness import stop_requests
from ..settings.config import Config
from ..storage.run_folder import RunFolder
from ..storage.saver import Saver
from . import feed, health
from .callbacks import Callbacks
from .opening import open_data
from .outcome import Outcome, resume_command
from .preparation import Job
from .progress import DivergedError, Progress
from .report import Report, header
from .resume import resume_notes
from .start import record_base, start_engine
from .stopping import StopVote


def train(device: torch.device, job: Job) -> Outcome:
    """Train from the newest good checkpoint, or from the start."""
    config, first_rank = job.config, dist.get_rank() == 0
    run = RunFolder(str(config.run_dir))
    data = _checked_data(job)
    checkpoint, problems = run.newest_checkpoint(shared_damage)
    engine = start_engine(config, device, checkpoint)
    base = record_base(engine, checkpoint)
    progress = Progress(engine, data, checkpoint)
    if first_rank:
        run.rewind(progress.step)
    saver = Saver(run, config.checkpoint.keep)

    with (
        closing(engine),
        stop_requests() as request,
        Report(job, device, progress.step, first_rank) as report,
    ):
        report.say(header(config, engine.parameter_count))
        damaged = [f"Damaged checkpoint: {problem}" for problem in problems]
        for line in [
            *job.notes,
            *engine.notes,
            *damaged,
            *(resume_notes(checkpoint, config) if checkpoint else ()),
        ]:
            report.say(line)
        callbacks = Callbacks(config, report, checkpoint)
        training = Training(job, engine, data, progress, report, saver, callbacks, base)
        callbacks.notify("on_start", progress.step)
        try:
            with closing(saver):
                if checkpoint is not None and checkpoint.step >= config.last_step:  # only at a restart
                    outcome = Outcome(checkpoint.step, checkpoint.manifest.val_loss)
                else:
                    outcome = training.run_steps(StopVote(request))
        except DivergedError as error:
            message = health.retreat(error, config, progress, checkpoint)
            report.log(message)
            raise FloatingPointError(message) from None
        callbacks.notify("on_end", outcome.step)
        return outcome


@dataclass
class Training:
    """The steps of a run, and what follows each. All ranks take the same branches."""

    job: Job
    engine: Engine
    data: TaskData
    progress: Progress
    report: Report
    saver: Saver
    callbacks: Callbacks
    base: dict[str, Any] | None

    def run_steps(self, vote: StopVote) -> Outcome:
        config, callbacks = self.job.config, self.callbacks
        steps = range(self.progress.step + 1, config.last_step + 1)
        batches = feed.training_batches(self.data, config, self.engine.grid, self.engine.device, steps)
        with closing(batches), _profiler(config, self.saver.run.path / "profile") as mark_step:
            for step in steps:
                self._train(step, next(batches))
                mark_step()

                is_last = step == config.last_step or callbacks.stopping
                logs = is_last or _due(step, config.train.log_every)
                stop_signal = 0 if is_last else vote.after_step(is_due=logs)
                if logs:
                    self._log(step)

                val_loss = None
                if is_last or _due(step, config.train.eval_every):
                    val_loss = self._validate(step)

                is_leaving = is_last or stop_signal > 0 or callbacks.stopping
                if is_leaving or _due(step, config.checkpoint.every):
                    self._save(step, val_loss, is_leaving)

                if is_leaving or callbacks.stopping:
                    break
        if callbacks.stopping and val_loss is None:  # it was the checkpoint that made a callback stop
            val_loss = self._validate(step)
        if val_loss is not None and not self.progress.failed_in_a_row:
            self.saver.vouch_until(step)  # no later step will show that these weights are healthy
        return Outcome(step, val_loss, stop_signal)

    def _train(self, step: int, batches: list[Batch]) -> None:
        """The host does not wait for the device, unless a callback wants the step's metrics."""
        self.progress.pending.append(self.engine.train_step(step, batches))
        self.report.advance(step)
        self.saver.check()
        if self.callbacks.listen_to("on_step"):
            self._wait_for_steps()
            self.callbacks.notify("on_step", step, self.progress.last_step_metrics())

    def _log(self, step: int) -> None:
        self._wait_for_steps()
        self.report.training(step, self.progress.measure())

    def _validate(self, step: int) -> float:
        self._wait_for_steps()
        metrics = feed.validate(self.engine, self.data)
        self.report.validation(step, metrics)
        health.require_finite(metrics["val_loss"], step)
        self.callbacks.notify("on_validation", step, metrics)
        return metrics["val_loss"]

    def _save(self, step: int, val_loss: float | None, is_leaving: bool) -> None:
        """The files are written while training goes on, unless a callback wants the checkpoint."""
        self._wait_for_steps()
        if not health.is_worth_saving(self.progress, self.data, val_loss, is_leaving):
            return
        self.report.sync()
        manifest = Manifest(
            step=step,
            config=asdict(self.job.config),
            data=self.job.data,
            directory=str(Path.cwd()),
            val_loss=val_loss,
            skipped_steps=self.progress.skipped,
            seconds=self.progress.seconds_so_far(),
            callbacks=self.callbacks.states(),
            base=self.base,
        )
        self.saver.save(manifest, self.engine.full_tensors())
        if self.callbacks.listen_to("on_checkpoint"):
            self.saver.wait()
            self.callbacks.notify("on_checkpoint", step, self.saver.run.checkpoint_folder(step))

    def _wait_for_steps(self) -> None:
        """Learn how the steps so far went. Old checkpoints may go once a newer one has proved healthy."""
        self.progress.read(self.report)
        self.saver.vouch_until(self.progress.healthy_until)


def _checked_data(job: Job) -> TaskData:
    """The files may have changed since the job was prepared: before a restart, or on another node."""
    _, data = open_data(job.config, job.tokenizer)
    if differences := data.differences(job.data):
        raise ValueError(
            f"the data changed after the run had started: {'; '.join(differences)}. Put the earlier files "
            f"back, and go on with `{resume_command(job.config)}`"
        )
    return data


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def shared_damage(checkpoint: Checkpoint) -> list[str]:
    """The ranks share the reading, and all reach the same verdict."""
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, checkpoint.damage(slice(dist.get_rank(), None, len(found))))
    return [problem for problems in found for problem in problems]


@contextmanager
def _profiler(config: Config, folder: Path) -> Iterator[Callable[[], None]]:
    """Yields the function that marks the end of a step."""
    if not config.log.profile:
        yield lambda: None
        return
    schedule = torch.profiler.schedule(wait=2, warmup=1, active=config.log.profile, repeat=1)
    write = torch.profiler.tensorboard_trace_handler(str(folder), f"rank{dist.get_rank()}")
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True) as profiler:
        yield profiler.step
