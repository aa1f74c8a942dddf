"""Shows a run: a header, a progress bar or plain lines, and metrics in files and dashboards."""

import json
import math
import os
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict
from datetime import timedelta
from typing import Any, Self

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from megapos.tasks.registry import task_for

from ..settings import hardware
from ..settings.config import Config
from ..settings.costs import token_flops
from ..storage.run_folder import RunFolder
from .preparation import Job

BAR_INTERVAL = 0.5  # seconds between drawings of the bar
PIPE_INTERVAL = 2.0  # seconds between progress lines when the output is not a terminal
LONGEST_FORECAST = 1e13  # seconds; a `timedelta` holds little more
TRAINER_METRICS = {
    *("step", "loss", "auxiliary", "grad_norm", "lr", "tokens_per_second", "tokens", "seconds", "tflops"),
    *("mfu", "peak_memory", "skipped_steps", "loss_scale", "val_loss", "val_auxiliary"),
}


def describe_layout(config: Config) -> str:
    parallel, train = config.parallel, config.train
    extras = {
        "sequence parallel": parallel.sequence,
        f"ZeRO-{parallel.zero}": parallel.zero or parallel.data > 1,
        "recompute": train.recompute,
        "compiled": train.compile,
    }
    details = ", ".join([train.device, train.precision, *(name for name, on in extras.items() if on)])
    return f"tensor {parallel.tensor} x data {parallel.data} x pipeline {parallel.pipeline} ({details})"


def header(config: Config, parameters: int) -> str:
    model = config.model
    size = f" x {model.context} tokens = {config.step_tokens:,} tokens a step"
    if task_for(config.task, model).runs_end_to_end:
        size = f" = {config.train.global_batch:,} samples a step, of up to {model.context} tokens"
    return (
        f"Model   {model._target_ or model.kind.upper()}, {parameters:,} parameters, {model.layers} layers "
        f"of width {model.hidden}, vocabulary {model.vocab_size:,}\n"
        f"Layout  {describe_layout(config)}\n"
        f"Batch   {config.train.micro_batch} samples x {config.micro_batches} micro-batches x "
        f"{config.parallel.data} data ranks{size}"
    )


class Report:
    """Everything that a run says. On any rank but the first, `active` is false and it says nothing."""

    def __init__(self, job: Job, device: torch.device, start: int, active: bool) -> None:
        self.config, self.device, self.start, self.active = job.config, device, start, active
        self.run, self._wandb_id = RunFolder(str(job.config.run_dir)), job.wandb_id
        self._open = ExitStack()
        self._board: Any = None
        self._wandb: Any = None
        self._printed = 0.0
        self._taken_names = set(TRAINER_METRICS)  # and the model's own, as they appear

    def __enter__(self) -> Self:
        if not self.active:
            return self
        log = self.config.log
        self._metrics = self._open.enter_context(self.run.metrics.open("a", buffering=1))
        self._log = self._open.enter_context(self.run.log.open("a", 1, "utf-8"))
        self.run.environment.write_text(json.dumps(hardware.describe(self.device), indent=1))
        if log.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(str(self.run.path / "tensorboard"), purge_step=self.start + 1)
            self._board = self._open.enter_context(writer)
        if log.wandb is not None:
            import wandb

            options: dict[str, Any] = {"name": self.run.path.name, "settings": wandb.Settings(silent=True)}
            options |= {"id": self._wandb_id, "resume": "allow"}
            self._wandb = wandb.init(
                project=log.wandb, dir=self.run.path, config=asdict(self.config), **options
            )
            self._open.callback(self._wandb.finish)
        # A notebook claims to be a terminal through FORCE_COLOR, but cannot redraw a bar.
        stream: dict[str, Any] = {"force_terminal": sys.stdout.isatty(), "force_jupyter": False}
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True, **stream)
        columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=self._console, auto_refresh=False)
        self._task = self._bar.add_task("starting", total=self.config.last_step, completed=self.start)
        if self._console.is_terminal:
            self._open.enter_context(self._bar)
        return self

    def __exit__(self, *error: Any) -> None:
        self._open.close()

    def log(self, text: str) -> None:
        """Write to `train.log` alone."""
        if self.active:
            print(text, file=self._log)

    def say(self, text: str) -> None:
        self.log(text)
        if self.active:
            self._console.print(text)

    def advance(self, step: int) -> None:
        if self.active:
            self._bar.update(self._task, completed=step)
            # Drawn from here, not by a thread of its own, the bar leaves a debugger's prompt alone.
            if self._console.is_terminal and time.monotonic() > self._printed + BAR_INTERVAL:
                self._printed = time.monotonic()
                self._bar.refresh()

    def training(self, step: int, values: dict[str, float]) -> None:
        """Record a line. TFLOPS, MFU and the peak memory are added here."""
        if not self.active:
            return
        speed, ranks = values["tokens_per_second"], self.config.parallel.ranks
        values["tflops"] = token_flops(self.config) * speed / 1e12
        if (peak := hardware.peak_tflops(self.device)) and self.config.train.precision != "fp32":
            values["mfu"] = values["tflops"] / (peak * ranks)
        values["peak_memory"] = hardware.peak_memory(self.device)
        self._taken_names.update(values)
        self._record(step, values)
        seconds_left = (self.config.last_step - step) * (values["tokens"] / step) / speed
        left = timedelta(seconds=round(min(seconds_left, LONGEST_FORECAST)))
        status = f"loss {values['loss']:.4f}  {speed:,.0f} tokens/s  {left} left"
        self._bar.update(self._task, description=status)
        line = f"step {step}/{self.config.train.steps}  {status}"
        print(line, file=self._log)
        if not self._console.is_terminal and time.monotonic() > self._printed + PIPE_INTERVAL:
            self._printed = time.monotonic()
            self._console.print(line)

    def validation(self, step: int, values: dict[str, float]) -> None:
        if not self.active:
            return
        self._taken_names.update(values)
        self._record(step, values)
        others = [f"{name} {value:.4f}" for name, value in values.items() if name != "val_loss"]
        status = "  ".join([f"validation loss {values['val_loss']:.4f}", *others])
        line = f"step {step}/{self.config.train.steps}  {status}"
        if step == self.config.last_step and not others:  # the run's closing lines give that loss
            self.log(line)
        else:
            self.say(line)

    def own_metrics(self, step: int, values: dict[str, float]) -> None:
        """Record a callback's."""
        if taken := self._taken_names.intersection(values):
            raise ValueError(f"the run logs a metric named {min(taken)} itself; choose another name")
        self._record(step, values)

    def sync(self) -> None:
        """Put the metrics on the disk, ahead of the checkpoint that follows them."""
        if self.active:
            os.fsync(self._metrics.fileno())

    def _record(self, step: int, values: dict[str, float]) -> None:
        valid = {name: value if math.isfinite(value) else None for name, value in values.items()}  # as JSON
        print(json.dumps({"step": step} | valid), file=self._metrics)
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(name, value, step)
        if self._wandb:
            self._wandb.log(values, step=step)
