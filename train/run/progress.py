"""Counts a run's steps, skips and seconds without making the host wait in every step."""

import time
from typing import Any

import torch
from torch import Tensor

from megapos.checkpoint import Checkpoint

from ..engine.engine import Engine
from .report import Report


class Progress:
    """Holds the steps' outcomes on the device until a line of metrics or a checkpoint needs them."""

    def __init__(self, engine: Engine, checkpoint: Checkpoint | None) -> None:
        saved = {} if checkpoint is None else checkpoint.manifest
        self.engine, self.pending = engine, list[Tensor]()
        self.step, self.val_loss = saved.get("step", 0), saved.get("val_loss")
        self.skipped, self.seconds = saved.get("skipped_steps", 0), saved.get("seconds", 0.0)
        self._in_a_row = 0
        self._since = self.step, time.perf_counter()

    def _read(self, report: Report) -> tuple[float, float]:
        """The last step's loss and gradient norm."""
        for _, _, skipped in torch.stack(self.pending).tolist() if self.pending else ():
            self.step += 1
            self.skipped += int(skipped)
            self._in_a_row = self._in_a_row + 1 if skipped else 0
            if skipped:
                report.say(f"step {self.step} skipped: its gradient is not finite")
            if self._in_a_row >= self.engine.config.train.max_skipped:
                raise FloatingPointError(
                    f"the gradient was not finite in {self._in_a_row} steps in a row, "
                    f"up to step {self.step}; lower optim.lr, or use train.precision=bf16 or fp32"
                )
        self.pending.clear()
        loss, norm, _ = self.engine.update.outcome.tolist()
        return loss, norm

    def measure(self, report: Report) -> dict[str, float]:
        config = self.engine.config
        loss, norm = self._read(report)
        (step, then), now = self._since, time.perf_counter()
        self._since, self.seconds = (self.step, now), self.seconds + now - then
        values = {
            "loss": loss,
            "grad_norm": norm,
            "lr": config.optim.peak_lr * self.engine.rate_factor(self.step),
            "tokens_per_second": (self.step - step) * config.step_tokens / (now - then),
            "tokens": self.step * config.step_tokens,
            "seconds": self.seconds,
            "skipped_steps": self.skipped,
        }
        return values | (
            {"loss_scale": self.engine.update.loss_scale.item()} if self.engine.update.is_scaled else {}
        )

    def record(self, report: Report, val_loss: float | None) -> dict[str, Any]:
        self._read(report)
        seconds = self.seconds + time.perf_counter() - self._since[1]
        return {"val_loss": val_loss, "skipped_steps": self.skipped, "seconds": seconds}
