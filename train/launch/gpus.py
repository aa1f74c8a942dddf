"""Which GPU a rank takes, and the check that no other rank took the same.

A rank cannot tell alone. One visible GPU and `LOCAL_RANK=3` is right under Slurm's `--gpus-per-task=1`, which
shows each rank a different GPU, and wrong on a machine that has only one. So the ranks compare UUIDs.
"""

import os
from collections.abc import Sequence

import torch

from ..settings.hardware import counted
from .rendezvous import Member


def own_index() -> int:
    return int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()


def take() -> torch.device:
    """Make one of the visible GPUs this rank's, for torch and for DeepSpeed."""
    index = own_index()
    # DeepSpeed takes LOCAL_RANK for the GPU's index, and requires that Open MPI's variable agrees.
    for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"):
        if name in os.environ:
            os.environ[name] = str(index)
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    return device


def identity(device: torch.device) -> str | None:
    """A GPU's UUID, which is the same whatever index a process knows it by. None for the CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def check_one_each(members: Sequence[Member]) -> None:
    """Either no rank has a GPU, or each has its own. `members` are in rank order."""
    if not any(member.gpu for member in members):
        return
    owners: dict[str, int] = {}
    for rank, member in enumerate(members):
        if member.gpu is None:
            raise ValueError(
                f"rank {rank} on {member.host} has no GPU while other ranks have one; "
                "give every rank a GPU, or set train.device=cpu"
            )
        if member.gpu in owners:
            neighbours = [other.gpu for other in members if other.host == member.host]
            found = len(set(neighbours))
            raise ValueError(
                f"ranks {owners[member.gpu]} and {rank} would share a GPU: {member.host} has "
                f"{counted(len(neighbours), 'rank')} on {counted(found, 'GPU')}; "
                "start one rank for each GPU, or set train.device=cpu"
            )
        owners[member.gpu] = rank
