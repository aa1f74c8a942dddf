"""The training loop that every rank runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megapos.checkpoint import Checkpoint
from megapos.parallel.grid import Grid

from ..engine.engine import Engine
from ..launch.liveness import stop_requests
from ..settings.config import Config
from ..storage.run_folder import RunFolder
from ..storage.saver import Saver
from . import feed
from .outcome import Outcome
from .progress import Progress
from .report import Report, header
from .resolve import open_data
from .stopping import StopVote


def train(device: torch.device, config: Config) -> Outcome:
    """Train a resolved config from its newest good checkpoint, or from the start."""
    run, first_rank = RunFolder(str(config.run_dir)), dist.get_rank() == 0
    _, data = open_data(config)
    checkpoint, problems = run.newest_checkpoint(shared_damage)
    engine = start_engine(config, device, checkpoint)
    saver = Saver(run, config.checkpoint.keep, config.launch.timeout)
    progress = Progress(engine, checkpoint)
    step, val_loss, stop_signal = progress.step, progress.val_loss, 0
    steps = range(step + 1, config.last_step + 1)
    if first_rank:
        run.rewind(step)

    with (
        stop_requests() as request,
        Report(config, device, step, first_rank) as report,
        _profiler(config, run.path / "profile") as mark_step,
    ):
        vote = StopVote(request)
        report.say(header(config, engine.parameter_count))
        for line in _resume_notes(config, checkpoint, problems):
            report.say(line)
        for step, batches in zip(
            steps, feed.training_batches(data, config, engine.grid, device, steps), strict=True
        ):
            progress.pending.append(engine.train_step(step, batches))
            report.advance(step)
            mark_step()
            saver.check()

            is_last, val_loss = step == config.last_step, None
            logs = is_last or _due(step, config.train.log_every)
            stop_signal = 0 if is_last else vote.after_step(is_due=logs)
            saving = is_last or stop_signal or _due(step, config.checkpoint.every)
            if logs:
                report.training(step, progress.measure(report))
            if is_last or _due(step, config.train.eval_every):
                val_loss = feed.validate(engine, data)
                report.validation(step, val_loss)
            if saving:
                record = {
                    "config": asdict(config),
                    "data": data.identity,
                    **progress.record(report, val_loss),
                }
                report.sync()
                saver.save(step, engine.full_tensors(), record)
            if stop_signal:
                break
        saver.wait()
    return Outcome(step, val_loss, stop_signal)


def start_engine(config: Config, device: torch.device, checkpoint: Checkpoint | None = None) -> Engine:
    parallel = config.parallel
    grid = Grid(parallel.tensor, parallel.pipeline, timeout=timedelta(seconds=config.launch.timeout))
    if checkpoint is not None:
        engine = Engine(config, grid, device, checkpoint.tensors("model"))
        engine.load_optimizer(checkpoint.tensors("optimizer"))
        return engine
    if config.model.init_from is None:
        return Engine(config, grid, device)
    from megapos.models.pretrained import open_source

    return Engine(config, grid, device, open_source(config.model.init_from).tensors())


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def shared_damage(checkpoint: Checkpoint) -> list[str]:
    """The ranks share the reading, and all reach the same verdict."""
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, checkpoint.damage(slice(dist.get_rank(), None, len(found))))
    return [problem for problems in found for problem in problems]


def _resume_notes(config: Config, checkpoint: Checkpoint | None, problems: list[str]) -> Iterator[str]:
    yield from (f"Damaged checkpoint: {problem}" for problem in problems)
    if checkpoint is None:
        return
    yield f"Resuming from step {checkpoint.step}"
    saved = checkpoint.manifest["config"]
    if (before := saved["train"]["steps"]) != config.train.steps:
        yield f"train.steps was {before}; the rate now follows the schedule of {config.train.steps} steps"
    for key, value in asdict(config.optim).items():
        if saved["optim"].get(key, value) != value:
            yield f"optim.{key} was {saved['optim'][key]} and is now {value}"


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
