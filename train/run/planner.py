"""Finds the fastest layout that fits, among those that a config leaves open."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from megapos.layers.architecture import divisors

from ..engine.footprint import Footprint, Footprints
from ..engine.model import layout_obstacle
from ..settings import costs
from ..settings.config import Config, ParallelConfig

GIB = 2**30
USABLE_MEMORY = 0.9  # the rest is for the CUDA context, NCCL's buffers and fragmentation
MOST_TOKENS = 2**15  # a larger micro-batch is no faster
TENSOR_SETTINGS = ("parallel.tensor", "parallel.sequence")

# Times are those of a cluster of H100s. They rank the layouts, and give a first idea of a run's length.
FLOPS = {"bf16": 450e12, "fp16": 450e12, "fp32": 45e12}
HALF_SPEED_TOKENS = 512  # a micro-batch of this many tokens reaches half of FLOPS
BLOCK_SECONDS = 1e-4  # a block's fixed cost, and again that of each kind of collective in it
MEMORY_BANDWIDTH, NODE_BANDWIDTH, NETWORK_BANDWIDTH = 2.5e12, 300e9, 25e9
NODE_GPUS = 8
CONTENTION = 0.25  # the share of its time that a collective takes from the kernels beside it


@dataclass(frozen=True)
class Plan:
    """A config with a complete layout, and what each of its pipeline stages costs."""

    config: Config
    stages: list[Footprint]

    @property
    def memory(self) -> int:
        return max(stage.memory for stage in self.stages)

    @property
    def idle(self) -> float:
        """The share of a step that a stage spends waiting for the pipeline to fill and to drain."""
        return (len(self.stages) - 1) / (self.config.micro_batches + len(self.stages) - 1)

    @cached_property
    def seconds(self) -> float:
        """The time of a step."""
        config, parallel = self.config, self.config.parallel
        tensor_bandwidth = NODE_BANDWIDTH if parallel.tensor <= NODE_GPUS else NETWORK_BANDWIDTH
        # Each GPU has a link to the network, and a data group uses those of all its ranks in a node.
        links = min(parallel.data, max(1, NODE_GPUS // parallel.tensor))
        data_bandwidth = NODE_BANDWIDTH if parallel.ranks <= NODE_GPUS else NETWORK_BANDWIDTH * links
        passes = config.micro_batches * self._micro_batch_seconds()
        passes += max(stage.tensor_traffic for stage in self.stages) / tensor_bandwidth

        # Under ZeRO 0 and 1, only the last backward pass has gradients travelling beside it.
        backward = 2 / 3 * passes
        last_backward = backward / config.micro_batches
        beside = {0: last_backward, 1: last_backward, 2: backward, 3: passes}[parallel.zero_level]
        hidden = max(stage.hidden_traffic for stage in self.stages) / data_bandwidth
        exposed = max(stage.exposed_traffic for stage in self.stages) / data_bandwidth
        update = 3 * max(stage.optimizer for stage in self.stages) / MEMORY_BANDWIDTH
        return passes / (1 - self.idle) + CONTENTION * hidden + max(0, hidden - beside) + exposed + update

    def _micro_batch_seconds(self) -> float:
        """Forward and backward, on the slowest stage."""
        config, tensor = self.config, self.config.parallel.tensor
        tokens = config.train.micro_batch * config.model.context
        per_flop = (tokens + HALF_SPEED_TOKENS) / (FLOPS[config.train.precision] * tensor)
        # In each block, tensor ranks sum activations, ZeRO-2 sums gradients, and ZeRO-3 gathers weights too.
        zero = config.parallel.zero_level
        kinds_of_collective = [tensor > 1, zero >= 2, zero == 3].count(True)
        block = costs.block_flops(config.model) * per_flop + (1 + kinds_of_collective) * BLOCK_SECONDS
        if config.train.recompute:
            block *= 4 / 3
        loads = [len(layers) * block for layers in costs.stage_layers(config)]
        return max([*loads[:-1], loads[-1] + costs.head_flops(config) * per_flop + BLOCK_SECONDS])


class Planner:
    """Plans a config whose model and precision are resolved, for GPUs that have `memory` bytes each."""

    def __init__(self, config: Config, memory: float) -> None:
        self.config, self.memory = config, memory
        self.footprints = Footprints(config)

    def fits(self, plan: Plan) -> bool:
        return plan.memory <= USABLE_MEMORY * self.memory

    def ranked(self, gpus: int) -> list[Plan]:
        """Each layout of exactly this many GPUs: the fastest that fit first, and then the smallest."""
        return sorted(map(self._with_best_micro_batch, self._layouts(gpus)), key=self._merit)

    def _merit(self, plan: Plan) -> tuple[float, float]:
        return (0, plan.seconds) if self.fits(plan) else (plan.memory, plan.seconds)

    def _with_best_micro_batch(self, config: Config) -> Plan:
        train, share = config.train, config.train.global_batch // config.parallel.data
        most = max(1, MOST_TOKENS // config.model.context)
        sizes = (
            [train.micro_batch] if train.micro_batch else [size for size in divisors(share) if size <= most]
        )
        configs = (replace(config, train=replace(train, micro_batch=size)) for size in sizes)
        return min((Plan(one, self.footprints.of(one)) for one in configs), key=self._merit)

    def never_chosen(self) -> list[str]:
        """The settings that code of the user's may not be written for, and so does not get unasked."""
        survey = self.footprints.survey
        if not survey.has_known_passes:
            return [*TENSOR_SETTINGS, "parallel.pipeline", "parallel.zero=3", "train.recompute"]
        return [] if survey.suits_tensor_ranks else [*TENSOR_SETTINGS]

    def _layouts(self, gpus: int) -> Iterator[Config]:
        model, train, stated = self.config.model, self.config.train, self.config.parallel
        never = self.never_chosen()
        tensors = [1] if "parallel.tensor" in never else divisors(model.kv_heads)
        pipelines = [1] if "parallel.pipeline" in never else divisors(gpus)
        zero_levels = [0, 1, 2] if "parallel.zero=3" in never else [0, 1, 2, 3]
        for tensor, pipeline in itertools.product(
            [stated.tensor] if stated.tensor else tensors, [stated.pipeline] if stated.pipeline else pipelines
        ):
            data, rest = divmod(gpus, tensor * pipeline)
            if rest or stated.data not in (0, data) or pipeline > model.layers:
                continue
            if train.global_batch % (data * (train.micro_batch or 1)):
                continue
            useful_levels = zero_levels if data > 1 else [0]
            for zero, sequence, recompute in itertools.product(
                useful_levels if stated.zero is None else [stated.zero],
                _switch(stated.sequence, tensor > 1 and "parallel.sequence" not in never),
                _switch(train.recompute, "train.recompute" not in never),
            ):
                parallel = ParallelConfig(tensor, data, pipeline, sequence, zero)
                config = replace(self.config, parallel=parallel, train=replace(train, recompute=recompute))
                if (zero < 3 or pipeline == 1) and layout_obstacle(config) is None:
                    yield config

    def choose(self, counts: range) -> Plan:
        """The best plan for the first of these numbers of GPUs on which the model fits."""
        best = []
        for gpus in counts:
            best += self.ranked(gpus)[:1]
            if best and self.fits(best[-1]):
                return best[-1]
        if not best:
            raise ValueError(self._no_layout(counts[0]))
        smallest = min(best, key=lambda plan: plan.memory)
        # A job is not refused on a guess, or where the user has left nothing to choose.
        certain = max(map(self.footprints.certain_memory, smallest.stages))
        is_stated = self.config.parallel.data and self.config.train.micro_batch
        if certain > self.memory and not is_stated:
            gpus = smallest.config.parallel.ranks
            where = "one GPU, which has" if gpus == 1 else f"each of {gpus} GPUs, which have"
            raise ValueError(
                f"no layout fits: the smallest needs {smallest.memory / GIB:.1f} GiB on {where} "
                f"{self.memory / GIB:.1f}; use more GPUs or a shorter model.context, or leave more of the "
                f"layout unset{self._left_to_the_user()}"
            )
        return smallest

    def _no_layout(self, gpus: int) -> str:
        model, train = self.config.model, self.config.train
        sizes = {key: getattr(self.config.parallel, key) for key in ("tensor", "data", "pipeline")}
        stated = [f"parallel.{key}={size}" for key, size in sizes.items() if size]
        stated += [f"train.micro_batch={train.micro_batch}"] if train.micro_batch else []
        given = f" with {', '.join(stated)}" if stated else ""
        return (
            f"no layout has {gpus} ranks{given}: tensor ranks must divide model.kv_heads={model.kv_heads}, "
            f"data ranks must divide train.global_batch={train.global_batch} into micro-batches, and there "
            f"can be {model.layers} stages at most; change the batch or the ranks{self._left_to_the_user()}"
        )

    def _left_to_the_user(self) -> str:
        """The end of an error, for a model that is not given every layout unasked."""
        if not (keys := self.never_chosen()):
            return ""
        return f". For this model, {', '.join(keys)} are used only if you state them"


def _switch(stated: bool | None, may_be_on: bool) -> list[bool]:
    """The values to try for a setting that is on or off."""
    if stated is not None:
        return [stated]
    return [False, True] if may_be_on else [False]
