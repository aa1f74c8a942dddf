import math

import pytest
import torch
from torch import nn

import megapos
from megapos import full_state_dict, init_method_normal, scaled_init_method_normal
from megapos.layers.named_draws import CPU, children_first, fill_blank
from tests.parallel.harness import on_ranks, randomized

LAYERS = {
    "VocabParallelEmbedding": (7, 5),
    "VocabParallelHead": (7, 5, True),
    "ColumnParallelLinear": (5, 7),
    "RowParallelLinear": (5, 7),
}


@pytest.mark.parametrize("name", LAYERS)
@on_ranks(None, 3)
def test_any_init_method_draws_what_it_would_on_the_full_tensor(group, name):
    for method in (nn.init.xavier_uniform_, nn.init.kaiming_normal_, nn.init.orthogonal_, nn.init.eye_):
        torch.manual_seed(1)
        expected = [method(torch.empty(7, 5)) for _ in range(2)]
        torch.manual_seed(1)
        layer = getattr(megapos, name)(*LAYERS[name], group=group, init_method=method)
        for weight in expected:
            state = full_state_dict(layer)
            assert torch.equal(state.pop("weight"), weight)
            assert not any(bias.any() for bias in state.values())
            for parameter in layer.parameters():
                nn.init.ones_(parameter)
            layer.reset_parameters()


@pytest.mark.parametrize(
    ("method", "std"),
    [(init_method_normal(0.5), 0.5), (scaled_init_method_normal(0.5, 6), 0.5 / math.sqrt(12))],
)
def test_normal_methods_have_the_stated_spread(method, std):
    values = method(torch.empty(100_000))
    assert values.std().item() == pytest.approx(std, rel=0.01)
    assert values.mean().abs() < 0.01 * std


def reset_by_name(model, seed, prefix=""):
    for name, module in children_first(model.to("meta"), prefix):
        fill_blank(module, name, CPU, seed)


def test_a_reset_by_name_ignores_other_modules_and_the_global_generator():
    both = randomized(nn.ModuleDict({name: nn.Linear(3, 3) for name in "ab"}))
    alone, state = nn.Linear(3, 3), torch.get_rng_state()
    reset_by_name(both, seed=1)
    reset_by_name(alone, seed=1, prefix="b")
    assert torch.equal(both.b.weight, alone.weight)
    assert not torch.equal(both.a.weight, alone.weight)
    assert torch.equal(torch.get_rng_state(), state)
