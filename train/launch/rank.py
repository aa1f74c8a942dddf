"""The start and the end of one rank, whoever launched it."""

import os
import sys
import traceback
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..settings import hardware
from . import shared_memory


def join(device_type: str, timeout: float, store: dist.Store | None = None) -> torch.device:
    """Take a device and a share of the cores, and join the ranks that torchrun's variables describe.

    Our own launcher passes a `store`. Only then are all ranks sure to see each other's memory.
    """
    device = torch.device("cpu")
    options: dict[str, Any] = {"backend": "gloo"}
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        options = {"backend": "cpu:gloo,cuda:nccl"}
    elif store is not None and sys.platform == "linux":
        options = {"backend": shared_memory.register()}
    os.environ["DS_ACCELERATOR"] = device_type
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", "1"))
    torch.set_num_threads(
        int(os.environ.get("OMP_NUM_THREADS") or max(1, hardware.core_count() // local_ranks))
    )
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(
        store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout), **options
    )
    return device


def describe_failure(error: BaseException) -> str:
    """The error first, then its traceback."""
    headline = traceback.format_exception_only(error)[0].strip()
    return f"{headline}\n{''.join(traceback.format_exception(error))}"


def leave(code: int) -> None:
    """Exit without waiting for threads or collectives, which may never end once another rank has failed."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
