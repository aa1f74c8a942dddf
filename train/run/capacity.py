"""Refuses a job that is too large for the machine, before any rank starts."""

import os
from collections.abc import Mapping

import torch

from ..engine.footprint import FP32, Footprints
from ..settings import costs, hardware
from ..settings.config import Config
from .planner import GIB
from .resolve import resolve_training

# The least that these take of the host's memory, whatever the size of the tensors.
RANK_BYTES, BLOCK_BYTES = 2**27, 2**16
TOKEN_BYTES = 32  # an id and a target, in the step that runs and in the one that is read ahead
FROZEN_BYTES = 2  # of a weight of LoRA's base
RANKS_A_CORE, RANKS_ON_ANY_CPU = 8, 64
GPU_ESTIMATE_ERROR = 2  # a layout that the user states in full is refused only beyond this factor

Needs = Mapping[str, float]
"""Bytes, by what they are for and the settings that decide them."""


def resolve_to_fit(config: Config, launched: int = 0) -> Config:
    """`resolve_training`, for a job that is to run on this machine."""
    _check_least_needs(config, launched)
    config = resolve_training(config, launched)
    _check_layout_needs(config, launched)
    return config


def check_gpus(config: Config, gpus: int, memory: float) -> None:
    """Refuse a model that no layout could fit into `gpus` GPUs of `memory` bytes."""
    try:
        _require(_least_tensors(config), memory, gpus, "GPU")
    except ValueError as error:
        raise ValueError(f"no layout fits: {error}, or use more GPUs") from None


def _check_least_needs(config: Config, launched: int) -> None:
    """Refuse what no layout could fit. This builds nothing, so it is quick at any size."""
    device = hardware.choose_device(config.train.device, 1 if launched else config.parallel.ranks)
    machines = max(1, launched // _local_ranks(launched)) if launched else 1
    on_host = _host_needs(config, launched or config.parallel.ranks)
    if device == "cpu":
        _require({**_least_tensors(config), **on_host}, hardware.host_memory(), machines)
        if not launched:
            _check_cores(config)
        return
    _require(on_host, hardware.host_memory(), machines)
    check_gpus(
        config, launched or torch.cuda.device_count(), torch.cuda.get_device_properties(0).total_memory
    )


def _check_layout_needs(config: Config, launched: int) -> None:
    """Refuse a resolved config whose layout does not fit, going by what its model is sure to need."""
    footprints, parallel = Footprints(config), config.parallel
    by_stage = [footprints.certain_memory(stage) for stage in footprints.of(config)]
    largest = max(by_stage)
    purpose = (
        f"weights, optimizer and activations ({_sizes(config)}, model.context={config.model.context}, "
        f"train.micro_batch={config.train.micro_batch}, parallel.data={parallel.data}, "
        f"parallel.zero={parallel.zero})"
    )
    if config.train.device == "cuda":
        memory = torch.cuda.get_device_properties(0).total_memory
        if largest > GPU_ESTIMATE_ERROR * memory:
            _require({purpose: largest}, memory, 1, "GPU")
        return
    share = _local_ranks(launched) / launched if launched else 1
    total = sum(by_stage) * parallel.tensor * parallel.data
    needs = {purpose: total, **_host_needs(config, parallel.ranks)}
    _require({name: size * share for name, size in needs.items()}, hardware.host_memory(), 1)
    _require({purpose: largest}, hardware.process_memory(), 1, "process, under its ulimit,")


def _check_cores(config: Config) -> None:
    """Ranks may outnumber the cores, but hundreds of them would not even finish connecting."""
    cores, ranks = hardware.core_count(), config.parallel.ranks
    if ranks > (most := max(RANKS_ON_ANY_CPU, RANKS_A_CORE * cores)):
        raise ValueError(
            f"this job needs {ranks:,} processes ({_layout(config)}), and the machine has {cores} cores, "
            f"which can take {most}; use fewer ranks"
        )


def _least_tensors(config: Config) -> Needs:
    """What the devices hold between them on any layout: the architecture's weights, and one sample.

    Gradients and the optimizer's state depend on the real model, which is read once this check has passed.
    """
    model = config.model
    tables = (model.vocab_size + model.token_types) * model.hidden
    weights = model.layers * costs.block_weights(model) + tables
    positions = 0 if model.position == "rotary" else model.max_positions * model.hidden
    block_inputs = model.layers * model.context * model.hidden
    lengths = f"model.context={model.context}, model.max_positions={model.max_positions}"
    return {
        f"the model ({_sizes(config)})": (FROZEN_BYTES if config.lora.rank else FP32) * weights,
        f"one sample ({lengths})": FP32 * (positions + block_inputs),
    }


def _host_needs(config: Config, ranks: int) -> Needs:
    model = config.model
    batch = f"train.global_batch={config.train.global_batch}, model.context={model.context}"
    return {
        f"{ranks:,} processes ({_layout(config) or 'of the launcher'})": ranks * RANK_BYTES,
        f"the modules of model.layers={model.layers}": ranks * model.layers * BLOCK_BYTES,
        f"a step's tokens ({batch})": config.step_tokens * TOKEN_BYTES,
    }


def _layout(config: Config) -> str:
    sizes = {key: getattr(config.parallel, key) for key in ("tensor", "data", "pipeline")}
    return ", ".join(f"parallel.{key}={size}" for key, size in sizes.items() if size)


def _sizes(config: Config) -> str:
    keys = ("layers", "hidden", "mlp_hidden", "vocab_size")
    return ", ".join(f"model.{key}={getattr(config.model, key)}" for key in keys)


def _local_ranks(launched: int) -> int:
    """How many of an outside launcher's ranks are on this machine. A launcher that does not say has one."""
    return min(launched, int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", "1")))


def _require(needs: Needs, each_has: float, count: int, holder: str = "machine") -> None:
    if (total := sum(needs.values())) <= each_has * count:
        return
    purpose = max(needs, key=needs.__getitem__)
    have = f"the {holder} has" if count == 1 else f"the {count} {holder}s have"
    raise ValueError(
        f"this job needs at least {total / GIB:,.1f} GiB of memory, and {have} {each_has * count / GIB:,.1f} "
        f"GiB; most is for {purpose}, so lower one of those"
    )
