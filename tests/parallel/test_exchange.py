import pytest
import torch
from torch.testing import assert_close

from megapos import Grid, Shard
from megapos.parallel.exchange import Exchange
from megapos.parallel.shard import shard_range
from tests.parallel.harness import on_ranks


def spans_of(lengths, stage, group):
    """ZeRO 1 and 2 cut the concatenation of all tensors; ZeRO 3 cuts each."""
    if stage == 0:
        return [range(length) for length in lengths]
    if stage == 3:
        return [shard_range(length, group.rank(), group.size()) for length in lengths]
    cut, spans = shard_range(sum(lengths), group.rank(), group.size()), []
    for index, length in enumerate(lengths):
        spans.append(
            range(*(min(max(end - sum(lengths[:index]), 0), length) for end in (cut.start, cut.stop)))
        )
    return spans


@pytest.mark.parametrize("stage", [0, 1, 3])
@pytest.mark.parametrize("tensor", [1, 2, 4])
@on_ranks(4)
def test_each_tensor_is_whole_on_one_rank_and_returns_to_all_holders(group, tensor, stage):
    grid = Grid(tensor)
    shards = [
        Shard((7, 3), grid.tensor, 0, (4, 1, 2)),
        Shard((3, 5), grid.tensor, 1),
        Shard((4, 4)),
        Shard((1, 2), grid.tensor),
        Shard((9, 5), grid.tensor),
    ]
    fulls = [torch.randn(shard.shape) for shard in shards]
    flats = [shard.take(full).flatten() for shard, full in zip(shards, fulls, strict=True)]
    spans = spans_of([len(flat) for flat in flats], stage, grid.data)
    pieces = [flat[span.start : span.stop].clone() for flat, span in zip(flats, spans, strict=True)]
    expected = [2 * piece for piece in pieces]

    everyones = [None] * 4
    own = [(shard.rank, span) for shard, span in zip(shards, spans, strict=True)]
    torch.distributed.all_gather_object(everyones, own, group=group)
    taken = [shard.take_span(*pair) for shard, *pair in zip(shards, fulls, spans, strict=True)]
    assert_close(taken, pieces)

    exchange = Exchange(shards, list(zip(*everyones, strict=True)), group)
    owned = dict(exchange.gather(pieces))
    assert_close(owned, {index: fulls[index] for index in owned})
    owners = torch.tensor([index in owned for index in range(5)]).int()
    torch.distributed.all_reduce(owners, group=group)
    assert owners.tolist() == [1] * 5
    assert 1 <= len(owned) <= 2
    exchange.scatter({index: 2 * full for index, full in owned.items()}, pieces)
    assert_close(pieces, expected)
