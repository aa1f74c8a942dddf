import pytest
import torch
from torch import nn
from torch.testing import assert_close

from megapos import ColumnParallelLinear, RowParallelLinear, Shard, full_state_dict, load_full_state_dict
from tests.parallel.harness import on_ranks, own, randomized


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("parts", [(), (4, 1, 2)])
@on_ranks(None, 3, 4)
def test_shards_follow_tensor_split_in_each_part_and_gather_back(group, dim, parts):
    full, shard = torch.randn(7, 7), Shard((7, 7), group, dim, parts)
    expected = torch.cat([own(part, group, dim) for part in full.split(parts or 7, dim)], dim)
    assert torch.equal(shard.take(full), expected)
    assert shard.local_shape(shard.rank) == expected.shape
    assert torch.equal(shard.gather(expected, dim), full)


def mixed(group):
    return nn.Sequential(
        ColumnParallelLinear(3, 5, group=group), RowParallelLinear(5, 4, group=group), nn.BatchNorm1d(4)
    )


@on_ranks(None, 3)
def test_a_full_state_dict_is_a_copy_of_the_dense_one(group):
    dense, model = (
        randomized(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 4), nn.BatchNorm1d(4))),
        mixed(group),
    )
    dense(torch.randn(6, 3))
    load_full_state_dict(model, dense.state_dict())
    state = full_state_dict(model)
    randomized(model)
    assert_close(state, dense.state_dict(), atol=0, rtol=0)


@on_ranks(2)
def test_a_state_that_does_not_fit_is_refused_before_any_change(group):
    model = mixed(group)
    before, other = full_state_dict(model), full_state_dict(mixed(group))
    for state, message in [
        (other | {"1.weight": model[1].weight}, r"1.weight has shape.*\(4, 5\)"),
        (other | {"extra": torch.ones(1)}, r"unexpected \['extra'\]"),
        ({name: value for name, value in other.items() if name != "2.bias"}, r"missing \['2.bias'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_full_state_dict(model, state)
    assert_close(full_state_dict(model), before, atol=0, rtol=0)


@on_ranks(2)
def test_loading_into_a_meta_module_is_refused(group):
    with pytest.raises(ValueError, match="to_empty"):
        load_full_state_dict(mixed(group).to("meta"), full_state_dict(mixed(group)))
