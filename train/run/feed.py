"""Which samples each rank gets. A step's samples depend on its number alone."""

from collections.abc import Generator
from itertools import chain

import torch

from megapos.data.batch import Batch
from megapos.data.dataset import Dataset
from megapos.data.prefetch import prefetch
from megapos.parallel.grid import Grid

from ..engine.engine import Engine
from ..settings.config import Config


def training_batches(
    data: Dataset, config: Config, grid: Grid, device: torch.device, steps: range
) -> Generator[list[Batch], None, None]:
    """This rank's micro-batches for each of the steps."""
    size, count = config.train.micro_batch, config.micro_batches

    def read(step: int) -> list[Batch]:
        first = (step - 1) * config.train.global_batch + grid.data.rank() * count * size
        return [data.train_batch(first + index * size, size) for index in range(count)]

    return prefetch(map(read, steps), device)


def validate(engine: Engine, data: Dataset) -> float:
    """The loss over the whole split. Ranks take turns, and one that runs out gets padding."""
    size, group = engine.config.train.micro_batch, engine.grid.data
    firsts = range(0, data.validation_samples, size * group.size())
    own = ([data.validation_batch(first + group.rank() * size, size)] for first in firsts)
    return engine.evaluate(chain.from_iterable(prefetch(own, engine.device)), len(firsts))
