"""The training loop that every rank runs."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megapos.checkpoint import Checkpoint
from megapos.data.dataset import Dataset
from megapos.data.resume import data_differences
from megapos.parallel.grid import Grid

from ..engine.engine import Engine
from ..launch.liveness import NEVER, stop_requests
from ..settings.config import Config
from ..storage.run_folder import RunFolder
from ..storage.saver import Saver
from . import feed, health
from .opening import open_data
from .outcome import Outcome, resume_command
from .preparation import Job
from .progress import DivergedError, Progress
from .report import Report, header
from .resume import resume_notes
from .stopping import StopVote


def train(device: torch.device, job: Job) -> Outcome:
    """Train from the newest good checkpoint, or from the start."""
    config, first_rank = job.config, dist.get_rank() == 0
    run = RunFolder(str(config.run_dir))
    data = _checked_data(job)
    checkpoint, problems = run.newest_checkpoint(shared_damage)
    engine = start_engine(config, device, checkpoint)
    progress = Progress(engine, checkpoint)
    if first_rank:
        run.rewind(progress.step)
    saver = Saver(run, config.checkpoint.keep)

    with stop_requests() as request, Report(job, device, progress.step, first_rank) as report:
        report.say(header(config, engine.parameter_count))
        damaged = [f"Damaged checkpoint: {problem}" for problem in problems]
        for line in [
            *job.notes,
            *engine.notes,
            *damaged,
            *(resume_notes(checkpoint, config) if checkpoint else ()),
        ]:
            report.say(line)
        try:
            with closing(saver):
                return _run_steps(job, engine, data, progress, report, saver, StopVote(request))
        except DivergedError as error:
            message = health.retreat(error, config, progress, checkpoint)
            report.log(message)
            raise FloatingPointError(message) from None


def _run_steps(
    job: Job, engine: Engine, data: Dataset, progress: Progress, report: Report, saver: Saver, vote: StopVote
) -> Outcome:
    config = job.config
    record = {"config": asdict(config), "data": job.data, "directory": str(Path.cwd())}
    step, val_loss, stop_signal = progress.step, progress.val_loss, 0
    steps = range(step + 1, config.last_step + 1)
    with _profiler(config, saver.run.path / "profile") as mark_step:
        for step, batches in zip(
            steps, feed.training_batches(data, config, engine.grid, engine.device, steps), strict=True
        ):
            progress.pending.append(engine.train_step(step, batches))
            report.advance(step)
            mark_step()
            saver.check()

            is_last, val_loss = step == config.last_step, None
            logs = is_last or _due(step, config.train.log_every)
            validates = is_last or _due(step, config.train.eval_every)
            stop_signal = 0 if is_last else vote.after_step(is_due=logs)
            is_leaving = is_last or stop_signal > 0
            saves = is_leaving or _due(step, config.checkpoint.every)
            if logs or validates or saves:
                progress.read(report)
                saver.vouch_until(progress.healthy_until)
            if logs:
                report.training(step, progress.measure())
            if validates:
                measured = feed.validate(engine, data)
                val_loss = measured["val_loss"]
                report.validation(step, measured)
                health.require_finite(val_loss, step)
            if saves and health.is_worth_saving(progress, data, val_loss, is_leaving):
                report.sync()
                saver.save(step, engine.full_tensors(), record | progress.record(val_loss))
            if stop_signal:
                break
    if val_loss is not None and not progress.failed_in_a_row:  # no later step will vouch for the last one
        saver.vouch_until(step)
    return Outcome(step, val_loss, stop_signal)


def _checked_data(job: Job) -> Dataset:
    """The files may have changed since the job was prepared: before a restart, or on another node."""
    _, data = open_data(job.config, job.tokenizer)
    if differences := data_differences(job.data, data):
        raise ValueError(
            f"the data changed after the run had started: {'; '.join(differences)}. Put the earlier files "
            f"back, and go on with `{resume_command(job.config)}`"
        )
    return data


def start_engine(config: Config, device: torch.device, checkpoint: Checkpoint | None = None) -> Engine:
    grid = Grid(config.parallel.tensor, config.parallel.pipeline, timeout=NEVER)
    if checkpoint is not None:
        return Engine(config, grid, device, checkpoint.tensors("model"), checkpoint.tensors("optimizer"))
    if config.model.init_from is None:
        return Engine(config, grid, device)
    from megapos.models.pretrained import open_source

    return Engine(config, grid, device, open_source(config.model.init_from).tensors_for(config.model))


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
