"""Which samples each rank gets. A step's samples depend on its number alone."""

from collections.abc import Generator
from contextlib import closing

import torch
from torch.profiler import record_function

from megapos.data.batch import Batch
from megapos.data.prefetch import prefetch
from megapos.parallel.grid import Grid
from megapos.tasks.registry import task_for
from megapos.tasks.task import TaskData

from ..engine.engine import Engine
from ..settings.config import Config
from .validation import validation_rounds


def training_batches(
    data: TaskData, config: Config, grid: Grid, device: torch.device, steps: range
) -> Generator[list[Batch], None, None]:
    """This rank's micro-batches for each of the steps."""
    size, count = config.train.micro_batch, config.micro_batches

    def read(step: int) -> list[Batch]:
        first = (step - 1) * config.train.global_batch + grid.data.rank() * count * size
        return [data.train_batch(first + index * size, size) for index in range(count)]

    with closing(prefetch(map(read, steps), device, data.reads_in_thread)) as ready:
        for _ in steps:
            with record_function("data"):
                batches = next(ready)
            yield batches


def validate(engine: Engine, data: TaskData) -> dict[str, float]:
    """`val_loss` and the model's other metrics over the whole split."""
    size, group = engine.config.train.micro_batch, engine.grid.data
    rounds = validation_rounds(
        data.validation_batch, data.validation_samples, size, group, engine.device, data.reads_in_thread
    )
    metrics = task_for(engine.config.task, engine.config.model).validation_metrics(engine.evaluate(rounds))
    return {f"val_{name}": value for name, value in metrics.items()}
