"""What the engine holds and sends on a layout, worked out without running it.

The parameters are those of the real model. The activations are those of the GPT or BERT of its architecture.
"""

import functools
import itertools
import math
from dataclasses import dataclass

from megapos.layers.architecture import Architecture
from megapos.layers.fused_loss import chunk_rows, scratch_elements
from megapos.layers.kernels import SHORT
from megapos.parallel.shard import shard_range

from ..settings.config import Config
from ..settings.costs import predicted_share, stage_layers
from .description import DTYPES, Description
from .survey import survey_model

FP32 = 4
FIRST, MIDDLE, LAST = "first", "middle", "last"
"""The places that a stage can have in a pipeline. A lone stage is both the first and the last."""


@dataclass(frozen=True)
class Sizes:
    """The bytes of some parameters on the first tensor rank, before ZeRO splits anything.

    Attributes:
        optimizer: the optimizer's state, and the masters of 16-bit weights.
        replicated, muon: the parts of `gradients` that all tensor ranks hold, and that Muon takes.
    """

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    replicated: int = 0
    muon: int = 0

    def plus(self, other: "Sizes", times: int = 1) -> "Sizes":
        return Sizes(
            *(own + times * more for own, more in zip(vars(self).values(), vars(other).values(), strict=True))
        )


@dataclass(frozen=True)
class ModelSizes:
    """The `Sizes` of a whole model.

    Attributes:
        outside_blocks: by the places of the pipeline stages that hold them.
        before_block: the sum of the blocks before each block, and lastly that of all blocks.
        largest_block: in each respect.
        table: the token table, which is in `outside_blocks` too.
    """

    outside_blocks: dict[frozenset[str], Sizes]
    before_block: list[Sizes]
    largest_block: Sizes
    table: Sizes

    def blocks(self, layers: range, is_last: bool) -> Sizes:
        """A model may have more or fewer blocks than `model.layers`. The last stage holds all the rest."""
        count = len(self.before_block) - 1
        start, stop = min(layers.start, count), count if is_last else min(layers.stop, count)
        return self.before_block[stop].plus(self.before_block[start], times=-1)


@dataclass(frozen=True)
class Footprint:
    """Bytes on the first rank of a pipeline stage. Traffic is what it sends in a step, by ring collectives.

    Attributes:
        memory: the peak. It adds gradients and short-lived buffers to the three before it.
        hidden_traffic: what goes to other data ranks while the passes run.
        exposed_traffic: what the step has to wait for, apart from `tensor_traffic`.
    """

    weights: int
    optimizer: int
    activations: int
    memory: int
    tensor_traffic: int
    hidden_traffic: int
    exposed_traffic: int

    @property
    def traffic(self) -> int:
        return self.tensor_traffic + self.hidden_traffic + self.exposed_traffic


class Footprints:
    """The footprints of one model on any layout."""

    def __init__(self, config: Config) -> None:
        self.survey = survey_model(config)
        self.parameter_count = self.survey.parameter_count
        self._model_sizes = functools.cache(self._measure)

    def of(self, config: Config) -> list[Footprint]:
        """One for each stage. `config` may differ from the first in its layout and its micro-batch."""
        sizes = self._model_sizes(config.parallel.tensor)
        return [
            _Stage(config, sizes, index, layers, self.survey.holds_logits).footprint()
            for index, layers in enumerate(stage_layers(config))
        ]

    def certain_memory(self, stage: Footprint) -> int:
        """The part of a stage's memory that is no guess, and so the part that can get a job refused."""
        if self.survey.problem:
            return 0
        return stage.memory if self.survey.has_known_passes else stage.weights + stage.optimizer

    def _measure(self, tensor: int) -> ModelSizes:
        outside: dict[frozenset[str], Sizes] = {}
        by_index: dict[int, Sizes] = {}
        table = Sizes()
        for description in self.survey.descriptions:
            sizes = _sizes(description, tensor)
            if description.block is None:
                places = frozenset(place for name in description.names for place in self._places(name))
                outside[places] = outside.get(places, Sizes()).plus(sizes)
            else:
                by_index[description.block] = by_index.get(description.block, Sizes()).plus(sizes)
            if description.is_token_table:
                table = sizes
        blocks = [by_index.get(index, Sizes()) for index in range(max(by_index, default=-1) + 1)]
        largest = Sizes(*map(max, zip(*(vars(block).values() for block in blocks), strict=True)))
        before_block = list(itertools.accumulate(blocks, Sizes.plus, initial=Sizes()))
        return ModelSizes(outside, before_block, largest, table)

    def _places(self, name: str) -> tuple[str, ...]:
        """Where a pipeline keeps a parameter that is in no block."""
        child = name.partition(".")[0]
        if child == "embeddings":
            return (FIRST,)
        return (LAST,) if child in self.survey.output_modules else (FIRST, MIDDLE, LAST)


def _sizes(description: Description, tensor: int) -> Sizes:
    shard, elements = description.shard, math.prod(description.shard.shape)
    if is_sharded := shard.group is not None:
        length = shard.shape[shard.dim]
        elements = (
            elements // length * sum(len(shard_range(part, 0, tensor)) for part in shard.parts or [length])
        )
    gradients = FP32 * elements if description.trains else 0
    moments = 1 if description.takes_muon else 2
    masters = 1 if description.dtype.itemsize < FP32 else 0
    return Sizes(
        weights=description.dtype.itemsize * elements,
        gradients=gradients,
        optimizer=(moments + masters) * gradients,
        replicated=0 if is_sharded else gradients,
        muon=gradients if description.takes_muon else 0,
    )


class _Stage:
    """The arithmetic for one pipeline stage. `width` is the bytes of an activation."""

    def __init__(
        self, config: Config, sizes: ModelSizes, index: int, layers: range, holds_logits: bool
    ) -> None:
        self.config, self.layers, self.holds_logits = config, len(layers), holds_logits
        self.block, self.table = sizes.largest_block, sizes.table
        model, parallel = config.model, config.parallel
        self.is_first, self.is_last = index == 0, index == parallel.pipeline - 1
        places = {place for place, holds in ((FIRST, self.is_first), (LAST, self.is_last)) if holds}
        self.outside_blocks = self.shared_with_stages = Sizes()
        for holders, held in sizes.outside_blocks.items():
            if holders & (places or {MIDDLE}):
                self.outside_blocks = self.outside_blocks.plus(held)
                if len(holders) > 1 and parallel.pipeline > 1:
                    self.shared_with_stages = self.shared_with_stages.plus(held)
        self.all = self.outside_blocks.plus(sizes.blocks(layers, self.is_last))
        self.in_flight = min(parallel.pipeline - index, config.micro_batches)
        self.width = DTYPES[config.train.precision].itemsize
        self.tokens = config.train.micro_batch * model.context
        self.predicted = int(self.tokens * predicted_share(config))
        self.stream = self.tokens * model.hidden * FP32 // (parallel.tensor if parallel.sequence else 1)

    def footprint(self) -> Footprint:
        data, zero = self.config.parallel.data, self.config.parallel.zero_level
        weights = self.all.weights / (data if zero == 3 else 1)
        optimizer = self.all.optimizer / (data if zero else 1)
        of_a_block = self.tokens * _kept_of_a_token(self.config, self.width)
        of_a_micro_batch = self.layers * (self.stream if self.config.train.recompute else of_a_block)
        activations = self.in_flight * of_a_micro_batch + (2 * self.stream if self.is_last else 0)
        summed = self.all.gradients / (data if zero >= 2 else 1)
        in_the_passes = self._peak_in_the_passes(summed, activations, of_a_micro_batch, of_a_block)
        memory = weights + optimizer + max(in_the_passes, summed + self._muon_buffers(), self._save_buffers())
        sizes = weights, optimizer, activations, memory, self._tensor_traffic(), *self._other_traffic()
        return Footprint(*map(int, sizes))

    def _peak_in_the_passes(
        self, summed: float, activations: float, of_a_micro_batch: float, of_a_block: float
    ) -> float:
        """Activations shrink in a backward pass while gradients grow, so the peak is at one of its ends.

        `summed` is the bytes of the gradients that accumulate over a step.
        """
        config, zero = self.config, self.config.parallel.zero_level
        # A stage runs `in_flight` forward passes before its first backward pass. Only if there are more
        # micro-batches than that does it hold earlier gradients together with all those activations.
        accumulates = config.micro_batches > self.in_flight
        earlier = summed if accumulates else 0
        two_blocks = Sizes().plus(self.block, min(2, self.layers))
        gathered = self.outside_blocks.weights + two_blocks.weights if zero == 3 else 0
        # A gradient takes memory of its own, unless it is added to a whole one from an earlier micro-batch.
        is_new = zero >= 2 or not accumulates
        head_gradient = self.table.gradients if self.is_last and is_new else 0
        block_gradients = two_blocks.gradients if is_new else 0
        recomputed = of_a_block if config.train.recompute else 0
        one_backward = recomputed + self.tokens * _backward_of_a_token(config, self.width)
        received = 0 if config.parallel.pipeline == 1 else (2 + 2 * self.in_flight) * self.stream

        at_the_head = earlier + activations + (self._head_workspace(head_gradient) if self.is_last else 0)
        at_the_last_block = earlier + activations + one_backward + head_gradient + block_gradients
        unsent = 0.0
        if zero == 3 or (zero == 2 and config.model.tied):
            unsent = self.outside_blocks.gradients + self.block.gradients
        elif zero == 2:
            unsent = max(self.table.gradients, self.block.gradients) + self.block.gradients
        at_the_end = summed + unsent + activations - of_a_micro_batch + self.stream
        return gathered + received + max(at_the_head, at_the_last_block, at_the_end)

    def _muon_buffers(self) -> float:
        """Where Muon's matrices are split, their owners hold them twice: as they arrive, and joined."""
        parallel = self.config.parallel
        return 2 * self.all.muon / parallel.data if parallel.tensor > 1 or parallel.zero else 0

    def _save_buffers(self) -> int:
        """A checkpoint joins one tensor at a time, of which the token table is the largest."""
        model, parallel = self.config.model, self.config.parallel
        if not (self.is_first or self.is_last):
            return 0
        splits = [parallel.zero_level > 0, parallel.tensor > 1].count(True)  # each join makes a copy
        return (1 + splits) * model.vocab_size * model.hidden * FP32

    def _head_workspace(self, new_gradient: int) -> int:
        """The head forms its weight's gradient in the forward pass, and adds it to the sum later."""
        config = self.config
        if self.holds_logits:  # themselves, and in fp32 their log-softmax, its gradient and their own
            return self.tokens * config.model.vocab_size * (self.width + 3 * FP32) + new_gradient
        words = math.ceil(config.model.vocab_size / config.parallel.tensor)
        rows = chunk_rows(self.predicted, words, config.train.device)
        logits = rows * words * self.width
        if self.width < FP32:
            logits += FP32 * min(rows * words, scratch_elements(config.train.device))
        hidden = self.predicted * config.model.hidden * self.width
        return self.table.gradients + hidden + max(logits + hidden, new_gradient)

    def _tensor_traffic(self) -> float:
        config, parallel = self.config, self.config.parallel
        # An all-reduce sends its tensor twice around the ring, and a gather or a scatter once.
        rounds_of_a_block = (10 if parallel.sequence else 8) + (4 if config.train.recompute else 0)
        of_an_element: float = self.layers * rounds_of_a_block * self.width
        if self.is_first:  # the embedding
            of_an_element += FP32 * (3 if parallel.sequence else 2)
        if self.is_last:  # the head
            of_an_element += 2 * self.width * self.predicted / self.tokens + (
                FP32 if parallel.sequence else 0
            )
        activations = self.tokens * config.model.hidden * of_an_element * config.micro_batches
        replicated = 2 * self.all.replicated / (parallel.data if parallel.zero else 1)
        return (parallel.tensor - 1) / parallel.tensor * (activations + replicated)

    def _other_traffic(self) -> tuple[float, float]:
        """The hidden and the exposed traffic."""
        parallel, passes = self.config.parallel, self.config.micro_batches
        zero, ring = parallel.zero_level, (parallel.data - 1) / parallel.data
        share = 1 / parallel.data if zero else 1
        hidden = ring * self.all.gradients * {0: 2, 1: 1, 2: passes, 3: passes}[zero]
        exposed = ring * self.all.weights if zero in (1, 2) else 0
        if zero == 3:  # a pass waits for its first gather; the backward pass still has the last block
            blocks = self.all.weights - self.outside_blocks.weights
            hidden += ring * passes * 2 * max(0, blocks - self.block.weights)
            exposed += ring * passes * (self.outside_blocks.weights + self.block.weights)
        neighbours = [self.is_first, self.is_last].count(False)
        exposed += self.stream * passes * neighbours + self.shared_with_stages.gradients * share
        # Muon's pieces go to their owners, and the results go to all that hold them.
        ranks = parallel.data * parallel.tensor
        if zero:
            exposed += 2 * self.all.muon * share * (ranks - 1) / ranks
        else:
            exposed += self.all.muon * (parallel.tensor - 1 + ranks - 1) / ranks
        return hidden, exposed


def _widths(model: Architecture) -> tuple[int, int, int]:
    """Of all queries, of all keys, and of the MLP's first product."""
    mlp = (2 if model.is_gated else 1) * model.mlp_hidden
    return model.heads * model.head_dim, model.kv_heads * model.head_dim, mlp


def _kept_of_a_token(config: Config, width: int) -> float:
    """The bytes that an eager block keeps for its backward pass. A compiled one keeps less."""
    model, parallel = config.model, config.parallel
    # Each branch keeps its norm's fp32 input, its first linear layer's input, and a dropout mask.
    on_stream = 2 * model.hidden * (FP32 + width + (1 if model.dropout else 0))
    queries, keys, mlp = _widths(model)
    changed = queries + keys if model.position == "rotary" or model.qk_norm else 0
    inner = 2 * queries + 2 * keys + changed + 2 * mlp
    if model.qk_norm and config.train.device == "cuda" and width < FP32:
        inner += (queries + keys) * FP32 // width  # autocast gives these norms fp32 copies
    if config.train.device == "cpu" and config.train.precision == "bf16" and model.context <= SHORT:
        # The attention weights, and grouped keys and values repeated for each head.
        inner += model.heads * model.context + 2 * (queries - keys)
    return on_stream / (parallel.tensor if parallel.sequence else 1) + inner * width / parallel.tensor


def _backward_of_a_token(config: Config, width: int) -> float:
    """The gradients that are alive at once in a block's backward pass: the stream's and the MLP's."""
    return config.model.hidden * (FP32 + width) + _widths(config.model)[2] * width / config.parallel.tensor
