import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from megapos import SinePositionalEmbedding, sinusoid_encoding
from megapos.layers import sinusoid
from tests.parallel.harness import on_ranks


def formula(positions, dim, layout="halves", base=10000.0, amplitude=1.0):
    def value(p, k):
        angle = p / base ** ((k if layout == "per_column" else k - k % 2) / dim)
        return amplitude * (math.cos(angle) if k % 2 else math.sin(angle))

    columns = sorted(range(dim), key=lambda k: k % 2) if layout == "halves" else range(dim)
    return torch.tensor([[value(p, k) for k in columns] for p in positions], dtype=torch.float64)


@pytest.mark.parametrize("layout", ["halves", "interleaved", "per_column"])
@given(
    positions=st.lists(st.integers(0, 10**7), min_size=1, max_size=4),
    dim=st.integers(1, 20),
    base=st.floats(5000, 20000),
    amplitude=st.floats(0.1, 10),
)
def test_encoding_follows_the_scalar_formula(layout, positions, dim, base, amplitude):
    actual = sinusoid_encoding(torch.tensor(positions), dim, layout=layout, base=base, amplitude=amplitude)
    assert_close(actual.double(), formula(positions, dim, layout, base, amplitude), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("halves", [0.8415, 0.0100, 0.5403, 1.0000]),
        ("interleaved", [0.8415, 0.5403, 0.0100, 1.0000]),
        ("per_column", [0.8415, 0.9950, 0.0100, 1.0000]),
        ("interleaved", [0.8415, 0.5403, 0.0251, 0.9997, 0.0006]),
    ],
)
def test_position_one_has_the_known_values(layout, expected):
    layer = SinePositionalEmbedding(2, len(expected), layout=layout)
    assert layer(torch.tensor(1)).tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("dim", [1, 3, 5])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3, 4)])
def test_any_width_and_shape_of_positions_work(dim, shape):
    for layout in sinusoid.LAYOUTS:
        assert sinusoid_encoding(torch.ones(shape), dim, layout=layout).shape == (*shape, dim)


def test_the_table_is_exact_at_position_100000():
    actual = SinePositionalEmbedding(100_001, 6)(torch.tensor([100_000]))
    assert_close(actual.double(), formula([100_000], 6), atol=1e-6, rtol=0)


def test_a_cast_does_no_lasting_damage():
    layer, exact = SinePositionalEmbedding(2048, 8), formula(range(2048), 8)
    for dtype, bound in [(torch.bfloat16, 0.004), (torch.float32, 1e-6)]:
        actual = torch.nn.Sequential(layer).to(dtype)(torch.arange(2048))
        assert actual.dtype == dtype
        assert_close(actual.double(), exact, atol=bound, rtol=0)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@on_ranks(3)
def test_every_rank_has_the_first_ranks_table(group, device):
    def other_hardware(*args, **options):
        return sinusoid_encoding(*args, **options) + 1e-3 * group.rank()

    with mock.patch.object(sinusoid, "sinusoid_encoding", other_hardware), torch.device(device):
        layer = SinePositionalEmbedding(16, 5, group=group)
    if device == "meta":
        layer.to_empty(device="cpu")
    assert torch.equal(layer.table, sinusoid_encoding(torch.arange(16), 5))


def test_the_table_stays_out_of_checkpoints():
    longer = SinePositionalEmbedding(256, 4)
    longer.load_state_dict(SinePositionalEmbedding(128, 4).state_dict())
    assert not longer.state_dict()
    assert_close(longer(torch.tensor([255])), formula([255], 4).float())


@pytest.mark.parametrize("position", [-1, 8])
def test_a_position_out_of_range_never_wraps(position):
    with pytest.raises(ValueError, match=f"size 8, but got {position}"):
        SinePositionalEmbedding(8, 4)(torch.tensor([position]))


@pytest.mark.parametrize("options", [{"dim": 0}, {"dim": 4, "layout": "pairs"}, {"dim": 4, "base": 0}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=r"positive|unknown"):
        sinusoid_encoding(torch.ones(1), **options)
