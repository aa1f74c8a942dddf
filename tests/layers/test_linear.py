import pytest
import torch
from torch import nn
from torch.testing import assert_close

from megapos import ColumnParallelLinear, RowParallelLinear, load_full_state_dict
from tests.parallel.harness import assert_same_grads, compiled, on_ranks, own


def pair(group, inner=7, bias=True, **options):
    dense = nn.Sequential(nn.Linear(5, inner, bias), nn.Tanh(), nn.Linear(inner, 4, bias))
    sharded = nn.Sequential(
        ColumnParallelLinear(5, inner, bias, group=group, **options),
        nn.Tanh(),
        RowParallelLinear(inner, 4, bias, group=group, **options),
    )
    load_full_state_dict(sharded, dense.state_dict())
    return sharded, dense


def assert_same_pass(sharded, dense, shape, cut=lambda tensor: tensor, run=None):
    x = torch.randn(shape, requires_grad=True)
    mine = cut(x).detach().requires_grad_()
    actual, expected = (run or sharded)(mine), dense(x)
    upstream = torch.randn_like(expected)
    actual.backward(cut(upstream))
    expected.backward(upstream)
    assert_close((actual, mine.grad), (cut(expected), cut(x.grad)))
    assert_same_grads(sharded, dense)


@pytest.mark.parametrize(("inner", "bias"), [(7, True), (2, True), (6, False)])
@on_ranks(None, 2, 3)
def test_a_column_and_a_row_layer_equal_two_linears(group, inner, bias):
    for shape in [(5,), (0, 5), (2, 3, 5)]:
        assert_same_pass(*pair(group, inner, bias), shape)


@pytest.mark.parametrize("parts", [(), (4, 1, 2)])
@on_ranks(3)
def test_gathered_output_equals_a_linear(group, parts):
    dense, layer = nn.Linear(5, 7), ColumnParallelLinear(5, 7, group=group, gather_output=True, parts=parts)
    load_full_state_dict(layer, dense.state_dict())
    assert_same_pass(layer, dense, (2, 3, 5))


@pytest.mark.parametrize("sequence_parallel", [False, True])
@on_ranks(None, 2)
def test_outputs_may_be_changed_in_place(group, sequence_parallel):
    for bias in (True, False):
        sharded, dense = pair(group, bias=bias, sequence_parallel=sequence_parallel)
        for model in (sharded, dense):
            model[1] = nn.ReLU(inplace=True)
            model.append(nn.ReLU(inplace=True))
        assert_same_pass(
            sharded, dense, (2, 4, 5), lambda x: own(x, group if sequence_parallel else None, -2)
        )


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)])
@on_ranks(2)
def test_sequence_parallelism_equals_dense_and_keeps_only_the_slice(group, backend):
    sharded, dense = pair(group, inner=6, sequence_parallel=True)
    run, saved = compiled(sharded, backend) if backend else sharded, []

    def recorded(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            return run(x)

    assert_same_pass(sharded, dense, (2, 22, 5), lambda x: own(x, group, -2), recorded)
    sizes = {tensor.numel() for tensor in saved}
    assert 2 * 11 * 5 in sizes
    assert 2 * 22 * 5 not in sizes


@on_ranks(2)
def test_bad_inputs_are_refused(group):
    with pytest.raises(ValueError, match="gather_output=False"):
        RowParallelLinear(6, 4, group=group)(torch.ones(2, 6))
    with pytest.raises(ValueError, match="sequence of 3"):
        RowParallelLinear(6, 4, group=group, sequence_parallel=True)(torch.ones(3, 3))
    with pytest.raises(ValueError, match="add up"):
        ColumnParallelLinear(4, 6, group=group, parts=(2, 2))
    with pytest.raises(ValueError, match="int64"):
        ColumnParallelLinear(4, 6, group=group)(torch.ones(2, 4, dtype=torch.int64))
