"""Virtual CUDA streams. Work still runs at once, but a vector clock says what a GPU would have ordered.

A stream's clock maps each stream to how many of that stream's operations are sure to be over before this
one's next operation starts. Two accesses to the same bytes race if one writes and neither clock covers
the other.
"""

import contextlib
import sys
import weakref
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
OURS = (str(ROOT / "megapos"), str(ROOT / "train"))


def caller():
    """The innermost line of megapos or DeepSpeed that is running."""
    frame = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(OURS) or "/deepspeed/runtime/" in file:
            return f"{file.rpartition('/')[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return "autograd"


def _catch_up(clock, other):
    for stream, count in other.items():
        clock[stream] = max(clock.get(stream, 0), count)


class Device:
    """The streams of one rank. `on_wait` is called whenever the host would block."""

    def __init__(self, on_wait, on_race):
        self.on_wait, self.on_race = on_wait, on_race
        self.streams, self.seen_by_host = [], {}
        self.default = self.current = Stream(self)
        self._accesses = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def use(self, stream):
        before, self.current = self.current, stream or self.current
        try:
            yield
        finally:
            self.current = before

    def wait_for(self, *clocks):
        self.on_wait()
        for clock in clocks:
            _catch_up(self.seen_by_host, clock)

    def synchronize(self, *_):
        self.wait_for(*(stream.clock for stream in self.streams))

    def run(self, stream, name, reads, writes):
        """Queue an operation that touches tensors or whole storages."""
        _catch_up(stream.clock, self.seen_by_host)
        stream.clock[stream] = stream.clock.get(stream, 0) + 1
        label = f"{name} at {caller()}"
        for touched, is_write in ((reads, False), (writes, True)):
            for storage, start, stop in map(_extent, touched):
                history = self._accesses.setdefault(storage, {})
                for other in history.keys() - {stream}:
                    over = stream.clock.get(other, 0)
                    for (first, last, wrote), (count, earlier) in history[other].items():
                        if count > over and (is_write or wrote) and max(first, start) < min(last, stop):
                            self.on_race(f"{label} is not ordered after {earlier}")
                history.setdefault(stream, {})[start, stop, is_write] = stream.clock[stream], label

    def serve_deepspeed(self):
        """Hand these streams to DeepSpeed, and have it take the branches that it takes on a GPU."""
        from deepspeed.accelerator import get_accelerator

        accelerator = type(get_accelerator())
        accelerator.is_synchronized_device = lambda _: False
        accelerator.Stream = staticmethod(lambda *_, **__: Stream(self))
        accelerator.Event = staticmethod(lambda *_, **__: Event(self))
        accelerator.stream, accelerator.synchronize = self.use, self.synchronize
        accelerator.current_stream = lambda *_: self.current
        accelerator.default_stream = lambda *_: self.default
        torch.Tensor.record_stream = lambda *_: None


def _extent(touched):
    if not isinstance(touched, torch.Tensor):
        return touched, 0, touched.nbytes()
    reach = 1 + sum((size - 1) * stride for size, stride in zip(touched.shape, touched.stride(), strict=True))
    start = touched.storage_offset() * touched.element_size()
    return (
        touched.untyped_storage(),
        start,
        start + (reach * touched.element_size() if touched.numel() else 0),
    )


class Event:
    def __init__(self, device):
        self.device, self.clock = device, {}

    def record(self, stream=None):
        self.clock = dict((stream or self.device.current).clock)
        return self

    def query(self):
        return all(self.device.seen_by_host.get(stream, 0) >= count for stream, count in self.clock.items())

    def synchronize(self):
        self.device.wait_for(self.clock)

    def elapsed_time(self, other):
        return 1.0


class Stream:
    def __init__(self, device):
        self.device, self.clock = device, {}
        device.streams.append(self)

    def wait_stream(self, other):
        _catch_up(self.clock, other.clock)

    wait_event = wait_stream

    def synchronize(self):
        self.device.wait_for(self.clock)
