"""Runs a few steps on a layout and in one process, and measures how they differ."""

import math
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from safetensors.torch import save_file
from torch import Tensor

from megapos.checkpoint import StoredTensor, open_tensors

from ..launch.agent import launch
from ..run.resolve import one_process
from ..settings.config import Config

# Relative differences. Weights get the most room, because Adam turns a gradient that is nothing but
# rounding error into a step; the optimizer's state holds the gradients themselves, and is the sharper test.
STEP_TOLERANCE, STATE_TOLERANCE, WEIGHT_TOLERANCE = 1e-4, 1e-3, 2e-2


@dataclass(frozen=True)
class Difference:
    name: str
    absolute: float
    relative: float
    tolerance: float

    @property
    def passes(self) -> bool:
        return self.relative <= self.tolerance


@dataclass(frozen=True)
class Trial:
    """The loss and gradient norm of each step, the parameters' names, and those whose replicas differ."""

    steps: list[list[float]]
    names: list[str]
    drifted: list[str]


@dataclass(frozen=True)
class Verdict:
    layout: Trial
    reference: Trial
    steps: list[tuple[Difference, Difference]]
    weights: list[Difference]
    state: list[Difference]

    @property
    def failures(self) -> list[Difference]:
        """Tensors come first, in the model's order, since they say where to look."""
        every = [*self.state, *self.weights, *(difference for pair in self.steps for difference in pair)]
        return [difference for difference in every if not difference.passes]


def verify(config: Config) -> Verdict:
    """Train a resolved config up to its last step, on its layout and in one process."""
    with tempfile.TemporaryDirectory(prefix="megapos-verify-") as scratch:
        folders = Path(scratch, "layout"), Path(scratch, "reference")
        layout, reference = _run(config, folders[0]), _run(one_process(config), folders[1])
        steps = [
            (
                _scalars(f"the loss of step {step}", a[0], b[0]),
                _scalars(f"the norm of step {step}", a[1], b[1]),
            )
            for step, (a, b) in enumerate(zip(layout.steps, reference.steps, strict=True), 1)
        ]

        def compare(kind: str, tolerance: float) -> list[Difference]:
            ours, theirs = (open_tensors(folder.glob(f"last-{kind}-*")) for folder in folders)
            start = open_tensors(folders[1].glob(f"first-{kind}-*"))
            order = {name: index for index, name in enumerate(reference.names)}
            names = sorted(theirs, key=lambda name: order.get(name.partition("/")[0], len(order)))
            return [_tensors(name, ours[name], theirs[name], start.get(name), tolerance) for name in names]

        weights, state = compare("model", WEIGHT_TOLERANCE), compare("optimizer", STATE_TOLERANCE)
        return Verdict(layout, reference, steps, weights, state)


def _run(config: Config, folder: Path) -> Trial:
    folder.mkdir()
    config = replace(config, run_dir=None)
    options: dict[str, Any] = {"device": config.train.device, **vars(config.launch), "restarts": 0}
    return launch(_trial, (config, folder), ranks=config.parallel.ranks, **options)


def _trial(device: torch.device, config: Config, folder: Path) -> Trial:
    from ..run.feed import training_batches
    from ..run.loop import start_engine
    from ..run.opening import open_data

    engine = start_engine(config, device)
    _write(engine.full_tensors(), folder, "first")
    steps = range(1, config.last_step + 1)
    batches = training_batches(open_data(config)[1], config, engine.grid, device, steps)
    outcomes = [engine.train_step(*step).tolist() for step in zip(steps, batches, strict=True)]
    _write(engine.full_tensors(), folder, "last")

    # Ranks that hold the same part of the same parameter must hold the same bits.
    own: dict[tuple, str] = {}
    for piece, parameter in engine.parameters.items():
        name, part = piece.description.name, piece.description.shard.rank
        own[name, part, piece.span] = _fingerprint(piece.in_kept(piece.bucket.master))
        if config.parallel.zero != 3:
            own[name, part, None] = _fingerprint(parameter)
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    seen: dict[tuple, str] = {}
    drifted = [
        key[0] for held in everyones for key, bits in held.items() if seen.setdefault(key, bits) != bits
    ]
    return Trial(outcomes, [piece.description.name for piece in engine.parameters], drifted)


def _fingerprint(tensor: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(tensor.detach().flatten().cpu().view(torch.uint8).numpy().tobytes())


def _write(tensors: Iterable[tuple[str, str, Tensor]], folder: Path, when: str) -> None:
    for index, (kind, name, tensor) in enumerate(tensors):
        save_file({name: tensor.contiguous()}, folder / f"{when}-{kind}-{dist.get_rank()}-{index}")


def _scalars(name: str, ours: float, theirs: float) -> Difference:
    return Difference(name, abs(ours - theirs), _ratio(abs(ours - theirs), abs(theirs)), STEP_TOLERANCE)


def _tensors(
    name: str, ours: StoredTensor, theirs: StoredTensor, start: StoredTensor | None, tolerance: float
) -> Difference:
    """The difference relative to how far the reference has moved from `start`."""
    expected = theirs[...].double()
    error = ours[...].double() - expected
    moved = expected if start is None else expected - start[...].double()
    return Difference(
        name, error.abs().max().item(), _ratio(error.norm().item(), moved.norm().item()), tolerance
    )


def _ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0
