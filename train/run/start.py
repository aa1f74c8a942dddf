"""The weights that a rank starts from: drawn, a source's or a checkpoint's, and under LoRA a base's."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megapos.checkpoint import Checkpoint
from megapos.layers.architecture import Architecture
from megapos.models.base import BASE, COPY, base_record, base_tensors
from megapos.models.huggingface.files import write_tensors
from megapos.models.pretrained import Source, open_source
from megapos.models.run_source import RunSource
from megapos.parallel.grid import Grid

from ..engine.engine import Engine
from ..launch.liveness import NEVER
from ..settings.config import Config
from ..storage.files import sync


def start_engine(config: Config, device: torch.device, checkpoint: Checkpoint | None = None) -> Engine:
    grid = Grid(config.parallel.tensor, config.parallel.pipeline, timeout=NEVER)
    if checkpoint is not None:
        base = base_tensors(checkpoint, check=dist.get_rank() == 0) if checkpoint.manifest.base else None
        weights = (base or {}) | checkpoint.tensors("model")
        return Engine(config, grid, device, weights, checkpoint.tensors("optimizer"), base)
    if config.model.init_from is None:
        return Engine(config, grid, device)
    source = open_source(config.model.init_from)
    base_names = _trained_names(source, config.model) if config.lora.rank else None
    return Engine(config, grid, device, source.tensors_for(config.model), base=base_names)


def _trained_names(source: Source, architecture: Architecture) -> set[str]:
    """The weights that LoRA can leave as they are. Those that import made up or extended must train."""
    stored, extended = source.tensors(), source.tensors_for(architecture)
    made_up = source.origin.untrained if source.origin and not source.is_from_a_run else ()
    return {
        name
        for name in stored.keys() & extended.keys()
        if stored[name].shape == extended[name].shape and name.partition(".")[0] not in made_up
    }


def record_base(engine: Engine, checkpoint: Checkpoint | None) -> dict[str, Any] | None:
    """What the manifests will say of the weights that they leave out. Only the first rank's is written.

    A run that goes on removes its old checkpoints. So one that serves as a base is copied, once.
    """
    if checkpoint is not None:
        return checkpoint.manifest.base
    if not engine.borrowed or dist.get_rank() > 0:
        return None
    source = open_source(str(engine.config.model.init_from))
    tensors, copy = source.tensors(), Path(str(engine.config.run_dir), BASE, COPY)
    copy.unlink(missing_ok=True)  # of an earlier start, which saved no checkpoint
    if isinstance(source, RunSource):
        copy.parent.mkdir(exist_ok=True)
        write_tensors(
            copy, {name: tensors[name][...].contiguous() for name in engine.borrowed}, {"format": "pt"}
        )
        for path in (copy, copy.parent):
            sync(path)
    elif copy.parent.is_dir() and not any(copy.parent.iterdir()):
        copy.parent.rmdir()
    return base_record(source.name, tensors, engine.borrowed)
