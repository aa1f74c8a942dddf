"""How the ranks agree to stop after the same step, when a signal may have reached only one of them."""

import time

import torch
import torch.distributed as dist

from ..launch.liveness import StopRequest

SECONDS_BETWEEN_VOTES = 2.0


class StopVote:
    """A vote is an all-reduce between the hosts, which holds each one up until the slowest is there.

    So it is not taken after every step. Each vote also settles how many steps lie before the next.
    """

    def __init__(self, request: StopRequest) -> None:
        self._request = request
        self._interval = self._steps_left = 1
        self._last_vote = time.monotonic()

    def after_step(self, is_due: bool = False) -> int:
        """The signal that all ranks stop for, or 0. `is_due` asks for a vote now, and is equal on all."""
        self._steps_left -= 1
        if self._steps_left and not is_due:
            return 0
        step_seconds = (time.monotonic() - self._last_vote) / (self._interval - self._steps_left)
        # The host runs ahead of a GPU at first, so early steps may look quicker than they are.
        wanted = max(1, min(int(SECONDS_BETWEEN_VOTES / max(step_seconds, 1e-6)), 8 * self._interval))
        votes = torch.tensor([self._request.signal, -wanted])
        if dist.get_world_size() > 1:
            dist.all_reduce(votes, dist.ReduceOp.MAX)
        signal, negated_interval = votes.tolist()
        self._interval = self._steps_left = -negated_interval
        self._last_vote = time.monotonic()
        return signal
