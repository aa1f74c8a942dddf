"""Starts DeepSpeed, and finds where its ZeRO stages keep each parameter.

DeepSpeed holds fp32 weights, partitions them, and averages gradients. It is given no clipping, no loss
scaling and no 16-bit mode, because those differ between its stages and are wrong in some; `Update` does
them in one way for all.
"""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import deepspeed
import deepspeed.ops
import deepspeed.runtime.engine
import torch
from deepspeed.utils import logger
from torch import Tensor, nn

from megapos.parallel.grid import Grid
from megapos.parallel.shard import Shard

from ..settings.config import Config

BUCKET_ELEMENTS = 2**24  # DeepSpeed's default would reserve 2 GB


@dataclass(frozen=True)
class Piece:
    """What one rank holds of a parameter to update: a span of its flattened tensor-parallel shard.

    Attributes:
        held: those elements, in the shard's shape if they are all of it.
        offset: where they start in ZeRO's flat partition, or None if it has none.
        primary: False for a copy of what another tensor rank or stage owns. A copy is not counted, updated
            or saved, but overwritten after each step, so that replicas cannot drift apart.
    """

    name: str
    parameter: nn.Parameter
    shard: Shard
    start: int
    held: Tensor
    offset: int | None
    primary: bool

    def owned(self, tensor: Tensor) -> Tensor:
        """All of a tensor that is shaped like `held`, or for a copy none of it."""
        return tensor if self.primary else tensor.flatten()[:0]

    @property
    def span(self) -> range:
        return range(self.start, self.start + self.held.numel() * self.primary)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # None of its native operations is used. It would spend seconds probing for them, and on a CPU half a
    # minute compiling one, or crash without a compiler.
    deepspeed.ops.__compatible_ops__ = {}
    with contextlib.redirect_stdout(io.StringIO()):
        deepspeed.init_distributed(dist_init_required=False)
        yield


def settings(config: Config, elements: int) -> dict[str, Any]:
    """DeepSpeed's config, for a rank with this many weights."""
    stage, bucket = config.parallel.zero, min(elements + elements % 2, BUCKET_ELEMENTS)
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    zero["overlap_comm"] = config.train.device == "cuda" and config.parallel.pipeline == 1
    if stage in (1, 2):
        zero["compute_grad_norm"] = False
    if stage == 3:
        zero |= {
            "sub_group_size": 2**62,  # one partition, so that `Update` sees the whole gradient at once
            "stage3_param_persistence_threshold": 0,
            "stage3_prefetch_bucket_size": min(bucket, elements // 8),
            "stage3_max_live_parameters": min(bucket, elements // 8),
            "stage3_max_reuse_distance": 0,
            "memory_efficient_linear": config.model._target_ is not None,
        }
    return {
        "train_micro_batch_size_per_gpu": config.train.micro_batch,
        "gradient_accumulation_steps": config.micro_batches,
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "timers": {"throughput": {"enabled": False}},  # it would wait for the device in every step
        # With sequence parallelism the tensor ranks send different activations, so none may be split again.
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
    }


def partition(part: nn.Module, options: dict[str, Any], grid: Grid) -> None:
    """Leave only this rank's ZeRO-3 share of a module's weights."""
    with quietly():
        deepspeed.zero.Init(
            part, data_parallel_group=grid.data, config_dict_or_path=options, dtype=torch.float32, mpu=grid
        )


def start(
    module: nn.Module, optimizer: torch.optim.Optimizer, options: dict[str, Any], mpu: Grid | None
) -> Any:
    with quietly():
        engine = deepspeed.initialize(
            model=module, optimizer=optimizer, config=options, mpu=mpu, dist_init_required=False
        )[0]
    # The weights are fp32 already, so ZeRO's master copy can be the weights themselves.
    zero, rank = engine.optimizer, engine.data_parallel_group.rank()
    if engine.zero_optimization_stage() == 3:
        zero.fp32_partitioned_groups_flat[0].data = zero.fp16_partitioned_groups_flat[0]
        # It has no switch for its own norm, and would skip a non-finite step without telling `Update`.
        zero._get_norm_groups = lambda: [torch.zeros(())]
    elif engine.zero_optimization_stage():
        zero.single_partition_of_fp32_groups[0].data = zero.parallel_partitioned_bit16_groups[0][rank]
        zero._link_all_hp_params()  # or its views would keep the old copy alive
    return engine


def find_pieces(
    engine: Any, parameters: Mapping[str, nn.Parameter], shards: Mapping[str, Shard], copies: set[str]
) -> list[Piece]:
    """Stages 1 and 2 lay all parameters end to end and cut that in equal parts. Stage 3 cuts each one."""
    stage, pieces = engine.zero_optimization_stage(), []
    if stage:
        flat = "fp32_partitioned_groups_flat" if stage == 3 else "single_partition_of_fp32_groups"
        (partition,) = getattr(engine.optimizer, flat)
    for name, parameter in parameters.items():
        shard, stored = shards[name], storage(parameter)
        shape = torch.Size(shard.local_shape(shard.rank))
        start, held, offset = 0, stored.view(-1), None
        if stage and parameter.requires_grad:
            offset = stored.storage_offset() - partition.storage_offset()
        if stage == 3:
            start = min(shape.numel(), engine.data_parallel_group.rank() * len(held))
            held = held[: shape.numel() - start]
        elif offset is not None:
            start, stop = (min(max(edge - offset, 0), len(held)) for edge in (0, len(partition)))
            held, offset = held[start:stop], max(offset, 0)
        held = held.view(shape) if len(held) == shape.numel() else held
        pieces.append(Piece(name, parameter, shard, start, held, offset, primary=name not in copies))
    return pieces


def storage(parameter: Tensor) -> Tensor:
    """The weights that this rank keeps for the forward pass."""
    return getattr(parameter, "ds_tensor", parameter).detach()
