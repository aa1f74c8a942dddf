"""Counts a run's steps, skips and seconds without making the host wait in every step."""

import math
import time

import torch
from torch import Tensor

from megapos.checkpoint import Checkpoint
from megapos.tasks.task import CountsTokens, TaskData

from ..engine.engine import Engine
from .report import Report

LOGGED_TOO = ("step", "tokens_per_second", "seconds", "tflops", "mfu", "peak_memory")


class DivergedError(Exception):
    """Training cannot go on from these weights. All ranks raise it at the same point."""


class Progress:
    """Holds the steps' outcomes on the device until a line of metrics or a checkpoint needs them.

    Attributes:
        failed_in_a_row: how many of the last steps had a loss or a gradient that was not finite.
    """

    def __init__(self, engine: Engine, data: TaskData, checkpoint: Checkpoint | None) -> None:
        self.engine, self.pending = engine, list[Tensor]()
        self.step, self.skipped, self.seconds = 0, 0, 0.0
        if checkpoint is not None:
            saved = checkpoint.manifest
            self.step, self.skipped, self.seconds = saved.step, saved.skipped_steps, saved.seconds
        self.failed_in_a_row = 0
        self._data = data if isinstance(data, CountsTokens) else None
        self._tokens = self._tokens_in(0, self.step)
        self._since = self._tokens, time.perf_counter()

    def _tokens_in(self, steps_before: int, steps: int) -> int:
        config = self.engine.config
        if self._data is None:
            return steps * config.step_tokens
        return self._data.count_tokens(
            steps_before * config.train.global_batch, steps * config.train.global_batch
        )

    @property
    def healthy_until(self) -> int:
        """The last step whose weights have gone on to give a finite loss and gradient."""
        return self.step - self.failed_in_a_row - 1

    def read(self, report: Report) -> None:
        """Wait for the pending steps, and count them."""
        outcomes = torch.stack(self.pending).tolist() if self.pending else []
        self.pending.clear()
        self._tokens += self._tokens_in(self.step, len(outcomes))
        for loss, _, skipped in outcomes:
            self.step += 1
            self.skipped += int(skipped)
            self.failed_in_a_row = self.failed_in_a_row + 1 if skipped or not math.isfinite(loss) else 0
            if skipped:
                report.say(f"step {self.step} skipped: its gradient is not finite")
            if self.failed_in_a_row >= self.engine.config.train.max_skipped:
                raise DivergedError(self.describe_failures())

    def describe_failures(self) -> str:
        steps = f"{self.failed_in_a_row} steps in a row, up to step {self.step}"
        return f"the loss or the gradient was not finite in {steps}"

    def measure(self) -> dict[str, float]:
        """A line of metrics: `last_step_metrics`, and the speed since the last line."""
        values = self.last_step_metrics()
        (tokens, then), now = self._since, time.perf_counter()
        self._since, self.seconds = (self._tokens, now), self.seconds + now - then
        speed = (self._tokens - tokens) / (now - then)
        return values | {"tokens_per_second": speed, "seconds": self.seconds}

    def last_step_metrics(self) -> dict[str, float]:
        """Those that do not depend on the clock. The step must have been read."""
        config = self.engine.config
        own = self.engine.step_metrics()
        _, norm, _ = self.engine.update.outcome.tolist()
        values = {
            "loss": own.pop("loss"),
            "grad_norm": norm,
            "lr": config.optim.peak_lr * self.engine.learning_rate_factor(self.step),
            "tokens": self._tokens,
            "skipped_steps": self.skipped,
        }
        if self.engine.update.is_scaled:
            values["loss_scale"] = self.engine.update.loss_scale.item()
        if taken := [name for name in own if name in values or name in LOGGED_TOO or name.startswith("val_")]:
            raise ValueError(
                f"the model has a metric named {taken[0]}, which the trainer logs itself; rename it"
            )
        return values | own

    def seconds_so_far(self) -> float:
        return self.seconds + time.perf_counter() - self._since[1]
