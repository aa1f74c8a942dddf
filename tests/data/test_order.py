import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megapos.data.order import blend, keyed_hash, sample_order

SEEDS = st.integers(-(2**70), 2**70)
WEIGHTS = st.lists(st.floats(0.001, 1000), min_size=1, max_size=9)


def epoch(size, number, seed):
    return sample_order(np.arange(size) + number * size, np.array([size]), [1], seed)[1].tolist()


def test_the_hash_is_splitmix64():
    reference = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert keyed_hash(np.array([1234567], np.uint64), np.arange(3)).tolist() == reference


@given(st.integers(1, 3000), st.integers(0, 10**9), SEEDS)
def test_each_epoch_visits_every_sample_once(size, number, seed):
    assert sorted(epoch(size, number, seed)) == list(range(size))


@given(st.integers(20, 300), st.integers(0, 10**9), SEEDS)
def test_each_epoch_and_each_seed_has_its_own_order(size, number, seed):
    orders = [epoch(size, number, seed), epoch(size, number + 1, seed), epoch(size, number, seed + 1)]
    assert len(set(map(tuple, orders))) == 3


def test_the_order_is_well_mixed():
    order = np.array(epoch(20_000, 0, 0))
    for other in (np.arange(20_000), np.roll(order, 1), np.roll(order, 142), epoch(20_000, 1, 0)):
        assert abs(np.corrcoef(order, other)[0, 1]) < 0.03
    firsts = sample_order(np.arange(10_000) * 10, np.array([10]), [1], 0)[1]
    assert np.abs(np.bincount(firsts) - 1000).max() < 120


@given(WEIGHTS, st.integers(0, 10**15), st.integers(1, 500))
def test_a_blend_keeps_its_weights_over_any_stretch_and_skips_nothing(weights, first, count):
    source, turn = blend(np.arange(first, first + count), weights)
    for i, weight in enumerate(weights):
        error = abs((source == i).sum() - count * weight / sum(weights))
        assert error <= math.ceil(math.log2(len(weights))) + 1e-5
        assert (np.diff(turn[source == i]) == 1).all()


@given(st.lists(st.integers(1, 30), min_size=2, max_size=4), SEEDS)
def test_each_source_of_a_blend_has_whole_epochs(sizes, seed):
    source, sample, keys = sample_order(np.arange(600), np.array(sizes), range(1, len(sizes) + 1), seed)
    for i, size in enumerate(sizes):
        for visited in sample[source == i][: 2 * size].reshape(2, size):
            assert sorted(visited) == list(range(size))
    assert len(set(keys.tolist())) == 600
