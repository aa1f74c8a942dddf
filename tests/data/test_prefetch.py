import itertools
import threading

import pytest
import torch

from megapos.data.batch import Batch
from megapos.data.prefetch import AHEAD, prefetch

CPU = torch.device("cpu")


def step(number):
    return [Batch(torch.full((2, 3), number), torch.zeros(2, 3), first_sample=number)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batches_arrive_in_order_on_the_device(device):
    batches = [batch for (batch,) in prefetch(map(step, range(9)), torch.device(device))]
    assert [(batch.first_sample, int(batch.tokens[1, 2])) for batch in batches] == [(i, i) for i in range(9)]
    assert {batch.tokens.device.type for batch in batches} == {device}


def test_an_error_arrives_after_the_batches_before_it():
    def items():
        yield step(0)
        raise ValueError("a bad token")

    stream = prefetch(items(), CPU)
    assert next(stream)[0].first_sample == 0
    with pytest.raises(ValueError, match="a bad token"):
        next(stream)


def test_it_reads_a_little_ahead_in_a_thread_that_closing_ends():
    readers, ahead = [], threading.Event()

    def items():
        for number in itertools.count():
            readers.append(threading.current_thread())
            if number == AHEAD:
                ahead.set()
            yield step(number)

    stream = prefetch(items(), CPU)
    next(stream)
    assert ahead.wait(60)
    stream.close()
    assert len(readers) == AHEAD + 1
    assert not any(thread.is_alive() for thread in readers)
