"""What the engine holds and sends on a layout, worked out without running it."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from megapos.layers.architecture import Architecture
from megapos.layers.attention import SHORT
from megapos.layers.fused_loss import chunk_rows, scratch_elements
from megapos.parallel.shard import shard_range

from ..settings.config import Config
from ..settings.costs import stage_layers
from .description import DTYPES, Description, describe
from .model import construct

FP32 = 4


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
class Parts:
    """The parameters of the embeddings, of one block, of all after the blocks, and of a token table."""

    first: Sizes
    block: Sizes
    last: Sizes
    table: Sizes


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


class _OneRank:
    """Stands in for a tensor group, so that sharded parameters can be told from replicated ones."""

    def size(self) -> int:
        return 1

    def rank(self) -> int:
        return 0


class Footprints:
    """Reads the parameters off a one-block model on the meta device.

    For a user's own class, the GPT or BERT of the same architecture stands in.
    """

    def __init__(self, config: Config) -> None:
        stand_in = replace(
            config,
            model=replace(config.model, layers=1, _target_=None, args={}, parts={}, freeze=[]),
            optim=replace(config.optim, no_decay=[]),
        )
        group: Any = _OneRank()
        model = construct(stand_in, group)
        descriptions = describe(model, stand_in)
        self._descriptions = [descriptions[name] for name, _ in model.named_parameters()]
        self._parts = functools.cache(self._measure)
        others = sum(math.prod(one.shard.shape) for one in self._descriptions if one.block is None)
        block = sum(math.prod(one.shard.shape) for one in self._descriptions if one.block is not None)
        self.parameter_count = others + config.model.layers * block

    def of(self, config: Config) -> list[Footprint]:
        """One for each stage. `config` may differ from the first in its layout and its micro-batch."""
        parts = self._parts(config.parallel.tensor)
        return [
            _Stage(config, parts, index, len(layers)).footprint()
            for index, layers in enumerate(stage_layers(config))
        ]

    def _measure(self, tensor: int) -> Parts:
        parts = dict.fromkeys(("first", "block", "last", "table"), Sizes())
        for description in self._descriptions:
            sizes = _sizes(description, tensor)
            part = {"embeddings": "first", "blocks": "block"}.get(description.name.partition(".")[0], "last")
            parts[part] = parts[part].plus(sizes)
            if description.is_token_table:
                parts["table"] = sizes
        return Parts(**parts)


def _sizes(description: Description, tensor: int) -> Sizes:
    shard, elements = description.shard, math.prod(description.shard.shape)
    if is_sharded := shard.group is not None:
        length = shard.shape[shard.dim]
        elements = (
            elements // length * sum(len(shard_range(part, 0, tensor)) for part in shard.parts or [length])
        )
    gradients = FP32 * elements if description.trains else 0
    copies = (1 if description.takes_muon else 2) + (description.dtype.itemsize < FP32)
    return Sizes(
        weights=description.dtype.itemsize * elements,
        gradients=gradients,
        optimizer=copies * gradients,
        replicated=0 if is_sharded else gradients,
        muon=gradients if description.takes_muon else 0,
    )


class _Stage:
    def __init__(self, config: Config, parts: Parts, index: int, layers: int) -> None:
        self.config, self.parts, self.layers = config, parts, layers
        model, parallel = config.model, config.parallel
        self.is_first, self.is_last = index == 0, index == parallel.pipeline - 1
        self.shares_table = model.tied and self.is_first != self.is_last
        self.head = parts.table if model.tied and not self.is_first else Sizes()
        self.ends = Sizes().plus(parts.first, self.is_first).plus(parts.last.plus(self.head), self.is_last)
        self.all = self.ends.plus(parts.block, layers)
        self.in_flight = min(parallel.pipeline - index, config.micro_batches)
        self.width = DTYPES[config.train.precision].itemsize
        self.tokens = config.train.micro_batch * model.context
        self.predicted = int(self.tokens * (config.data.mask_rate if model.kind == "bert" else 1))
        self.stream = self.tokens * model.hidden * FP32 // (parallel.tensor if parallel.sequence else 1)

    def footprint(self) -> Footprint:
        data, zero = self.config.parallel.data, self.config.parallel.zero_level
        weights = self.all.weights / (data if zero == 3 else 1)
        optimizer = self.all.optimizer / (data if zero else 1)
        block = self.tokens * _kept_of_a_token(self.config, self.width)
        micro_batch = self.layers * (self.stream if self.config.train.recompute else block)
        activations = self.in_flight * micro_batch + (2 * self.stream if self.is_last else 0)
        memory = weights + optimizer + self._most_that_comes_and_goes(activations, micro_batch, block)
        sizes = weights, optimizer, activations, memory, self._tensor_traffic(), *self._other_traffic()
        return Footprint(*map(int, sizes))

    def _most_that_comes_and_goes(self, activations: float, micro_batch: float, block: float) -> float:
        """Activations shrink in a backward pass while gradients grow, so the peak is at one of its ends."""
        config, parts, model = self.config, self.parts, self.config.model
        # A stage runs `in_flight` forward passes before its first backward pass. Only if there are more
        # micro-batches than that does it hold earlier gradients together with all those activations.
        zero, accumulates = config.parallel.zero_level, config.micro_batches > self.in_flight
        summed = self.all.gradients / (config.parallel.data if zero >= 2 else 1)
        earlier = summed if accumulates else 0
        two_blocks = Sizes().plus(parts.block, min(2, self.layers))
        gathered = self.ends.weights + two_blocks.weights if zero == 3 else 0
        # A gradient takes memory of its own, unless it is added to a whole one from an earlier micro-batch.
        is_new = zero >= 2 or not accumulates
        head = parts.table.gradients if self.is_last and is_new else 0
        blocks = two_blocks.gradients if is_new else 0
        one_backward = (block if config.train.recompute else 0) + self.tokens * _backward_of_a_token(
            config, self.width
        )
        received = 0 if config.parallel.pipeline == 1 else (2 + 2 * self.in_flight) * self.stream

        at_the_head = earlier + activations + (self._head_workspace(head) if self.is_last else 0)
        at_the_last_block = earlier + activations + one_backward + head + blocks
        unsent = 0.0
        if zero == 3 or (zero == 2 and model.tied):
            unsent = self.ends.gradients + parts.block.gradients
        elif zero == 2:
            unsent = max(parts.table.gradients, parts.block.gradients) + parts.block.gradients
        at_the_end = summed + unsent + activations - micro_batch + self.stream
        in_the_passes = gathered + received + max(at_the_head, at_the_last_block, at_the_end)

        # Where Muon's matrices are split, their owners hold them twice: as they arrive, and joined.
        is_split = config.parallel.tensor > 1 or zero > 0
        in_the_update = summed + (2 * self.all.muon / config.parallel.data if is_split else 0)
        # A checkpoint does the same with one tensor at a time, of which the token table is the largest.
        copies = 1 + (zero > 0) + (config.parallel.tensor > 1)
        in_a_save = copies * model.vocab_size * model.hidden * FP32 if self.is_first or self.is_last else 0
        return max(in_the_passes, in_the_update, in_a_save)

    def _head_workspace(self, new_gradient: int) -> int:
        """The head forms its weight's gradient in the forward pass, and adds it to the sum later."""
        config, table = self.config, self.parts.table
        words = -(-config.model.vocab_size // config.parallel.tensor)
        rows = chunk_rows(self.predicted, words, config.train.device)
        logits = rows * words * self.width
        if self.width < FP32:
            logits += FP32 * min(rows * words, scratch_elements(config.train.device))
        hidden = self.predicted * config.model.hidden * self.width
        return table.gradients + hidden + max(logits + hidden, new_gradient)

    def _tensor_traffic(self) -> float:
        config, parallel = self.config, self.config.parallel
        # An all-reduce sends its tensor twice around the ring, and a gather or a scatter once.
        block = (10 if parallel.sequence else 8) + (4 if config.train.recompute else 0)
        embedding = FP32 * (3 if parallel.sequence else 2)
        head = 2 * self.width * self.predicted / self.tokens + (FP32 if parallel.sequence else 0)
        of_an_element = self.layers * block * self.width + self.is_first * embedding + self.is_last * head
        activations = self.tokens * config.model.hidden * of_an_element * config.micro_batches
        replicated = 2 * self.all.replicated / (parallel.data if parallel.zero else 1)
        return (parallel.tensor - 1) / parallel.tensor * (activations + replicated)

    def _other_traffic(self) -> tuple[float, float]:
        parallel, passes, zero = (
            self.config.parallel,
            self.config.micro_batches,
            self.config.parallel.zero_level,
        )
        ring, share = (parallel.data - 1) / parallel.data, 1 / (parallel.data if zero else 1)
        hidden = ring * self.all.gradients * {0: 2, 1: 1, 2: passes, 3: passes}[zero]
        exposed = ring * self.all.weights if zero in (1, 2) else 0
        if zero == 3:  # a pass waits for its first gather; the backward pass still has the last block
            hidden += ring * passes * max(0, 2 * self.layers - 2) * self.parts.block.weights
            exposed += ring * passes * (self.ends.weights + self.parts.block.weights)
        exposed += self.stream * passes * (2 - self.is_first - self.is_last)
        if self.shares_table:
            exposed += self.parts.table.gradients * share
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
    on_stream = 2 * model.hidden * (FP32 + width + bool(model.dropout))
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
