"""Reads batches ahead of the step that needs them."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from .batch import Batch

AHEAD = 2  # items


def prefetch(
    items: Iterable[list[Batch]], device: torch.device, in_thread: bool = True
) -> Generator[list[Batch], None, None]:
    """`items` on `device`, read ahead in a thread, and copied from pinned memory if that is a GPU.

    An error in `items` is raised at the item that it belongs to. Closing the generator ends the thread.
    Without `in_thread`, the caller's thread reads each item when it is asked for.

    >>> batch = Batch(torch.tensor([[1]]), torch.tensor([[2]]))
    >>> [len(step) for step in prefetch([[batch, batch], [batch]], torch.device("cpu"))]
    [2, 1]
    """
    iterator = iter(items)
    gpu = torch.cuda.device(device) if device.type == "cuda" else None

    def read() -> list[Batch] | None:
        item = next(iterator, None)
        if item is None or gpu is None:
            return item
        with gpu:  # a new thread starts on GPU 0, and pinning would make a context there
            return [batch.map(torch.Tensor.pin_memory) for batch in item]

    def on_device(item: list[Batch]) -> list[Batch]:
        return [batch.map(lambda tensor: tensor.to(device, non_blocking=True)) for batch in item]

    if not in_thread:
        while (item := read()) is not None:
            yield on_device(item)
        return
    reader = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
    try:
        pending = deque(reader.submit(read) for _ in range(AHEAD))
        while (item := pending.popleft().result()) is not None:
            pending.append(reader.submit(read))
            yield on_device(item)
    finally:
        reader.shutdown(cancel_futures=True)
