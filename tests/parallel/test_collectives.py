import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from megapos import Grid
from megapos.parallel import collectives
from tests.parallel.harness import on_ranks, own


@pytest.mark.parametrize("dim", [0, -1])
@on_ranks(1, 3)
def test_each_collective_has_its_mirror_image_as_gradient(group, dim):
    each = torch.randn(group.size(), 6, 3)
    mine, total, joined = each[group.rank()], each.sum(0), torch.cat(each.unbind(), dim)
    for function, arguments, x, y, upstream, grad in [
        (collectives.copy_to_group, (), total, total, mine, total),
        (collectives.reduce_from_group, (), mine, total, total, total),
        (collectives.split_over_group, (dim,), joined, mine, mine, joined),
        (collectives.gather_from_group, (dim,), mine, joined, joined, mine),
        (collectives.reduce_over_group, (dim,), mine, own(total, group, dim), own(total, group, dim), total),
    ]:
        leaf = x.clone().requires_grad_()
        result = function(leaf, group, *arguments)
        result.backward(upstream)
        assert_close((leaf, result, leaf.grad), (x, y, grad))


@pytest.mark.parametrize(
    ("tensor", "pipeline", "expected"),
    [
        (2, 1, [[0, 1], [1, 3], [0, 1, 2, 3], None]),
        (2, 2, [[0, 1], [1], [0, 1], [1, 3]]),
        (1, 4, [[1], [1], [1], None]),
    ],
)
def test_the_grid_puts_tensor_ranks_side_by_side(ranks, tensor, pipeline, expected):
    def members(_):
        grid = Grid(tensor, pipeline)
        groups = grid.tensor, grid.data, grid.stage, grid.ends
        return [group and dist.get_process_group_ranks(group) for group in groups]

    assert ranks(4, members)[1] == expected


@pytest.mark.parametrize("tensor", [3, 0])
@on_ranks(2)
def test_a_grid_must_fit_the_ranks(group, tensor):
    with pytest.raises(ValueError, match=f"tensor={tensor}.*2 ranks"):
        Grid(tensor)
