"""Which samples each rank gets. A step's samples depend on its number alone."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain

import torch
from torch.profiler import record_function

from megapos.data.batch import Batch
from megapos.data.prefetch import prefetch
from megapos.parallel.grid import Grid
from megapos.tasks.task import TaskData

from ..engine.engine import Engine
from ..settings.config import Config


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
    """`val_loss` and the model's other metrics over the whole split.

    Ranks take turns at the full micro-batches, and then the first rank takes the samples that are left. No
    batch is padded, since a model's own loss might count the padding. A rank with nothing to do must still
    take part in the collectives, so it repeats the first batch of the round, which does not count.
    """
    size, group = engine.config.train.micro_batch, engine.grid.data
    full, rest = divmod(data.validation_samples, size)

    def one_round(firsts: range, samples: int) -> tuple[int, Iterator[tuple[Batch, bool]]]:
        own, turns = firsts[group.rank() :: group.size()], math.ceil(len(firsts) / group.size())
        read = ([data.validation_batch(first, samples)] for first in [*own, firsts[0]][:turns])
        batches = chain.from_iterable(prefetch(read, engine.device, data.reads_in_thread))
        return turns, ((batch, turn < len(own)) for turn, batch in enumerate(batches))

    rounds = [one_round(range(0, full * size, size), size)] if full else []
    if rest:
        rounds.append(one_round(range(full * size, full * size + 1), rest))
    return {f"val_{name}": value for name, value in engine.evaluate(rounds).items()}
