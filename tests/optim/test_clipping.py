import pytest
import torch
from torch import nn

from megapos import RowParallelLinear, clip_grad_norm_
from tests.parallel.harness import on_ranks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("limit", "factor"), [(6.5, 0.5), (100, 1)])
@on_ranks(2, 3)
def test_shards_all_count_and_replicas_count_once(group, limit, factor, dtype):
    layer = RowParallelLinear(2, 1, group=group).to(dtype)
    layer.weight.grad = torch.full_like(layer.weight, 3 + group.rank())
    layer.bias.grad = torch.full_like(layer.bias, 12)
    assert clip_grad_norm_(layer, limit) == 13
    assert layer.bias.grad.item() == pytest.approx(12 * factor)
    assert layer.weight.grad.flatten().tolist() == pytest.approx(
        [[3 * factor], [4 * factor], []][group.rank()]
    )


@on_ranks(2)
def test_a_rank_without_gradients_still_takes_part(group):
    layer = RowParallelLinear(2, 1, group=group)
    if group.rank():
        layer.weight.grad = torch.full_like(layer.weight, 4)
    assert clip_grad_norm_(layer, 1) == 4


def test_the_norm_of_a_large_gradient_does_not_drift():
    layer = nn.Linear(2000, 2000, bias=False)
    layer.weight.grad = torch.randn_like(layer.weight)
    exact = layer.weight.grad.double().norm().item()
    assert clip_grad_norm_(layer, 1).item() == pytest.approx(exact, rel=1e-6)
