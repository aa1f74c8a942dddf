"""Runs a few steps on a layout and in one process, and measures how they differ."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from megapos.checkpoint import StoredTensor, open_tensors
from megapos.layers.architecture import divisors

from ..launch.agent import launch
from ..run.resolve import one_process
from ..settings.config import Config

# Relative differences. Weights get the most room, because Adam turns a gradient that is nothing but
# rounding error into a step; the gradients and the optimizer's state are the sharper test.
STEP_TOLERANCE, GRADIENT_TOLERANCE, STATE_TOLERANCE, WEIGHT_TOLERANCE = 1e-4, 1e-3, 1e-3, 2e-2
# A gradient with less than this share of the whole one's norm is rounding error. That of a key's bias is.
NOISE = 1e-7


@dataclass
class TrialRun:
    """What a run has to tell beside its tensors.

    Attributes:
        steps: each step's `loss`, `gradient norm`, and the model's other metrics.
        backward_order: the parameters, as the backward pass finishes their gradients.
        drifted: the parameters whose replicas are no longer bit-equal.
        draws: whether the model drew from torch's own generator.
    """

    steps: list[dict[str, float]] = field(default_factory=list)
    backward_order: dict[str, None] = field(default_factory=dict)
    drifted: list[str] = field(default_factory=list)
    draws: bool = False


@dataclass(frozen=True)
class Difference:
    """`what` was compared: a metric, or a kind of tensor of the parameter `name`."""

    what: str
    name: str
    step: int
    absolute: float
    relative: float
    tolerance: float

    @property
    def passes(self) -> bool:
        return self.relative <= self.tolerance

    def __str__(self) -> str:
        subject = (
            f"{self.name} is the first to differ, in its {self.what}"
            if self.name
            else f"the {self.what} differs"
        )
        return f"{subject} in step {self.step}, by {self.relative:.1e} of its size"


@dataclass(frozen=True)
class Verdict:
    """`differences` are in the order in which training computes them, so the first failure is nearest to
    its cause: a wrong gradient spoils those of all earlier layers, and then through clipping every update.
    """

    layout: TrialRun
    differences: list[Difference]

    @property
    def failure(self) -> str | None:
        if first := next((difference for difference in self.differences if not difference.passes), None):
            return str(first)
        return f"the replicas of {self.layout.drifted[0]} are not bit-equal" if self.layout.drifted else None


def verify(config: Config, reference_micro_batch: int) -> Verdict:
    """Train a resolved config up to its last step, on its layout and in one process."""
    with tempfile.TemporaryDirectory(prefix="megapos-verify-") as scratch:
        folders = Path(scratch, "layout"), Path(scratch, "reference")
        alone = one_process(config).changed({"train.micro_batch": reference_micro_batch})
        layout, reference = _run(config, folders[0]), _run(alone, folders[1])
        return Verdict(layout, list(compare(layout, reference, *folders)))


def other_micro_batch(config: Config) -> int:
    """The nearest size, and if possible a smaller one, since one process holds the whole model."""
    sizes, size = divisors(config.train.global_batch), config.train.micro_batch
    return sizes[sizes.index(size) - 1] if size > 1 else sizes[:2][-1]


def _run(config: Config, folder: Path) -> TrialRun:
    folder.mkdir()
    config = replace(config, run_dir=None)
    options: dict[str, Any] = {"device": config.train.device, **vars(config.launch), "restarts": 0}
    return launch(_on_rank, (config, folder), ranks=config.parallel.ranks, **options)


def _on_rank(device: torch.device, config: Config, folder: Path) -> TrialRun:
    from .trial_run import trial_run  # it imports DeepSpeed, which must first be told the device

    return trial_run(device, config, folder)


def compare(layout: TrialRun, reference: TrialRun, ours: Path, theirs: Path) -> Iterator[Difference]:
    """The differences of two runs, whose tensors are in the two folders."""
    order = {name: index for index, name in enumerate(reference.backward_order)}

    def stored(pattern: str) -> list[tuple[str, StoredTensor | None, StoredTensor]]:
        found, expected = open_tensors(ours.glob(pattern)), open_tensors(theirs.glob(pattern))
        names = sorted(expected, key=lambda name: order.get(name.partition("/")[0], len(order)))
        return [(name, found.get(name), expected[name]) for name in names]

    for name, found, expected in stored("first-model-*"):
        yield _tensors("initial value", name, 1, found, expected, None, STEP_TOLERANCE)

    noisy: dict[str, bool] = {}
    for step, (metrics, expected_metrics) in enumerate(zip(layout.steps, reference.steps, strict=True), 1):
        *forward, norm = (_scalars(name, step, metrics, value) for name, value in expected_metrics.items())
        yield from (difference for difference in forward if difference.what in ("loss", "auxiliary"))
        gradients = stored(f"{step}-gradient-*")
        norms = {name: expected[...].double().norm().item() for name, _, expected in gradients}
        floor = NOISE * math.hypot(*norms.values())
        for name, found, expected in gradients:
            difference = _tensors("gradient", name, step, found, expected, None, GRADIENT_TOLERANCE)
            is_noise = max(norms[name], difference.absolute) <= floor
            noisy[name] = noisy.get(name, True) and is_noise
            if not is_noise:
                yield difference
        yield norm
        yield from (difference for difference in forward if difference.what not in ("loss", "auxiliary"))

    start, last = open_tensors(theirs.glob("first-model-*")), len(reference.steps)
    kinds = {"optimizer": ("optimizer state", STATE_TOLERANCE), "model": ("value", WEIGHT_TOLERANCE)}
    for kind, (what, tolerance) in kinds.items():
        for name, found, expected in stored(f"last-{kind}-*"):
            if not noisy.get(name.partition("/")[0]):
                yield _tensors(what, name, last, found, expected, start.get(name), tolerance)


def _scalars(name: str, step: int, ours: Mapping[str, float], theirs: float) -> Difference:
    error = abs(ours.get(name, math.inf) - theirs)
    return Difference(name, "", step, error, _ratio(error, abs(theirs)), STEP_TOLERANCE)


def _tensors(
    what: str,
    name: str,
    step: int,
    ours: StoredTensor | None,
    theirs: StoredTensor,
    start: StoredTensor | None,
    tolerance: float,
) -> Difference:
    """The difference relative to how far the reference has moved from `start`."""
    if ours is None or ours.shape != theirs.shape:
        return Difference("shape", name, step, math.inf, math.inf, tolerance)
    expected = theirs[...].double()
    error = ours[...].double() - expected
    moved = expected if start is None else expected - start[...].double()
    relative = _ratio(error.norm().item(), moved.norm().item())
    return Difference(
        what, name, step, error.abs().max().item() if error.numel() else 0.0, relative, tolerance
    )


def _ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0
