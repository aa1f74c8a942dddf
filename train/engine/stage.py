"""The module that DeepSpeed runs: a rank's part of the model, from a batch to a loss."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megapos.data.batch import IGNORE, Batch
from megapos.layers.init import derive_seed
from megapos.models.transformer import Transformer

from ..launch.liveness import note_progress
from .description import DTYPES
from .gatherer import Gatherer
from .hooks import after_backward, on_backward
from .update import Update


class Stage(nn.Module):
    """Runs the next of `batches`. Every stage reads the data, so only hidden states pass between them."""

    model: nn.Module

    def __init__(self, model: nn.Module, update: Update, gatherer: Gatherer | None) -> None:
        super().__init__()
        # Not a submodule, or DeepSpeed would move and broadcast its weights.
        vars(self)["model"] = model.train()
        self.update, self.gatherer = update, gatherer
        self.config, self.grid = update.config, update.grid
        self.anchor = update.anchor
        self.batches: Iterator[Batch] = iter(())

    def train(self, mode: bool = True) -> Self:
        if mode != self.training:  # a pipeline calls this in every step
            self.model.train(mode)
        return super().train(mode)

    def forward(self, stream: Tensor | None = None) -> Tensor:
        note_progress()
        batch = next(self.batches)
        if self.gatherer is not None and not self.gatherer.is_tried:
            self.gatherer.try_out(lambda: self._run_without_effect(batch))
        with self.gatherer.forward_pass() if self.gatherer else nullcontext():
            output = self._run(batch, stream if self.grid.stage_index else None)
        if self.grid.stage_index == self.grid.stage_count - 1:
            if self.grid.tensor.rank() == 0:
                self.update.tally += torch.stack([output.detach().double(), (batch.targets != IGNORE).sum()])
            output = output * self.update.loss_factor
        return on_backward(output, self._begin_backward, self.anchor)

    def _begin_backward(self) -> None:
        self.update.gradients.begin_pass()
        if self.gatherer is not None:
            self.gatherer.begin_backward()
            after_backward(self.gatherer.end_backward)
        after_backward(self.update.gradients.end_pass)

    @torch.no_grad()
    def _run_without_effect(self, batch: Batch) -> None:
        """Evaluation mode leaves running statistics alone."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        self._run(batch, None)
        for module, mode in modes.items():
            module.training = mode

    def _run(self, batch: Batch, stream: Tensor | None) -> Tensor:
        train = self.config.train
        if self.config.model._target_ is not None:  # its own random draws repeat on resume
            torch.manual_seed(derive_seed(train.seed, batch.first_sample))
        # Inside the module, since on CUDA the engine switches off an autocast that is around it.
        is_narrow = train.precision != "fp32"
        with torch.autocast(train.device, DTYPES[train.precision] if is_narrow else None, enabled=is_narrow):
            if isinstance(self.model, Transformer):
                return self.model.batch_loss(batch, train.seed, stream)
            options = {} if batch.document_ids is None else {"document_ids": batch.document_ids}
            logits = self.model(batch.tokens, **options)
            return F.cross_entropy(logits.flatten(0, 1).float(), batch.targets.flatten(), reduction="sum")
