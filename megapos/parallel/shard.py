"""How a parameter maps to the full tensor. Everything that needs full tensors reads this one description."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from megapos.parallel.collectives import copy_to_group, gather_from_group
from megapos.parallel.grid import Group, group_rank, group_size
from megapos.parallel.local_state import guard_state_dict


def shard_range(length: int, rank: int, size: int) -> range:
    """The indices that `torch.tensor_split` gives to one of `size` ranks.

    >>> [shard_range(7, rank, 3) for rank in range(3)]
    [range(0, 3), range(3, 5), range(5, 7)]
    """
    each, extra = divmod(length, size)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


@dataclass(frozen=True)
class Shard:
    """A tensor of `shape`, split along `dim` over the ranks of `group`. With no group it is replicated.

    `parts` lists the lengths of matrices that are fused along `dim`, such as Q, K and V. Each is split on
    its own, so that a rank holds its share of every one.
    """

    shape: tuple[int, ...]
    group: Group = None
    dim: int = 0
    parts: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"shard={self.rank + 1}/{self.size} of shape {self.local_shape(self.rank)}"

    @property
    def size(self) -> int:
        """The number of different shards."""
        return group_size(self.group)

    @property
    def rank(self) -> int:
        return group_rank(self.group)

    def ranges(self, rank: int) -> list[range]:
        """The indices along `dim` that a rank holds, one range for each part."""
        ranges, offset = [], 0
        for length in self.parts or (self.shape[self.dim],):
            own = shard_range(length, rank, self.size)
            ranges.append(range(offset + own.start, offset + own.stop))
            offset += length
        return ranges

    def local_shape(self, rank: int) -> tuple[int, ...]:
        if self.size == 1:
            return self.shape
        length = sum([len(own) for own in self.ranges(rank)])
        return (*self.shape[: self.dim], length, *self.shape[self.dim + 1 :])

    def take(self, full: Any, rank: int | None = None) -> Tensor:
        """A rank's shard (by default this one's) of a full tensor, or of anything that slices like one."""
        if self.size == 1:
            return full[...]
        before = (slice(None),) * self.dim
        ranges = self.ranges(self.rank if rank is None else rank)
        return torch.cat([full[(*before, slice(own.start, own.stop))] for own in ranges], self.dim)

    def copy_rows(self, local: Tensor, rows: Tensor, first_row: int) -> None:
        """Copy into this rank's shard what it holds of some rows of the full tensor, with no copy between."""
        ranges = self.ranges(self.rank)
        for own, part in zip(ranges, local.split([len(own) for own in ranges], self.dim), strict=True):
            if self.dim > 0:
                part[first_row : first_row + len(rows)].copy_(rows.narrow(self.dim, own.start, len(own)))
            elif (start := max(own.start, first_row)) < (stop := min(own.stop, first_row + len(rows))):
                part[start - own.start : stop - own.start].copy_(rows[start - first_row : stop - first_row])

    def take_span(self, full: Any, span: range) -> Tensor:
        """A span of this rank's flattened shard. Only the rows that hold it are read.

        >>> Shard((3, 2)).take_span(torch.arange(6).view(3, 2), range(1, 4))
        tensor([1, 2, 3])
        """
        width = max(1, math.prod(self.local_shape(self.rank)[1:]))
        first, last = span.start // width, -(-span.stop // width)
        if not self.shape:
            first, rows = 0, full[...]
        elif self.size == 1 or self.dim > 0:
            rows = self.take(full[first:last])
        else:
            blocks, before = [], 0
            for own in self.ranges(self.rank):
                wanted = own[max(first - before, 0) : max(last - before, 0)]
                blocks.append(full[wanted.start : wanted.stop])
                before += len(own)
            rows = torch.cat(blocks)
        return rows.flatten()[span.start - first * width : span.stop - first * width]

    def merge(self, shards: Sequence[Tensor], dim: int) -> Tensor:
        """Join every rank's shard, or tensors that are split in the same way along `dim`."""
        if self.size == 1:
            return shards[0]
        split = [
            shard.split([len(own) for own in self.ranges(rank)], dim) for rank, shard in enumerate(shards)
        ]
        return torch.cat([pieces[part] for part in range(len(split[0])) for pieces in split], dim)

    def gather(self, local: Tensor, dim: int) -> Tensor:
        """All-gather a tensor that is split like this one along its `dim`. Differentiable."""
        if self.size == 1:
            return local
        lengths = [self.local_shape(rank)[self.dim] for rank in range(self.size)]
        padding = (0, 0) * (local.dim() - 1 - dim % local.dim()) + (0, lengths[0] - local.shape[dim])
        padded = gather_from_group(F.pad(local, padding).unsqueeze(0), self.group, 0).unbind()
        return self.merge([padded[rank].narrow(dim, 0, lengths[rank]) for rank in range(self.size)], dim)


class GroupModule(nn.Module):
    """A module that holds a process group, and declares in `shards` which of its parameters are split.

    Attributes:
        sums_partial_gradients: whether the backward pass sums the gradients of `partial_parameters` over the
            group. A trainer switches this off if it sums them itself, in one message a step.
    """

    sums_partial_gradients = True

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group
        self.shards: dict[str, Shard] = {}
        guard_state_dict(self)

    def new_shard(
        self, name: str, shard: Shard, device: Device = None, dtype: torch.dtype | None = None
    ) -> nn.Parameter:
        """Declare the parameter `name`, and return uninitialised storage for this rank's share of it."""
        self.shards[name] = shard
        return nn.Parameter(torch.empty(shard.local_shape(shard.rank), device=device, dtype=dtype))

    def partial_parameters(self) -> list[nn.Parameter]:
        """Replicated parameters that each rank uses on different data, so that its gradient is partial."""
        return []

    def with_summed_gradient(self, parameter: Tensor) -> Tensor:
        """One of `partial_parameters`, as the forward pass must use it."""
        return copy_to_group(parameter, self.group) if self.sums_partial_gradients else parameter

    # DeepSpeed's gradient norm is wrong unless sharded parameters carry a flag. Torch drops attributes
    # whenever it makes a parameter anew, so each of the three ways in which that happens sets it again.
    def _flag_shards(self) -> Self:
        for name, shard in self.shards.items():
            if (parameter := self._parameters.get(name)) is not None:
                parameter.tensor_model_parallel = shard.size > 1  # type: ignore[attr-defined]
        return self

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._flag_shards()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(fn, recurse)._flag_shards()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.group)] = self.group  # a copy talks to the same ranks
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return duplicate._flag_shards()


def full_shape(parameter: Tensor) -> tuple[int, ...]:
    """A parameter's shape, also while ZeRO-3 has partitioned it and left an empty tensor in its place."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def parameter_shards(module: nn.Module) -> dict[Tensor, Shard]:
    """The description of each parameter of any torch module, by identity, since wrappers change names."""
    shards: dict[Tensor, Shard] = {
        parameter: Shard(full_shape(parameter)) for parameter in module.parameters()
    }
    for owner in module.modules():
        if isinstance(owner, GroupModule):
            own = owner.named_parameters(recurse=False)
            shards.update({parameter: owner.shards[name] for name, parameter in own if name in owner.shards})
    return shards


def named_shards(module: nn.Module) -> dict[str, Shard]:
    """The same by name. A tied parameter appears under each of its names."""
    shards = parameter_shards(module)
    return {name: shards[parameter] for name, parameter in module.named_parameters(remove_duplicate=False)}
