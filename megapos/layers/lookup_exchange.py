"""Looks up rows of a sharded table for ranks that each want different ones.

Every rank asks for each of its ids once. One small all-gather tells all ranks how many ids each asks of each.
One all-to-all then takes the ids to the ranks that own them, and a second brings the rows back. The backward
pass sends the rows' gradients to their owners, where those of all ranks add up.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megapos.layers.checks import INDEX_TYPES
from megapos.parallel.collectives import all_gather, exchange_over_group
from megapos.parallel.shard import Shard


def look_up_at_owners(ids: Tensor, table: Shard, look_up: Callable[[Tensor], Tensor]) -> Tensor:
    """The rows `[..., width]` for this rank's `ids`. `look_up` gives the rows of ids that this rank owns."""
    wanted, places = ids.long().unique(return_inverse=True)  # sorted, and so in the order of their owners
    counts = _request_counts(wanted, ids.dtype in INDEX_TYPES, table)
    asked, served = counts[table.rank], [row[table.rank] for row in counts]
    requests = exchange_over_group(wanted, table.group, asked, served)
    return F.embedding(places, exchange_over_group(look_up(requests), table.group, served, asked))


def _request_counts(wanted: Tensor, is_index: bool, table: Shard) -> list[list[int]]:
    """`[asking rank][owner]`. The same message reports bad ids, so that all ranks fail and none waits."""
    rows = table.shape[0]
    edges = wanted.new_tensor([*(table.ranges(rank)[0].start for rank in range(table.size)), rows])
    extremes = wanted[[0, -1]] if len(wanted) else wanted.new_zeros(2)
    report = torch.cat([wanted.new_tensor([is_index]), extremes, torch.searchsorted(wanted, edges).diff()])
    counts = []
    for rank, row in enumerate(all_gather(report.unsqueeze(0), table.group).tolist()):
        has_index_type, lowest, highest, *by_owner = row
        if not has_index_type:
            raise ValueError(f"a token id must be int32 or int64, but rank {rank} gave another type")
        if lowest < 0 or highest >= rows:
            raise ValueError(
                f"a token id must be at least 0 and below the size {rows}, but got "
                f"{lowest if lowest < 0 else highest} on rank {rank}"
            )
        counts.append(by_owner)
    return counts
