"""The module that DeepSpeed runs: a rank's part of the model, from a batch to a loss."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import Tensor, nn

from megapos.data.batch import IGNORE, Batch
from megapos.layers.init import derive_seed
from megapos.models.transformer import Transformer
from megapos.parallel.grid import Grid

from ..launch.liveness import note_progress
from ..settings.config import Config
from .update import Update

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Stage(nn.Module):
    """Runs the next of `batches`. Every stage reads the data, so only hidden states pass between them."""

    def __init__(self, model: nn.Module, config: Config, grid: Grid, update: Update) -> None:
        super().__init__()
        self.model, self.config, self.grid, self.update = model, config, grid, update
        self.batches: Iterator[Batch] = iter(())

    def forward(self, stream: Tensor | None = None) -> Tensor:
        note_progress()
        batch, train = next(self.batches), self.config.train
        # Inside the module, since on CUDA the engine switches off an autocast that is around it.
        with torch.autocast(train.device, DTYPES.get(train.precision), enabled=train.precision != "fp32"):
            output = self._run(batch, stream if self.grid.stage_index else None)
        if self.grid.stage_index < self.grid.stage_count - 1:
            return output
        if self.grid.tensor.rank() == 0:
            self.update.tally += torch.stack([output.detach().double(), (batch.targets != IGNORE).sum()])
        return output * self.update.loss_factor

    def _run(self, batch: Batch, stream: Tensor | None) -> Tensor:
        seed = self.config.train.seed
        if self.config.model._target_ is not None:  # its own random draws repeat on resume
            torch.manual_seed(derive_seed(seed, batch.first_sample))
        if isinstance(self.model, Transformer):
            return self.model.batch_loss(batch, seed, stream)
        options = {} if batch.document_ids is None else {"document_ids": batch.document_ids}
        logits = self.model(batch.tokens, **options)
        return F.cross_entropy(logits.flatten(0, 1).float(), batch.targets.flatten(), reduction="sum")


class Pipeline(PipelineModule):
    """A `Stage` as DeepSpeed's pipeline takes it. The model is cut already, so there is one layer a stage."""

    def __init__(self, stage: Stage, tied: nn.Parameter | None) -> None:
        grid = stage.grid
        layers = [stage if index == grid.stage_index else nn.Identity() for index in range(grid.stage_count)]
        topology = PipeModelDataParallelTopology(grid.stage_count, grid.tensor.size(), grid.data.size())
        super().__init__(layers, topology=topology, partition_method="uniform")
        self._tied = [] if tied is None else [(tied, grid.ends)]

    def get_tied_weights_and_groups(self) -> list[tuple[nn.Parameter, Any]]:
        """The engine sums each of these gradients over its group."""
        return self._tied
