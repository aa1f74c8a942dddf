"""One pass over a validation split, for the trainer and for `megapos eval` alike."""

import math
from collections.abc import Callable, Iterator
from itertools import chain

import torch

from megapos.data.batch import Batch
from megapos.data.prefetch import prefetch
from megapos.parallel.grid import Group, group_rank, group_size

Round = tuple[int, Iterator[tuple[Batch, bool]]]
"""How many batches of one size each rank has, and this rank's, each with whether it counts."""


def validation_rounds(
    read: Callable[[int, int], Batch],
    samples: int,
    batch_size: int,
    group: Group,
    device: torch.device,
    in_thread: bool = True,
) -> list[Round]:
    """Share out all `samples` over the data ranks of `group`. `read(first, count)` gives some of them.

    Ranks take turns at the full batches, and then the first rank takes the samples that are left. No batch
    is padded, since a model's own loss might count the padding. A rank with nothing to do must still take
    part in the collectives, so it repeats the first batch of the round, which does not count.
    """
    rank, ranks = group_rank(group), group_size(group)
    full, rest = divmod(samples, batch_size)

    def one_round(firsts: range, size: int) -> Round:
        own, turns = firsts[rank::ranks], math.ceil(len(firsts) / ranks)
        on_host = ([read(first, size)] for first in [*own, firsts[0]][:turns])
        batches = chain.from_iterable(prefetch(on_host, device, in_thread))
        return turns, ((batch, turn < len(own)) for turn, batch in enumerate(batches))

    end = full * batch_size
    rounds = [one_round(range(0, end, batch_size), batch_size)] if full else []
    if rest:
        rounds.append(one_round(range(end, end + 1), rest))
    return rounds
