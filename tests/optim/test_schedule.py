import math

import pytest

from megapos.optim.schedule import learning_rate_factor


@pytest.mark.parametrize(
    ("schedule", "curve"),
    [
        ("cosine", lambda t: (1 + math.cos(math.pi * t)) / 2),
        ("linear", lambda t: 1 - t),
        ("constant", lambda t: 1),
    ],
)
@pytest.mark.parametrize(
    ("warmup", "share", "flat"), [(4, 1, 0), (0, 1, 0), (4, 0.5, 3), (4, 0, 6), (10, 1, 0)]
)
def test_the_rate_rises_holds_and_falls_by_the_formula(schedule, curve, warmup, share, flat):
    falling = 10 - warmup - flat
    expected = [step / warmup for step in range(1, warmup + 1)] + [1] * flat
    expected += [0.1 + 0.9 * curve(done / falling) for done in range(falling)]
    options = {"warmup": warmup, "schedule": schedule, "decay_share": share, "floor": 0.1}
    assert [learning_rate_factor(step, 10, **options) for step in range(1, 11)] == pytest.approx(expected)
