import pytest
import torch
from torch.testing import assert_close

from megapos.layers.dropout import seeded_dropout, seeds_at, token_seeds
from tests.parallel.harness import compiled

SIDE = 512


def kept(rate, seed=0, first_sample=0, place=0):
    keys = seeds_at(token_seeds(seed, first_sample, 16, SIDE // 16, torch.device("cpu")), [place])[place]
    return seeded_dropout(torch.ones(SIDE, SIDE), keys, rate) != 0


def standardized(rate, **key):
    return (kept(rate, **key).float() - (1 - rate)) / (rate * (1 - rate)) ** 0.5


def assert_standard_normal(scores):
    assert scores.abs().max() < 6
    assert abs(scores.std() - 1) < 5 / (2 * scores.numel()) ** 0.5


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_units_drop_at_the_rate_and_independently_across_tokens_and_columns(rate):
    z = standardized(rate)
    assert abs(z.sum() / SIDE) < 4
    first, second = torch.triu_indices(SIDE, SIDE, 1)
    for lines in (z, z.T):
        assert_standard_normal(lines.sum(1) / SIDE**0.5)
        assert_standard_normal((lines @ lines.T)[first, second] / SIDE**0.5)


@pytest.mark.parametrize("other", [{"seed": 1}, {"place": 1}, {"place": -1}, {"first_sample": 2**32}])
def test_other_seeds_places_and_samples_are_independent(other):
    assert_standard_normal(standardized(0.5) @ standardized(0.5, **other).T / SIDE**0.5)


def test_a_sample_drops_the_same_units_in_any_batch():
    assert torch.equal(kept(0.5, first_sample=8)[: SIDE // 2], kept(0.5)[SIDE // 2 :])


@pytest.mark.inductor
def test_inductor_drops_the_same_units_and_scales_the_rest():
    x, keys = torch.randn(64, 100, requires_grad=True), token_seeds(0, 0, 4, 16, torch.device("cpu"))
    factors = seeded_dropout(torch.ones_like(x), keys, 0.2)
    assert factors.unique().tolist() == [0, 1.25]
    with torch.no_grad():
        assert_close(compiled(seeded_dropout, "inductor")(x, keys, 0.2), x * factors)
    assert_close(torch.autograd.grad(seeded_dropout(x, keys, 0.2).sum(), x)[0], factors)
