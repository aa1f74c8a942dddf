"""A low-rank adapter (Hu et al., 2021): a linear layer computes with `W + scale * B A` in place of `W`.

The adapter is split as its layer is. A column layer has a share of the rows of `W`, and so of `B`; a row
layer has a share of its columns, and so of `A`. The other factor is replicated. So the adapter's term joins
the layer's own before the layer's collective, and needs none of its own.
"""

import math
from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor, nn

from megapos.layers.init import draw_shard
from megapos.parallel.grid import group_size
from megapos.parallel.shard import GroupModule, Shard, shard_range


class Adapter(GroupModule):
    """The factors of one layer. Each of the projections that are fused in it has a pair of its own.

    They are named `a_N` and `b_N`, where N is the projection's first row in the full weight.

    Args:
        weight: how the layer's weight is split.
        parts: the indices of the fused projections to adapt.
    """

    def __init__(
        self,
        weight: Shard,
        parts: Collection[int],
        rank: int,
        scale: float,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(weight.group)
        self.rank, self.scale = rank, scale
        self._local_rows: dict[int, int] = {}  # of every projection, by its first row
        rows, columns = weight.shape
        a_group, b_group = (None, weight.group) if weight.dim == 0 else (weight.group, None)
        first = 0
        for index, length in enumerate(weight.parts or (rows,)):
            a, b = Shard((rank, columns), a_group, 1), Shard((length, rank), b_group, 0)
            self._local_rows[first] = len(shard_range(length, b.rank, b.size))
            for name, shard in {f"a_{first}": a, f"b_{first}": b}.items() if index in parts else ():
                self.register_parameter(name, self.new_shard(name, shard, device, dtype))
            first += length
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """`B` starts at zero, so that the model starts as its base. `A` is drawn as in `nn.Linear`."""
        for name, parameter in self.named_parameters():
            if name.startswith("a_"):
                bound = 1 / math.sqrt(self.shards[name].shape[1])
                draw_shard(parameter, self.shards[name], partial(nn.init.uniform_, a=-bound, b=bound))
            else:
                nn.init.zeros_(parameter)

    def partial_parameters(self) -> list[nn.Parameter]:
        replicated = [p for name, p in self.named_parameters() if self.shards[name].size == 1]
        return replicated if group_size(self.group) > 1 else []

    def factors(self) -> tuple[Tensor, Tensor]:
        """This rank's `A` and `B` for the whole layer: the `a` stacked, and the `b` along a diagonal."""

        def used(name: str) -> Tensor:
            parameter = getattr(self, name)
            return self.with_summed_gradient(parameter) if self.shards[name].size == 1 else parameter

        if len(self._local_rows) == 1:
            return used("a_0"), used("b_0")
        a = torch.cat([used(f"a_{first}") for first in self._local_rows if f"a_{first}" in self.shards])
        blocks = [
            used(f"b_{first}") if f"b_{first}" in self.shards else a.new_zeros(rows, 0)
            for first, rows in self._local_rows.items()
        ]
        return a, torch.block_diag(*blocks)

    def extra_repr(self) -> str:
        return f"rank={self.rank}, scale={self.scale:g}"
