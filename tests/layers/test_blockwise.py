"""Drawing a shard by blocks of rows, against the same `init_method` on an ordinary full tensor."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from megapos import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding, full_state_dict
from megapos.layers import blockwise
from tests.parallel.harness import on_ranks


def with_own_seed(tensor):
    with torch.random.fork_rng():
        torch.manual_seed(5)
        tensor.normal_().mul_(3)


def with_draws_between(tensor):
    tensor.uniform_()
    tensor.normal_(std=torch.rand(()).item())
    tensor.add_(torch.rand(()).item())


def through_numpy(tensor):
    tensor.normal_().numpy()[1] = 7


def replacing_data(tensor):
    tensor.data = torch.randn(tensor.shape)


ELEMENTWISE = [
    nn.init.normal_,
    nn.init.uniform_,
    nn.init.xavier_uniform_,
    nn.init.xavier_normal_,
    nn.init.kaiming_uniform_,
    nn.init.zeros_,
    nn.init.ones_,
    partial(nn.init.kaiming_normal_, mode="fan_out"),
    partial(nn.init.constant_, val=0.3),
    lambda t: nn.init.normal_(t, std=1 / math.sqrt(t.shape[1])),
    lambda t: t.data.normal_().clamp_(-1, 1).div_(t.size(0)),
    lambda t: t.normal_(generator=torch.Generator().manual_seed(3)).mul_(0.1),
    with_own_seed,
    with_draws_between,
]
WHOLE = [
    nn.init.orthogonal_,
    nn.init.eye_,
    partial(nn.init.trunc_normal_, a=-1, b=1),
    partial(nn.init.sparse_, sparsity=0.5),
    lambda t: t.normal_().mul_(2).div_(t.norm()),
    lambda t: t.normal_().div_(t.norm().item()),
    lambda t: t.uniform_().mul_(torch.arange(t.shape[1])),
    lambda t: t.copy_(torch.randn(t.shape)),
    lambda t: torch.randn(t.shape, out=t),
    lambda t: nn.init.zeros_(nn.init.normal_(t)[0]),
    through_numpy,
    replacing_data,
]


def small_blocks():
    return mock.patch.object(blockwise, "BLOCK_ELEMENTS", 64)


@pytest.mark.parametrize("shape", [(49, 5), (37, 24), (3, 101)])
@on_ranks(None, 3)
def test_blocks_give_the_values_and_the_generator_of_one_full_draw(group, shape):
    rows, columns = shape
    builds = [
        partial(ColumnParallelLinear, columns, rows, parts=(1, rows - 1)),
        partial(RowParallelLinear, columns, rows, dtype=torch.bfloat16),
    ]
    for index, method in enumerate(ELEMENTWISE + WHOLE):
        torch.manual_seed(1)
        method(expected := torch.empty(shape))
        state = torch.get_rng_state()
        for build in builds:
            torch.manual_seed(1)
            with small_blocks():
                layer = build(group=group, init_method=(counted := mock.Mock(side_effect=method)))
            weight = full_state_dict(layer)["weight"]
            assert torch.equal(weight, expected.to(weight.dtype)), index
            assert torch.equal(torch.get_rng_state(), state), index
            assert counted.call_count == 1


def test_blocks_of_the_real_size_give_the_values_of_one_full_draw():
    expected = torch.empty(2001, 401).normal_(std=0.02)
    torch.manual_seed(0)
    assert torch.equal(VocabParallelEmbedding(2001, 401).weight, expected)


def test_a_large_layer_can_be_built_of_fake_tensors():
    with FakeTensorMode():
        assert ColumnParallelLinear(1000, 2000).weight.shape == (2000, 1000)


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor:
            self.storages[result.untyped_storage().data_ptr()] = result.untyped_storage()
        return result

    def sizes(self):
        return sorted(storage.nbytes() for storage in self.storages.values())


@on_ranks(4)
def test_an_elementwise_method_makes_no_large_tensor_but_the_shard(group):
    for index, method in enumerate(ELEMENTWISE):
        with small_blocks(), Allocations() as allocations:
            layer = VocabParallelEmbedding(2048, 8, group=group, init_method=method)
        *others, largest = allocations.sizes()
        assert largest == layer.weight.nbytes, index
        assert max(others) < largest / 2, index
