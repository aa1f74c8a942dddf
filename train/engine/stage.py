"""The module that DeepSpeed runs: a rank's part of the model, from a batch to a loss."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Self, cast

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from megapos.data.batch import Batch
from megapos.layers.dropout import numbered_samples
from megapos.layers.init import default_generator, derive_seed
from megapos.models.contract import Pipelined, loss_of
from megapos.models.loss import Loss, collecting

from ..launch.liveness import note_progress
from .buckets import Piece
from .description import DTYPES
from .gatherer import Gatherer
from .hooks import after_backward, on_backward, with_auxiliary
from .model import compile_blocks
from .trial import Pass, find_partial_gradients, without_effect
from .update import Update


class Stage(nn.Module):
    """Runs the next of `batches`. Every stage reads the data, so only hidden states pass between them.

    Attributes:
        batches: each with whether it counts. A rank that has run out of samples repeats another rank's.
    """

    model: nn.Module

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[Piece, nn.Parameter],
        update: Update,
        gatherer: Gatherer | None,
    ) -> None:
        super().__init__()
        # Not a submodule, or DeepSpeed would move and broadcast its weights.
        vars(self)["model"] = model.train()
        self.own_parameters, self.update, self.gatherer = parameters, update, gatherer
        self.config, self.grid = update.config, update.grid
        self.anchor = update.anchor
        self.batches: Iterator[tuple[Batch, bool]] = iter(())
        self._is_tried = False
        self._backward_label: record_function | None = None

    def train(self, mode: bool = True) -> Self:
        if mode != self.training:  # a pipeline calls this in every step
            self.model.train(mode)
        return super().train(mode)

    def forward(self, stream: Tensor | None = None) -> Tensor:
        note_progress()
        batch, counts = next(self.batches)
        run = partial(self._run, batch, stream if self.grid.stage_index else None)
        if not self._is_tried:
            self._try_out(run)
        with record_function("forward"), self._gathered_weights():
            stream, loss = run()
        if counts and self.grid.tensor.rank() == 0:
            self.update.totals.add(loss)
        return on_backward(self._to_differentiate(stream, loss), self._begin_backward, self.anchor)

    def _try_out(self, run: Pass) -> None:
        """Learn how the model uses its parameters. Only then compile it, which would hide that."""
        if self.gatherer is not None:
            for training in (False, True):
                with torch.no_grad(), without_effect(self.model, training):
                    self.gatherer.try_out(run)
        if self.grid.tensor.size() > 1:
            with torch.no_grad(), without_effect(self.model, training=True), self._gathered_weights():
                self.update.gradients.partial = find_partial_gradients(
                    run, self.own_parameters, self.grid, bool(self.config.parallel.sequence)
                )
        if self.config.train.compile:
            compile_blocks(self.model, self.config)
        self._is_tried = True

    def _gathered_weights(self) -> AbstractContextManager:
        return self.gatherer.forward_pass() if self.gatherer else nullcontext()

    def _run(self, batch: Batch, stream: Tensor | None) -> tuple[Tensor | None, Loss]:
        """The next stage's input, if there is one, and this stage's share of the loss."""
        train = self.config.train
        _seed_generators(derive_seed(train.seed, batch.first_sample), self.update.device)
        # Inside the module, since on CUDA the engine switches off an autocast that is around it.
        is_narrow = train.precision != "fp32"
        autocast = torch.autocast(train.device, DTYPES[train.precision] if is_narrow else None, is_narrow)
        with autocast, numbered_samples(train.seed, batch.first_sample):
            if self.grid.stage_count == 1:
                return None, loss_of(self.model, batch)
            with collecting() as additions:
                output = cast(Pipelined, self.model).run_stage(batch, stream)
        if isinstance(output, Loss):
            return None, additions.added_to(output)
        return output, additions.added_to(Loss(output.new_zeros(()), 0))

    def _to_differentiate(self, stream: Tensor | None, loss: Loss) -> Tensor:
        if stream is None:
            objective = loss.total if loss.auxiliary is None else loss.total + loss.auxiliary
            return objective * self.update.loss_factor
        if not isinstance(loss.auxiliary, Tensor) or not loss.auxiliary.requires_grad:
            return stream
        # DeepSpeed divides the last stage's loss by the number of micro-batches.
        return with_auxiliary(stream, loss.auxiliary, self.update.loss_factor / self.config.micro_batches)

    def _begin_backward(self) -> None:
        self._backward_label = record_function("backward").__enter__()
        self.update.gradients.begin_pass()
        if self.gatherer is not None:
            self.gatherer.begin_backward()
        after_backward(self._end_backward)

    def _end_backward(self) -> None:
        if self.gatherer is not None:
            self.gatherer.end_backward()
        if self._backward_label is not None:
            self._backward_label.__exit__(None, None, None)
        self.update.gradients.end_pass()


def _seed_generators(seed: int, device: torch.device) -> None:
    """So that a model's own random draws repeat on resume, and are the same on all tensor ranks."""
    for place in {torch.device("cpu"), device}:
        default_generator(place).manual_seed(seed)
