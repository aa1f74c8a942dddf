"""The one interface to DeepSpeed: train a step, evaluate, and read or restore the state."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn

from megapos.data.batch import Batch
from megapos.layers.block import Block
from megapos.optim.decay import weight_decay_groups
from megapos.optim.schedule import rate_factor
from megapos.parallel.grid import Grid
from megapos.parallel.shard import named_shards

from ..settings import hardware
from ..settings.config import Config
from . import model as models
from . import state, zero
from .optimizers import build_optimizers
from .stage import Pipeline, Stage
from .update import Update, in_few_messages

EMBEDDING, HEAD = "embeddings.tokens.weight", "head.weight"


class Engine:
    """A rank's share of the model and of its optimizer. All ranks call every method together.

    Args:
        weights: full tensors to start from, by name. None draws initial ones.
    """

    def __init__(
        self, config: Config, grid: Grid, device: torch.device, weights: Mapping[str, Any] | None = None
    ) -> None:
        self.config, self.grid, self.device = config, grid, device
        if config.parallel.zero:  # its large buffers fit no freed gap, so a heap would eat its savings
            hardware.return_freed_memory()
        self.model = model = models.construct(config, grid.tensor)
        tied, shards = models.tied_names(model), named_shards(model)
        self.parameter_count = sum(math.prod(shards[name].shape) for name in shards.keys() - tied)
        decayed = _decayed_names(model, config)
        models.keep_own_stage(model, config, grid)

        options = zero.settings(config, sum(parameter.numel() for parameter in model.parameters()))

        def partition(part: nn.Module) -> None:
            if config.parallel.zero == 3:
                # A leaf's weights are gathered together. It is right only if its input needs a gradient.
                set_z3_leaf_module(part, isinstance(part, Block))
                zero.partition(part, options, grid)

        models.materialize(model, config, device, weights, tied, partition)
        if config.train.compile:
            models.compile_blocks(model)

        parameters = dict(model.named_parameters())
        replicated = [name for name in parameters if shards[name].size < grid.tensor.size()]
        copies = set(replicated if grid.tensor.rank() else ()) | (tied & parameters.keys())
        self._replicated = [parameters[name] for name in replicated if parameters[name].requires_grad]
        self._tied = None
        if grid.ends is not None and HEAD in tied:
            self._tied = parameters[HEAD if grid.stage_index else EMBEDDING]

        self.update = Update([p for p in parameters.values() if p.requires_grad], config, grid, device)
        self._stage = Stage(model, config, grid, self.update)
        self._is_pipeline = grid.stage_count > 1
        if self._is_pipeline:
            with zero.quietly():
                self._engine = zero.start(Pipeline(self._stage, self._tied), self.update, options, None)
        else:
            self._engine = zero.start(self._stage, self.update, options, grid)
        if not config.parallel.zero:  # it would copy all gradients twice, so `Update` sums them instead
            self._engine.enable_backward_allreduce = self._engine.pipeline_enable_backward_allreduce = False

        self.pieces = zero.find_pieces(self._engine, parameters, shards, copies)
        self.update.pieces = [piece for piece in self.pieces if piece.parameter.requires_grad]
        self.update.assignments = build_optimizers(model, self.update.pieces, decayed, config, grid.stage)
        self._overwrite_copies()

    def rate_factor(self, step: int) -> float:
        optim = self.config.optim
        shape: dict[str, Any] = {
            "schedule": optim.schedule,
            "decay_share": optim.decay_share,
            "floor": optim.floor,
        }
        return rate_factor(step, self.config.train.steps, warmup=optim.warmup, **shape)

    def train_step(self, step: int, batches: Sequence[Batch]) -> Tensor:
        """Train on this rank's micro-batches. Returns the loss, the gradient norm and 1 if it was skipped."""
        self.update.set_rate(self.rate_factor(step))
        self._stage.batches = iter(batches)
        if self._is_pipeline:
            self._engine.train_batch(self._no_inputs())
        else:
            for _ in batches:
                self._engine.backward(self._engine())
                self._engine.step()
        self._overwrite_copies()
        return self.update.outcome

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch], count: int) -> float:
        """The mean loss over all ranks' targets. Each rank brings `count` micro-batches."""
        self._stage.batches = iter(batches)
        self._engine.eval()
        if self._is_pipeline:
            self._engine.eval_batch(self._no_inputs(), bcast_loss=False, num_micro_batches=count)
        else:
            for _ in range(count):
                self._engine()
        self._engine.train()
        dist.all_reduce(self.update.tally)
        loss, targets = self.update.tally.tolist()
        self.update.tally.zero_()
        return loss / max(targets, 1)

    def full_tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """This rank's share of the state, whole: `model` or `optimizer`, a name, and a copy on the host."""
        return state.full_tensors(self.model, self.pieces, self.update)

    def load_optimizer(self, tensors: Mapping[str, Any]) -> None:
        state.load_optimizer(self.update, tensors)

    def _no_inputs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The pipeline insists on inputs and labels, though each stage has its batches."""
        return itertools.repeat((torch.empty(0, device=self.device),) * 2)

    def _overwrite_copies(self) -> None:
        """Rounding may differ between ranks, so replicas are kept equal by having one owner."""
        replicas = [zero.storage(parameter) for parameter in self._replicated]
        in_few_messages(replicas, lambda tensor: dist.broadcast(tensor, group=self.grid.tensor, group_src=0))
        if self._tied is not None:
            dist.broadcast(self._tied.detach(), group=self.grid.ends, group_src=0)


def _decayed_names(model: nn.Module, config: Config) -> set[str]:
    """Taken from the whole model, since a pattern may match nothing in one stage."""
    groups = weight_decay_groups(model, 1.0, exclude=config.optim.no_decay)
    decayed = {parameter for group in groups if group["weight_decay"] for parameter in group["params"]}
    return {
        name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter in decayed
    }
