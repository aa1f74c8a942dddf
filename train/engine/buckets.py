"""Where weights and gradients are kept: in flat buckets, which the data ranks cut into equal shares.

A bucket lays like parameters end to end, so that one collective moves them all. Under ZeRO a rank updates
only its share of each bucket. What it keeps of the rest depends on the ZeRO level:

                          zero=0    zero=1    zero=2    zero=3
    master and optimizer  all       share     share     share
    summed gradient       all       all       share     share
    weights               all       all       all       share
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from megapos.layers.cross_entropy import at_least_fp32
from megapos.parallel.exchange import Holding
from megapos.parallel.grid import Grid

from .description import Description

ALIGNMENT = 64  # elements; compiled kernels assume that a parameter starts on a boundary, and do not check
BUCKET_ELEMENTS = 2**24  # outside the blocks, a bucket that has this many takes no more parameters

# Torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Kind:
    """What the parameters of a bucket have in common.

    Attributes:
        block: None outside the blocks, and for vectors, which are pooled to make one message.
        on_every_tensor_rank: the parameters are replicated over several tensor ranks.
        stages: the pipeline stages that each have a copy, as of a tied table; empty if one holds them.
    """

    block: int | None
    is_vector: bool
    dtype: torch.dtype
    trains: bool
    on_every_tensor_rank: bool
    stages: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Piece:
    """The part of one parameter that this rank updates: a span of its flattened shard, perhaps empty."""

    description: Description
    bucket: "Bucket"
    offset: int

    def _span(self, shard_rank: int, data_rank: int) -> range:
        length, kept = math.prod(self.description.shard.local_shape(shard_rank)), self.bucket.kept(data_rank)
        start, stop = (min(max(edge - self.offset, 0), length) for edge in (kept.start, kept.stop))
        return range(start, stop)

    @property
    def span(self) -> range:
        return self._span(self.description.shard.rank, self.bucket.grid.data.rank())

    def holdings(self) -> list[Holding]:
        """What each rank of the pipeline stage has of this parameter."""
        grid, shards = self.bucket.grid, self.description.shard.size
        return [
            (tensor_rank % shards, self._span(tensor_rank % shards, data_rank))
            for data_rank in range(grid.data.size())
            for tensor_rank in range(grid.tensor.size())
        ]

    def in_whole(self, flat: Tensor) -> Tensor:
        """The parameter's view of a tensor that is laid out like the whole bucket."""
        shape = self.description.shard.local_shape(self.description.shard.rank)
        return flat[self.offset : self.offset + math.prod(shape)].view(shape)

    def in_kept(self, flat: Tensor) -> Tensor:
        """The piece's view of a tensor that is laid out like the master. It is flat unless it is whole."""
        shape, span = self.description.shard.local_shape(self.description.shard.rank), self.span
        start = max(0, self.offset + span.start - self.bucket.kept().start)
        held = flat[start : start + len(span)]
        return held.view(shape) if len(span) == math.prod(shape) else held


class Bucket:
    """Like parameters in one flat tensor, which has the same layout on every tensor rank.

    Attributes:
        weights: what the forward pass reads. Under ZeRO-3 it has no memory between its uses.
        master: the exact values of the part that this rank keeps. In fp32 it is not a separate copy.
        gradient: this rank's sum over its micro-batches, or None while there is none.
        summed: the kept part of the gradient, once it is summed over the data ranks.
    """

    def __init__(
        self, kind: Kind, members: Iterable[Description], grid: Grid, zero: int, device: torch.device
    ):
        self.kind, self.grid, self.zero = kind, grid, zero
        self.pieces: list[Piece] = []
        end = 0
        for member in members:
            self.pieces.append(Piece(member, self, end))
            end += _round_up(_largest_shard(member), ALIGNMENT)
        self.length = _round_up(end, ALIGNMENT * grid.data.size())
        self.is_split = zero == 3 or (zero > 0 and kind.trains)

        self.weights = torch.zeros(self.length, dtype=kind.dtype, device=device)
        self.views = [piece.in_whole(self.weights) for piece in self.pieces]
        self._kept_weights = self.weights[self.kept()]
        if zero == 3:
            self._kept_weights = self._kept_weights.clone()
            self.release()
        self.master = self._kept_weights.to(at_least_fp32(kind.dtype) if kind.trains else kind.dtype)
        self.gradient: Tensor | None = None
        self.summed: Tensor | None = None

    def share(self, data_rank: int | None = None) -> slice:
        """A data rank's equal part of the bucket, by default this rank's."""
        size = self.length // self.grid.data.size()
        start = size * (self.grid.data.rank() if data_rank is None else data_rank)
        return slice(start, start + size)

    def kept(self, data_rank: int | None = None) -> slice:
        return self.share(data_rank) if self.is_split else slice(0, self.length)

    @property
    def copy_groups(self) -> list[dist.ProcessGroup]:
        """Apart from the data ranks, the groups whose ranks hold these same parameters."""
        groups = [self.grid.tensor] if self.kind.on_every_tensor_rank else []
        if self.kind.stages and (across := self.grid.across_stages(self.kind.stages)) is not None:
            groups.append(across)
        return groups

    def make_copies_equal(self) -> None:
        """Once, at the start. From then on they get the same gradient, and so stay bit-equal."""
        for group in self.copy_groups if self.is_split else [self.grid.data, *self.copy_groups]:
            if group.size() > 1:
                dist.broadcast(self.master, group=group, group_src=0)

    def publish(self) -> dist.Work | None:
        """Cast the master for the forward pass. Under ZeRO 1 and 2, also start sending it to the others."""
        if self.master is not self._kept_weights:
            self._kept_weights.copy_(self.master)
        if self.is_split and self.zero < 3 and self.grid.data.size() > 1:
            return _all_gather(self.weights, self._kept_weights, self.grid.data, async_op=True)
        return None

    def allocate(self) -> None:
        self.weights.untyped_storage().resize_(self.weights.nbytes)

    def start_gather(self) -> dist.Work:
        """Under ZeRO-3, start to make `weights` whole."""
        self.allocate()
        return _all_gather(self.weights, self._kept_weights, self.grid.data, async_op=True)

    def release(self) -> None:
        """Take the memory from under `weights`, and so also from every view that autograd has saved."""
        self.weights.untyped_storage().resize_(0)

    def open_gradient(self) -> Tensor:
        """It is made when the first gradient arrives, so that it can take the place of activations."""
        if self.gradient is None:
            self.gradient = self.master.new_zeros(self.length)
        return self.gradient

    def start_sum(self) -> dist.Work | None:
        """Start to sum the gradient over the data ranks, in place. Call `keep_sum` when that is over."""
        gradient, group = self.open_gradient(), self.grid.data
        if group.size() == 1:
            return None
        # gloo's reduce-scatter is an all-reduce of a copy, so there the all-reduce itself costs less.
        if self.is_split and not (gradient.is_cpu and "gloo" in dist.get_backend(group)):
            return _reduce_scatter(gradient[self.share()], gradient, group=group, async_op=True)
        return dist.all_reduce(gradient, group=group, async_op=True)

    def keep_sum(self) -> None:
        arrived, self.gradient = self.open_gradient()[self.kept()], None
        if self.summed is not None:
            self.summed += arrived
        else:  # a view would keep the whole gradient alive, which ZeRO 2 and 3 are there to avoid
            self.summed = arrived.clone() if self.zero >= 2 else arrived


def make_buckets(
    descriptions: Iterable[Description], grid: Grid, zero: int, device: torch.device
) -> list[Bucket]:
    """Buckets in the order of their first parameters, which is the order of the forward pass."""
    contents: list[tuple[Kind, list[Description]]] = []
    filling: dict[Kind, list[Description]] = {}
    for description in descriptions:
        is_vector = len(description.shard.shape) < 2
        kind = Kind(
            block=None if is_vector else description.block,
            is_vector=is_vector,
            dtype=description.dtype,
            trains=description.trains,
            on_every_tensor_rank=description.shard.size < grid.tensor.size(),
            stages=description.stages,
        )
        members = filling.get(kind)
        if members is None or (kind.block is None and sum(map(_largest_shard, members)) >= BUCKET_ELEMENTS):
            members = filling[kind] = []
            contents.append((kind, members))
        members.append(description)
    return [Bucket(kind, members, grid, zero, device) for kind, members in contents]


def publish(buckets: Iterable[Bucket]) -> None:
    """Bring the forward pass's weights up to date with the masters."""
    for work in [bucket.publish() for bucket in buckets]:
        if work is not None:
            work.wait()


def _largest_shard(description: Description) -> int:
    return math.prod(description.shard.local_shape(0))


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
