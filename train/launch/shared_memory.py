"""A process group for CPU ranks on one Linux machine: gloo, with the frequent collectives in shared memory.

gloo hands each message to a thread that sends it over TCP, which costs a millisecond or more when every
core is busy. Here a rank copies its data into its slot, meets the others at a barrier, and reads all the
slots. Every rank adds them in the same order, so all get the same bits.
"""

# Torch calls the collectives by position, and its stubs do not describe subclasses.
# mypy: disable-error-code="override, call-arg, assignment"

import ctypes
import functools
import math
import mmap
import os
import select
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

BACKEND = "shared_memory"
CLOSE_ON_EXEC = 1  # Linux's MFD_CLOEXEC
MOST_RANKS = 8  # each rank reads every slot, so the work grows with the square of their number
SLOT_BYTES = 2**21
SPIN_SECONDS = 0.002  # waking from a sleep takes longer than most waits


def _nameless_memory() -> int:
    """A file descriptor. This asks the C library, since conda's Python has no `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"megapos", CLOSE_ON_EXEC)
    if descriptor < 0:
        reason = os.strerror(ctypes.get_errno())
        raise OSError(f"there is no shared memory ({reason}); set launch.shared_memory=false")
    return descriptor


class _Board:
    """Two sets of slots, used in turn, so that one barrier for each round is enough.

    The memory and the barrier's pipes have no name, so nothing is left behind when a job is killed.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.rank, self.timeout, self.rounds = rank, timeout.total_seconds(), 0
        self._inbox, entrance = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        store.set(f"inbox{rank}", f"/proc/{os.getpid()}/fd/{entrance}")
        if rank == 0:
            os.ftruncate(memory := _nameless_memory(), 2 * size * SLOT_BYTES)
            store.set("slots", f"/proc/{os.getpid()}/fd/{memory}")
        self._peers = [
            os.open(store.get(f"inbox{peer}"), os.O_WRONLY) for peer in range(size) if peer != rank
        ]
        shared = mmap.mmap(os.open(store.get("slots"), os.O_RDWR), 0)
        self._slots = torch.frombuffer(shared, dtype=torch.uint8).view(2, size, SLOT_BYTES)
        self._arrivals = select.poll()
        self._arrivals.register(self._inbox, select.POLLIN)

    def show(self, flat: Tensor, length: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Each span of the ranks' 1-D tensors, with their values as `[ranks, span]`, up to `length`."""
        most, length = SLOT_BYTES // flat.element_size(), len(flat) if length is None else length
        for start in range(0, length, most):
            span = slice(start, min(start + most, length))
            slots, own = self._slots[self.rounds % 2].view(flat.dtype)[:, : span.stop - start], flat[span]
            self.rounds += 1
            slots[self.rank, : len(own)] = own
            self._barrier()
            yield span, slots

    def _barrier(self) -> None:
        for peer in self._peers:
            os.write(peer, b".")
        missing, start = len(self._peers), time.monotonic()
        while missing:
            spinning = time.monotonic() - start < SPIN_SECONDS
            if self._arrivals.poll(0 if spinning else min(math.ceil(self.timeout * 1000), 2**31 - 1)):
                missing -= len(os.read(self._inbox, missing))
            elif spinning:
                os.sched_yield()
            else:
                raise RuntimeError(f"Timed out waiting {self.timeout:g} s for the other ranks")


class _Done(dist.Work):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


def _by_gloo(name: str) -> Callable[..., dist.Work]:
    return lambda self, *arguments, **options: getattr(self._gloo, name)(*arguments, **options)


class SharedMemoryGroup(dist.ProcessGroup):
    """What is not defined here goes to gloo."""

    # Torch looks these up in Python. Left to the base class they would enter gloo holding the interpreter's
    # lock, which gloo's threads take to free tensors, and now and then deadlock.
    allgather = _by_gloo("allgather")
    allreduce_coalesced = _by_gloo("allreduce_coalesced")
    barrier = _by_gloo("barrier")
    recv = _by_gloo("recv")
    reduce_scatter = _by_gloo("reduce_scatter")
    send = _by_gloo("send")

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._arguments = store, rank, size, timeout
        gloo = dist.ProcessGroup.BackendType.GLOO
        backend, self._gloo = (
            dist.ProcessGroupGloo(store, rank, size, timeout),
            dist.ProcessGroup(store, rank, size),
        )
        for group in (self, self._gloo):
            group._set_default_backend(gloo)
            group._register_backend(torch.device("cpu"), gloo, backend)

    @functools.cached_property
    def _board(self) -> _Board:
        return _Board(*self._arguments)

    def _suits(self, *tensors: Tensor) -> bool:
        return self.size() <= MOST_RANKS and all(tensor.is_contiguous() for tensor in tensors)

    @torch.no_grad()
    def allreduce(self, tensors: list[Tensor], options: Any) -> dist.Work:
        if not self._suits(*tensors) or options.reduceOp != dist.ReduceOp.SUM:
            return self._gloo.allreduce(tensors, options)
        for flat in (tensor.view(-1) for tensor in tensors if self.size() > 1):
            for span, slots in self._board.show(flat):
                _add_up(slots, flat[span])
        return _Done()

    @torch.no_grad()
    def broadcast(self, tensors: list[Tensor], options: Any) -> dist.Work:
        if not self._suits(*tensors):
            return self._gloo.broadcast(tensors, options)
        for flat in (tensor.view(-1) for tensor in tensors if self.size() > 1):
            for span, slots in self._board.show(
                flat if self.rank() == options.rootRank else flat[:0], len(flat)
            ):
                flat[span] = slots[options.rootRank]
        return _Done()

    @torch.no_grad()
    def allgather_into_tensor_coalesced(
        self, wholes: list[Tensor], parts: list[Tensor], options: Any
    ) -> dist.Work:
        for whole, part in zip(wholes, parts, strict=True):
            self.all_gather_single(whole, part, options)
        return _Done()

    @torch.no_grad()
    def all_gather_single(self, whole: Tensor, part: Tensor, options: Any) -> dist.Work:
        for span, slots in self._board.show(part.reshape(-1)):
            whole.view(self.size(), -1)[:, span] = slots
        return _Done()

    def reduce_scatter_tensor_coalesced(
        self, parts: list[Tensor], wholes: list[Tensor], options: Any
    ) -> dist.Work:
        for part, whole in zip(parts, wholes, strict=True):
            self.reduce_scatter_single(part, whole, options)
        return _Done()

    @torch.no_grad()
    def reduce_scatter_single(self, part: Tensor, whole: Tensor, options: Any) -> dist.Work:
        if not self._suits(part) or options.reduceOp != dist.ReduceOp.SUM:
            return self._gloo._reduce_scatter_base(part, whole, options)
        size, most = self.size(), SLOT_BYTES // (self.size() * part.element_size())
        blocks = whole.reshape(size, -1).split(most, dim=1)
        for total, block in zip(part.view(-1).split(most), blocks, strict=True):
            for _, slots in self._board.show(block.flatten()):
                _add_up(slots.view(size, size, -1)[:, self.rank()], total)
        return _Done()

    @torch.no_grad()
    def alltoall_base(
        self, output: Tensor, sent: Tensor, counts: list[int], sent_counts: list[int], options: Any
    ) -> dist.Work:
        if not (self._suits(output, sent) and sent.dim() == 1 and counts and sent_counts):
            return self._gloo.alltoall_base(output, sent, counts, sent_counts, options)
        ((_, table),) = self._board.show(torch.tensor([0, *sent_counts]).cumsum(0))
        edges, own = table.tolist(), self.rank()
        for span, slots in self._board.show(sent, length=max(row[-1] for row in edges)):
            for target, slot, row in zip(output.split(counts), slots, edges, strict=True):
                start, stop = max(row[own], span.start), min(row[own + 1], span.stop)
                if start < stop:
                    target[start - row[own] : stop - row[own]] = slot[start - span.start : stop - span.start]
        return _Done()

    # Torch 2.13 renamed these three, so each has both of its names.
    all_to_all_single = alltoall_base
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single


def _add_up(slots: Tensor, total: Tensor) -> None:
    if len(slots) == 2:
        torch.add(slots[0], slots[1], out=total)
    else:
        torch.sum(slots, 0, dtype=total.dtype, out=total)


def register() -> str:
    """Returns the backend's name."""
    dist.Backend.register_backend(BACKEND, SharedMemoryGroup, devices=["cpu"])
    return BACKEND
