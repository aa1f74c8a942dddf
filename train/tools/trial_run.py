"""One of the two short runs that `megapos verify` compares. It writes its tensors to a scratch folder."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from safetensors.torch import save_file
from torch import Tensor

from megapos.layers.init import default_generator

from ..engine.buckets import Bucket
from ..engine.engine import Engine
from ..engine.state import full_gradients
from ..run.feed import training_batches
from ..run.opening import open_data
from ..run.start import start_engine
from ..settings.config import Config
from .verify import TrialRun

GRADIENT_STEPS = 3  # the first steps, whose gradients are kept


def trial_run(device: torch.device, config: Config, folder: Path) -> TrialRun:
    """Files are named `first-KIND-*`, `last-KIND-*` and `STEP-gradient-*`."""
    engine, run = start_engine(config, device), TrialRun()
    _write(engine.full_tensors(), folder, "first")
    for piece, parameter in engine.parameters.items():
        if parameter.requires_grad and config.parallel.zero != 3:  # there it has no memory yet
            arrive = partial(_note_arrival, run, piece.description.name)
            torch.autograd.graph.get_gradient_edge(parameter).node.register_hook(arrive)

    def write_gradients(step: int, sums: Mapping[Bucket, Tensor]) -> None:
        _write((("gradient", *named) for named in full_gradients(sums, engine.grid)), folder, str(step))

    steps = range(1, config.last_step + 1)
    batches = training_batches(open_data(config)[1], config, engine.grid, device, steps)
    for step, micro_batches in zip(steps, batches, strict=True):
        engine.update.on_gradients = partial(write_gradients, step) if step <= GRADIENT_STEPS else None
        _, norm, _ = engine.train_step(step, micro_batches).tolist()
        run.steps.append(engine.step_metrics() | {"gradient norm": norm})
    _write(engine.full_tensors(), folder, "last")
    run.drifted, run.draws = _drifted(engine), _has_drawn(device)
    return run


def _note_arrival(run: TrialRun, name: str, *_: object) -> None:
    run.backward_order.setdefault(name)


def _has_drawn(device: torch.device) -> bool:
    """The engine seeds the generator for each micro-batch, and megapos's own dropout leaves it alone."""
    used = default_generator(device)
    return not used.get_state().equal(torch.Generator(device).manual_seed(used.initial_seed()).get_state())


def _drifted(engine: Engine) -> list[str]:
    """Ranks that hold the same part of the same parameter must hold the same bits."""
    own: dict[tuple, str] = {}
    for piece, parameter in engine.parameters.items():
        name, part = piece.description.name, piece.description.shard.rank
        own[name, part, piece.span] = _fingerprint(piece.in_kept(piece.bucket.master))
        if engine.config.parallel.zero != 3:
            own[name, part, None] = _fingerprint(parameter)
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    seen: dict[tuple, str] = {}
    return [key[0] for held in everyones for key, bits in held.items() if seen.setdefault(key, bits) != bits]


def _fingerprint(tensor: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(tensor.detach().flatten().cpu().view(torch.uint8).numpy().tobytes())


def _write(tensors: Iterable[tuple[str, str, Tensor]], folder: Path, when: str) -> None:
    for index, (kind, name, tensor) in enumerate(tensors):
        save_file({name: tensor.contiguous()}, folder / f"{when}-{kind}-{dist.get_rank()}-{index}")
