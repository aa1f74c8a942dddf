"""All that megapos knows of DeepSpeed, and every use of its private attributes.

DeepSpeed runs the micro-batches and the pipeline's schedule, and steps the optimizer. It is not shown the
model's parameters, and is given no ZeRO level, clipping or 16-bit mode; docs/engine.md has the reasons.
"""

import contextlib
import io
import itertools
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import deepspeed
import deepspeed.ops
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from deepspeed.utils import logger
from deepspeed.utils.timer import NoopTimer
from torch import Tensor, nn

from megapos.parallel.grid import Grid
from megapos.tasks.registry import task_for

from ..settings.config import Config

STREAM_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
SHAPE_MESSAGE = 16  # numbers: the type, the count of dimensions, and their sizes


def replace_private(owner: object, name: str, value: object) -> None:
    """Setting an attribute that DeepSpeed no longer reads would fail in silence, so this checks for it."""
    if not hasattr(owner, name):
        raise ValueError(
            f"DeepSpeed {deepspeed.__version__} has no attribute `{name}`, which megapos must set; "
            "install the version that megapos asks for, with `pip install 'deepspeed>=0.20.4,<0.21'`"
        )
    setattr(owner, name, value)


class Backend:
    """Runs `stage`, a module that fetches its own batches, and steps `optimizer` after the last of them."""

    def __init__(
        self,
        stage: nn.Module,
        optimizer: torch.optim.Optimizer,
        config: Config,
        grid: Grid,
        device: torch.device,
    ) -> None:
        self._micro_batches, self._is_pipeline = config.micro_batches, grid.stage_count > 1
        # The pipeline insists on inputs and labels, though each stage has its batches.
        self._no_inputs = itertools.repeat((torch.empty(0, device=device),) * 2)
        shapes_vary = task_for(config.task, config.model).runs_end_to_end
        with _quietly():
            self._engine = deepspeed.initialize(
                model=_pipeline(stage, grid, shapes_vary) if self._is_pipeline else stage,
                optimizer=optimizer,
                config=_settings(config),
                mpu=None if self._is_pipeline else grid,
                dist_init_required=False,
            )[0]
        replace_private(self._engine, "enable_backward_allreduce", False)
        if self._is_pipeline:
            replace_private(self._engine, "pipeline_enable_backward_allreduce", False)
            # Both of these make the host wait in every step, for figures that nothing reads.
            replace_private(self._engine, "timers", NoopTimer())
            replace_private(self._engine, "_aggregate_total_loss", lambda: None)
            if shapes_vary:
                _send_shapes_between_hosts(self._engine, device)

    def train_step(self) -> None:
        if self._is_pipeline:
            self._engine.train_batch(self._no_inputs)
            return
        for _ in range(self._micro_batches):
            self._engine.backward(self._engine())
            self._engine.step()

    def evaluate(self, micro_batches: int) -> None:
        """They must have one number of samples, which need not be that of training."""
        self._engine.eval()
        if self._is_pipeline:
            self._engine.reset_activation_shape()
            self._engine.eval_batch(self._no_inputs, bcast_loss=False, num_micro_batches=micro_batches)
            self._engine.reset_activation_shape()
        else:
            for _ in range(micro_batches):
                self._engine()
        self._engine.train()


def _pipeline(stage: nn.Module, grid: Grid, shapes_vary: bool) -> PipelineModule:
    """The model is cut already, so DeepSpeed gets one layer for each stage."""
    layers = [stage if index == grid.stage_index else nn.Identity() for index in range(grid.stage_count)]
    topology = PipeModelDataParallelTopology(grid.stage_count, grid.tensor.size(), grid.data.size())
    return PipelineModule(layers, topology=topology, partition_method="uniform", dynamic_shape=shapes_vary)


def _send_shapes_between_hosts(engine: Any, device: torch.device) -> None:
    """A stage must learn the shape of each input before it can receive it.

    DeepSpeed sends that from GPU to GPU, and the host would wait for the device at every micro-batch to read
    it. As a tensor on the CPU it arrives as soon as the other host has queued its pass.
    """

    def send(stream: Tensor, stage: int) -> None:
        numbers = [STREAM_DTYPES.index(stream.dtype), stream.dim(), *stream.shape]
        message = torch.tensor(numbers + [0] * (SHAPE_MESSAGE - len(numbers)), device="cpu")
        dist.send(message, engine.grid.stage_to_global(stage))

    def receive(stage: int) -> Tensor:
        message = torch.zeros(SHAPE_MESSAGE, dtype=torch.int64, device="cpu")
        dist.recv(message, engine.grid.stage_to_global(stage))
        dtype, dimensions, *sizes = message.tolist()
        return torch.empty(sizes[:dimensions], dtype=STREAM_DTYPES[dtype], device=device)

    replace_private(engine, "_send_tensor_meta", send)
    replace_private(engine, "_recv_tensor_meta", receive)


def _settings(config: Config) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": config.train.micro_batch,
        "gradient_accumulation_steps": config.micro_batches,
        "gradient_clipping": 0.0,
        "timers": {"throughput": {"enabled": False}},  # it would wait for the device in every step
        # With sequence parallelism the tensor ranks send different activations, so none may be split again.
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
    }


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # None of its native operations is used. It would spend seconds probing for them, and on a CPU half a
    # minute compiling one, or crash without a compiler. Even asking for this attribute would probe.
    deepspeed.ops.__compatible_ops__ = {}
    with contextlib.redirect_stdout(io.StringIO()):
        deepspeed.init_distributed(dist_init_required=False)
        yield
