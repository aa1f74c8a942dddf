"""The settings of glibc's allocator with which CPU ranks are fastest. It reads them as a program starts."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# By default glibc returns large tensors to the kernel, which must zero them again in the next step. These
# settings keep them, on huge pages, and turn off the caches of small blocks, which stop large ones merging.
MALLOC = {"mmap_max": 0, "trim_threshold": 2**62, "hugetlb": 1, "tcache_count": 0, "mxfast": 0}
TUNABLES = ":".join(f"glibc.malloc.{name}={value}" for name, value in MALLOC.items())


@contextmanager
def tuned_allocator() -> Iterator[None]:
    """Programs started here get `MALLOC`, unless the user has glibc settings of their own."""
    applied = os.environ.setdefault("GLIBC_TUNABLES", TUNABLES) == TUNABLES
    try:
        yield
    finally:
        if applied:
            del os.environ["GLIBC_TUNABLES"]


def restart_tuned() -> None:
    """Start this program anew, in the same process, with `MALLOC`. The second time, it returns.

    A program that runs inside a debugger or a profiler is left alone, since that would be lost.
    """
    is_run_directly = sys.orig_argv[1:] == sys.argv
    if os.environ.get("GLIBC_TUNABLES") == TUNABLES:
        del os.environ["GLIBC_TUNABLES"]  # compilers and GPU ranks should not inherit it
    elif "GLIBC_TUNABLES" not in os.environ and is_run_directly:
        os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, "GLIBC_TUNABLES": TUNABLES})
