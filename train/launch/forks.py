"""Where rank processes come from. It imports no torch, so that the ranks' imports can start first."""

import atexit
import functools
import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver, resource_tracker
from typing import Any

from .liveness import STOP_SIGNALS

# By default glibc returns large tensors to the kernel, which must zero them again in the next step. These
# settings keep them, on huge pages, and turn off the caches of small blocks, which stop large ones merging.
MALLOC = {"mmap_max": 0, "trim_threshold": 2**62, "hugetlb": 1, "tcache_count": 0, "mxfast": 0}


@contextmanager
def tuned_allocator() -> Iterator[None]:
    """Programs started here get `MALLOC`, unless the user has glibc settings of their own."""
    ours = ":".join(f"glibc.malloc.{name}={value}" for name, value in MALLOC.items())
    applied = os.environ.setdefault("GLIBC_TUNABLES", ours) == ours
    try:
        yield
    finally:
        if applied:
            del os.environ["GLIBC_TUNABLES"]


@contextmanager
def signals_blocked() -> Iterator[None]:
    """Processes started here hold stop signals back until they are ready for them.

    A terminal and Slurm signal every process of a job, and a helper process that died would fail the run.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # starting the tracker unblocks some
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@functools.cache
def warm_up() -> None:
    """Start a server that imports torch and DeepSpeed once, in the background, and forks CPU ranks."""
    multiprocessing.set_forkserver_preload(["megapos.train.preload"])
    with signals_blocked(), tuned_allocator():
        forkserver.ensure_running()
    atexit.register(os.kill, forkserver._forkserver._forkserver_pid, signal.SIGKILL)  # type: ignore[attr-defined]


def context(device: str) -> Any:
    """The multiprocessing context for ranks on a device. CUDA does not survive a fork."""
    if device == "cuda":
        return multiprocessing.get_context("spawn")
    warm_up()
    return multiprocessing.get_context("forkserver")
