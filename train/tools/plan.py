"""Works out what a layout costs a rank in memory, traffic and time, without running it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megapos.layers.architecture import divisors
from megapos.layers.attention import SHORT
from megapos.layers.fused_loss import CPU_CHUNK, GPU_CHUNK
from megapos.parallel.shard import named_shards

from ..engine.model import construct, tied_names
from ..run.resolve import resolve_batch
from ..settings import costs
from ..settings.config import Config, ParallelConfig

FP32 = 4
# A cluster of H100s. They only rank the layouts.
FLOPS, NODE_GPUS, NODE_BANDWIDTH, NETWORK_BANDWIDTH = 400e12, 8, 300e9, 25e9
FULL_SPEED_TOKENS = 512  # a micro-batch of this many tokens reaches half of FLOPS
USABLE_MEMORY = 0.9  # the rest is for the CUDA context, NCCL's and ZeRO's buffers, and fragmentation


@dataclass(frozen=True)
class _Ranks:
    """Stands in for the first rank of a tensor group."""

    count: int

    def size(self) -> int:
        return self.count

    def rank(self) -> int:
        return 0


@dataclass(frozen=True)
class _Parameter:
    """One parameter on the first tensor rank. `states` is how many optimizer tensors follow it."""

    elements: int
    trains: bool
    states: int
    replicated: bool


@dataclass(frozen=True)
class StageCost:
    """Bytes on the first rank of a stage. Traffic is what it sends in a step, by ring collectives."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    workspace: int
    tensor_traffic: int
    other_traffic: int

    @property
    def memory(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.workspace

    @property
    def traffic(self) -> int:
        return self.tensor_traffic + self.other_traffic


@dataclass(frozen=True)
class Plan:
    config: Config
    stages: list[StageCost]

    @property
    def fullest(self) -> StageCost:
        return max(self.stages, key=lambda stage: stage.memory)

    @property
    def idle(self) -> float:
        """The share of a step that a stage spends waiting for the pipeline to fill and to drain."""
        return (len(self.stages) - 1) / (self.config.micro_batches + len(self.stages) - 1)

    @property
    def seconds(self) -> float:
        config, parallel = self.config, self.config.parallel
        block = costs.block_flops(config.model) * (4 / 3 if config.train.recompute else 1)
        loads = [len(layers) * block for layers in costs.stage_layers(config)]
        slowest = max([*loads[:-1], loads[-1] + costs.head_flops(config)])
        speed = FLOPS / (1 + FULL_SPEED_TOKENS / (config.train.micro_batch * config.model.context))
        compute = slowest * config.step_tokens / (parallel.data * parallel.tensor * speed)
        near = NODE_BANDWIDTH if parallel.tensor <= NODE_GPUS else NETWORK_BANDWIDTH
        # Each GPU has a link to the network, and a data group uses those of all its ranks in a node.
        links = min(parallel.data, max(1, NODE_GPUS // parallel.tensor))
        far = NODE_BANDWIDTH if parallel.ranks <= NODE_GPUS else NETWORK_BANDWIDTH * links
        tensor = max(stage.tensor_traffic for stage in self.stages) / near
        return (compute + tensor) / (1 - self.idle) + max(stage.other_traffic for stage in self.stages) / far


class Planner:
    """Reads the parameters off a one-block model on the meta device, and estimates the rest."""

    def __init__(self, config: Config) -> None:
        if config.model._target_ is not None:
            raise ValueError(
                "megapos plan knows only GPT and BERT; plan the nearest one, without model._target_"
            )
        self.config = config
        sharded: Any = _Ranks(1)
        model = construct(replace(config, model=replace(config.model, layers=1)), sharded)
        self._shards, self._tied = named_shards(model), tied_names(model)

    def plans(self, gpus: int, memory: float) -> Iterator[Plan]:
        """Each valid layout, with the fastest micro-batch that fits, or else the smallest."""
        model, batch = self.config.model, self.config.train.global_batch
        for tensor, pipeline in itertools.product(divisors(model.kv_heads), divisors(gpus)):
            data, rest = divmod(gpus, tensor * pipeline)
            if rest or batch % data or pipeline > model.layers:
                continue
            zeros = [0] if data == 1 else [0, 1] if pipeline > 1 else [0, 1, 2, 3]
            for zero, sequence, recompute in itertools.product(zeros, {False, tensor > 1}, (False, True)):
                train = replace(self.config.train, recompute=recompute, micro_batch=0)
                config = replace(
                    self.config, parallel=ParallelConfig(tensor, data, pipeline, sequence, zero), train=train
                )
                resolve_batch(config)
                sizes = [size for size in divisors(batch // data) if size <= train.micro_batch]
                tried = [self.plan(replace(config, train=replace(train, micro_batch=size))) for size in sizes]
                fitting = [plan for plan in tried if plan.fullest.memory <= USABLE_MEMORY * memory]
                yield min(fitting, key=lambda plan: plan.seconds, default=tried[0])

    def plan(self, config: Config) -> Plan:
        parts = self._parameters(config)
        return Plan(
            config, [_stage_cost(config, parts, *stage) for stage in enumerate(costs.stage_layers(config))]
        )

    def _parameters(self, config: Config) -> dict[str, list[_Parameter]]:
        """Those of the `first` stage's own, of a `block`, and of the `last` stage's own, in order."""
        parts: dict[str, list[_Parameter]] = {"first": [], "block": [], "last": []}
        group: Any = _Ranks(config.parallel.tensor)
        for name, shard in self._shards.items():
            if name in self._tied and config.parallel.pipeline == 1:
                continue
            part = {"embeddings": "first", "blocks": "block"}.get(name.partition(".")[0], "last")
            trains = not name.startswith("pooler")
            muon = config.optim.name == "muon" and part == "block" and len(shard.shape) == 2
            states = 0 if name in self._tied or not trains else 1 if muon else 2
            own = shard if shard.group is None else replace(shard, group=group)
            parts[part].append(_Parameter(math.prod(own.local_shape(0)), trains, states, shard.group is None))
        return parts


def _stage_cost(config: Config, parts: dict[str, list[_Parameter]], stage: int, layers: range) -> StageCost:
    model, parallel = config.model, config.parallel
    data, zero, first, last = parallel.data, parallel.zero, stage == 0, stage == parallel.pipeline - 1
    parameters = parts["first"] * first + parts["block"] * len(layers) + parts["last"] * last
    trained = [parameter for parameter in parameters if parameter.trains]
    elements = sum(parameter.elements for parameter in trained)
    weights = sum(-(-parameter.elements // (data if zero == 3 else 1)) for parameter in parameters)
    if zero in (1, 2):
        share = -(-elements // (2 * data)) * 2
        starts = itertools.accumulate((parameter.elements for parameter in trained), initial=0)
        owned = [min(max(share - start, 0), p.elements) for p, start in zip(trained, starts, strict=False)]
    else:
        owned = [-(-parameter.elements // (data if zero else 1)) for parameter in trained]
    optimizer = sum(count * parameter.states for count, parameter in zip(owned, trained, strict=True))
    gradients = (elements, elements + sum(owned), sum(owned), 2 * sum(owned))[zero]

    tokens = config.train.micro_batch * model.context
    width = FP32 if config.train.precision == "fp32" else 2
    stream = tokens * model.hidden * FP32 // (parallel.tensor if parallel.sequence else 1)
    block = _block_activations(config, width) * tokens
    in_flight = min(parallel.pipeline - stage, config.micro_batches)
    activations = in_flight * len(layers) * (stream if config.train.recompute else block) + last * 2 * stream
    # What lives only for a moment: a recomputed block, a chunk of logits, gathered or new gradients.
    largest = max(parameter.elements for parameter in parameters)
    logits = min(
        tokens * model.vocab_size // (2 * parallel.tensor),
        CPU_CHUNK if config.train.device == "cpu" else GPU_CHUNK,
    )
    workspace = block * config.train.recompute + last * 2 * logits * width + largest * (FP32 + width)
    if zero == 3:
        workspace += 2 * FP32 * max(largest, sum(parameter.elements for parameter in parts["block"]))

    ring = (parallel.tensor - 1) / parallel.tensor
    passes = (10 if parallel.sequence else 8) + 4 * config.train.recompute  # an all-reduce makes two
    predicted = config.data.mask_rate if model.kind == "bert" else 1
    ends = first * (2 + parallel.sequence) * FP32 + last * (2 * width * predicted + parallel.sequence * FP32)
    tensor_traffic = (
        ring * tokens * model.hidden * (len(layers) * passes * width + ends) * config.micro_batches
    )
    tensor_traffic += ring * FP32 * sum(parameter.elements for parameter in trained if parameter.replicated)

    micro = config.micro_batches
    other = (data - 1) / data * FP32 * elements * (2, 3, 2 * micro + 1, 3 * micro)[zero]
    other += stream * micro * (2 - first - last)
    if model.tied and first != last:
        other += 1.5 * FP32 * parts["first"][0].elements
    if parallel.tensor > 1 or zero:  # Muon's pieces go to their owners and come back
        other += (
            2
            * FP32
            * sum(n for n, p in zip(owned, trained, strict=True) if p.states == 1)
            * (1 - 1 / (data * parallel.tensor))
        )
    sizes = (
        FP32 * weights,
        FP32 * gradients,
        FP32 * optimizer,
        activations,
        workspace,
        tensor_traffic,
        other,
    )
    return StageCost(*map(int, sizes))


def _block_activations(config: Config, width: int) -> float:
    """The bytes that an eager block keeps of one token for its backward pass. A compiled one keeps less."""
    model, parallel = config.model, config.parallel
    # Each branch keeps its norm's fp32 input, its first linear layer's input, and a dropout mask.
    on_stream = 2 * model.hidden * (FP32 + width + bool(model.dropout))
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    changed = (model.position == "rotary" or model.qk_norm) * (queries + keys)
    inner = 2 * queries + 2 * keys + changed + (4 if model.activation == "swiglu" else 2) * model.mlp_hidden
    if config.train.device == "cpu" and config.train.precision == "bf16" and model.context <= SHORT:
        # The attention weights, and grouped keys and values repeated for each head.
        inner += model.heads * model.context + 2 * (queries - keys)
    return on_stream / (parallel.tensor if parallel.sequence else 1) + inner * width / parallel.tensor
