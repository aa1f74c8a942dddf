"""The learning rate as a function of the step, so that a resumed run needs no scheduler state."""

import math

SCHEDULES = ("cosine", "linear", "constant")


def learning_rate_factor(
    step: int, steps: int, *, warmup: int, schedule: str, decay_share: float, floor: float
) -> float:
    """The share of the peak learning rate that applies at `step`, counted from 1.

    It rises linearly to 1 at step `warmup`. Over the last `decay_share` of the steps after that, it falls
    along `schedule` towards `floor`, which it would reach one step after the last, so that the last
    step still learns. A `decay_share` below 1 gives a warmup-stable-decay schedule.

    >>> linear = {"warmup": 2, "schedule": "linear", "decay_share": 1, "floor": 0}
    >>> [learning_rate_factor(step, 6, **linear) for step in range(1, 7)]
    [0.5, 1.0, 1.0, 0.75, 0.5, 0.25]
    """
    if step <= warmup:
        return step / warmup
    decay_steps = decay_share * (steps - warmup)
    remaining = (
        1.0 if schedule == "constant" or not decay_steps else min(1.0, (steps - step + 1) / decay_steps)
    )
    if schedule == "cosine":
        remaining = (1 - math.cos(math.pi * remaining)) / 2
    return floor + (1 - floor) * remaining
