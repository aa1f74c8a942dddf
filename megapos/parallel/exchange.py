"""Makes scattered tensors whole, each on one rank, so that the ranks share the work and the memory."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from megapos.parallel.collectives import all_gather, all_to_all
from megapos.parallel.grid import Group, group_rank, group_size
from megapos.parallel.shard import Shard

Holding = tuple[int, range]
"""What a rank has of a tensor: which shard, and which span of that shard when it is flattened."""


def shard_holdings(shards: Sequence[Shard], group: Group, device: torch.device) -> list[list[Holding]]:
    """The holdings where every rank has a whole shard. One all-gather tells which."""
    own = torch.tensor([shard.rank for shard in shards], device=device)
    table = all_gather(own.unsqueeze(1), group, dim=1).tolist()
    return [
        [(index, range(math.prod(shard.local_shape(index)))) for index in row]
        for shard, row in zip(shards, table, strict=True)
    ]


class Exchange:
    """Moves a list of tensors between the ranks that hold pieces of them and one owner for each.

    Tensor parallelism cuts a tensor into shards, and ZeRO cuts each flattened shard again. So a rank's
    *piece* is a span of one flattened shard. A span may be empty, and several ranks may hold the same one.
    Tensors travel in rounds of one all-to-all, in which every rank owns at most one, largest first.

    Args:
        shards: each tensor's description, in the same order on every rank of `group`.
        holdings: for each tensor, what each rank of `group` holds of it.
    """

    def __init__(self, shards: Sequence[Shard], holdings: Sequence[Sequence[Holding]], group: Group) -> None:
        self.shards, self.holdings, self.group = shards, holdings, group
        self.rank, self.size = group_rank(group), group_size(group)
        order = sorted(range(len(shards)), key=lambda index: -math.prod(shards[index].shape))
        self.rounds = [order[start : start + self.size] for start in range(0, len(order), self.size)]

    def gather(self, pieces: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
        """Yield the index and the full value of each tensor that this rank owns. Run it to its end."""
        for indices in self.rounds:
            counts = [self._sent_counts(index, owner) for owner, index in enumerate(indices)]
            sent = [pieces[i].flatten()[: count[self.rank]] for i, count in zip(indices, counts, strict=True)]
            received = self._all_to_all(sent, counts[self.rank] if self.rank < len(indices) else [], sent[0])
            if self.rank < len(indices):
                yield indices[self.rank], self._assemble(indices[self.rank], received)

    def scatter(self, owned: Mapping[int, Tensor], pieces: Sequence[Tensor]) -> None:
        """Overwrite every rank's pieces with the owners' full tensors."""
        for indices in self.rounds:
            sent = []
            if self.rank < len(indices):
                index = indices[self.rank]
                shard = self.shards[index]
                flat = [shard.take(owned[index], rank).flatten() for rank in range(shard.size)]
                sent = [flat[rank][span.start : span.stop] for rank, span in self.holdings[index]]
            targets = [pieces[index] for index in indices]
            received = self._all_to_all(sent, [target.numel() for target in targets], targets[0])
            for target, values in zip(targets, received, strict=False):
                target.copy_(values.view_as(target))

    def _sent_counts(self, index: int, owner: int) -> list[int]:
        """How many elements each rank sends to the owner. Of several with one span, the nearest sends."""
        counts, seen = [0] * self.size, set()
        for rank in sorted(range(self.size), key=lambda rank: abs(rank - owner)):
            if (holding := self.holdings[index][rank]) not in seen:
                seen.add(holding)
                counts[rank] = len(holding[1])
        return counts

    def _assemble(self, index: int, received: Sequence[Tensor]) -> Tensor:
        shard = self.shards[index]
        spans: list[dict[int, Tensor]] = [{} for _ in range(shard.size)]
        for (shard_rank, span), values in zip(self.holdings[index], received, strict=True):
            if len(values):
                spans[shard_rank][span.start] = values
        flat = [_joined([found[start] for start in sorted(found)], received[0]) for found in spans]
        return shard.merge([part.view(shard.local_shape(rank)) for rank, part in enumerate(flat)], shard.dim)

    def _all_to_all(self, sent: list[Tensor], counts: list[int], like: Tensor) -> Sequence[Tensor]:
        if self.size == 1:
            return sent
        sent_counts = [len(values) for values in sent] + [0] * (self.size - len(sent))
        counts = counts + [0] * (self.size - len(counts))
        return all_to_all(_joined(sent, like), self.group, sent_counts, counts).split(counts)


def _joined(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat([like.new_empty(0), *tensors])
