"""The start and the end of one rank, whoever launched it."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
import torch.distributed as dist

from ..settings import hardware
from . import gpus, network, rendezvous
from .liveness import NEVER
from .shared_memory import register as register_shared_memory

# Rank 0 may serve the store. It stays open, or a rank that is quick to begin the program's next job could
# reach it just as it closes.
_stores: list[dist.Store] = []


def local_variables(index: int, ranks: int, device_type: str) -> dict[str, str]:
    """The environment of one of `ranks` ranks that are all on this machine."""
    place = {"RANK": index, "LOCAL_RANK": index, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return (
        {name: str(value) for name, value in place.items()}
        | network.ON_LOOPBACK
        | {"DS_ACCELERATOR": device_type}
    )


def join(
    device_type: str, timeout: float, store: dist.Store | None = None, shared_memory: bool = True
) -> torch.device:
    """Take a device and a share of the cores, and join the ranks that torchrun's variables describe.

    Our own launcher passes a `store`. Only then are all ranks sure to see each other's memory, so only then
    do CPU ranks use `shared_memory`. Without a store, joining ends within `timeout` seconds or fails.
    The collectives have no time limit; that is left to `watch_progress`.
    """
    device = take_device(device_type)
    backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
    if store is None:
        _join_over_network(device, backend, timeout)
    elif device_type == "cpu" and shared_memory and sys.platform == "linux":
        _connect(register_shared_memory(), store)
    else:
        _connect(backend, store)
    return device


def take_device(device_type: str) -> torch.device:
    """This rank's GPU, or the CPU. It also takes its share of the cores."""
    device = gpus.take() if device_type == "cuda" else torch.device("cpu")
    os.environ["DS_ACCELERATOR"] = device_type
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", "1"))
    torch.set_num_threads(
        int(os.environ.get("OMP_NUM_THREADS") or max(1, hardware.core_count() // local_ranks))
    )
    return device


def _connect(backend: str, store: dist.Store) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=NEVER)


def _join_over_network(device: torch.device, backend: str, timeout: float) -> None:
    """Meet the ranks of an outside launcher, check their GPUs, choose an interface, and connect."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    master = rendezvous.Master.from_environment()
    advice = (
        "the nodes must reach each other on any port, so check the firewall, or name on every node "
        "an interface that reaches the others in GLOO_SOCKET_IFNAME"
    )
    stuck = f"rank {rank} could not connect to the others in launch.timeout={timeout:g} s, with {master}"
    # The extra seconds let the meeting, which knows who is missing, speak first.
    with time_limit(timeout + 2, f"{stuck}; {advice}"):
        store, members = rendezvous.meet(master, rank, size, gpus.identity(device), timeout)
        _stores[:] = [store]
        gpus.check_one_each(members)
        if not os.environ.get("GLOO_SOCKET_IFNAME"):
            settings = network.interface_settings([member.address for member in members], rank)
            os.environ.update({name: value for name, value in settings.items() if not os.environ.get(name)})
        try:
            _connect(backend, store)
        except RuntimeError as error:
            interface, reason = os.environ["GLOO_SOCKET_IFNAME"], str(error).partition("\n")[0]
            raise ConnectionError(
                f"rank {rank} could not connect to the others over {interface}; {advice}\n{reason}"
            ) from error


@contextmanager
def time_limit(seconds: float, message: str) -> Iterator[None]:
    """End the process if the block takes longer. An exception could not interrupt a wait inside torch."""

    def give_up() -> None:
        print(f"error: {message}", file=sys.stderr)
        leave(1)

    timer = threading.Timer(seconds, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def describe_failure(error: BaseException) -> str:
    """The error first, then its traceback."""
    headline = traceback.format_exception_only(error)[0].strip()
    return f"{headline}\n{''.join(traceback.format_exception(error))}"


def leave(code: int) -> NoReturn:
    """Exit without waiting for threads or collectives, which may never end once another rank has failed."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
