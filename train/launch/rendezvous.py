"""How the ranks of an outside launcher meet, and learn where the others are, before they connect.

They meet in torch's key-value store at `MASTER_ADDR`. Rank 0 opens an attempt under a random name. Every rank
signs in under that name, and once all have, rank 0 publishes the list of members, which closes the attempt.

The name is needed because torchrun keeps its store when it restarts a job, with the addresses of the dead
ranks still in it. Its restart count would not do as a name, since it can differ between nodes.
"""

import json
import os
import socket
import time
import uuid
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from . import network

ATTEMPT = "megapos/attempt"  # the key that holds the newest attempt's name
POLL_SECONDS = 0.05


class Master(NamedTuple):
    """Where the store is."""

    host: str
    port: int

    @classmethod
    def from_environment(cls) -> "Master":
        port = os.environ.get("MASTER_PORT", "")
        if not (port.isdecimal() and 0 < int(port) < 2**16):
            raise ValueError(f"MASTER_PORT={port} is not a port; set the same free port on every node")
        return cls(os.environ["MASTER_ADDR"], int(port))

    def __str__(self) -> str:
        return f"MASTER_ADDR={self.host} MASTER_PORT={self.port}"


class Member(NamedTuple):
    """What a rank tells the others."""

    host: str
    address: str | None
    """Its address toward the master, or None on the master's own machine."""
    gpu: str | None
    """Its GPU's UUID, or None on the CPU."""


def meet(
    master: Master, rank: int, size: int, gpu: str | None, timeout: float
) -> tuple[dist.Store, list[Member]]:
    """Wait for all ranks. Returns a store that holds nothing of earlier attempts, and the members by rank."""
    meeting = _Meeting(master, rank, size, timeout)
    try:
        store, address = meeting.reach_store()
        member = Member(socket.gethostname(), address, gpu)
        attempt = meeting.lead(store, member) if rank == 0 else meeting.follow(store, member)
        members = [Member(*fields) for fields in json.loads(attempt.get("members"))]
        # The store may end with rank 0, so it stays until all have the list, and can report what is wrong.
        attempt.set(f"informed/{rank}", "")
        if rank == 0:
            attempt.wait([f"informed/{other}" for other in range(size)])
    except dist.DistError as error:
        advice = "check that the port is free" if rank == 0 else "see whether rank 0 has failed, and why"
        reason = str(error).partition("\n")[0]
        raise ConnectionError(
            f"rank {rank} could not meet the others at {master}; {advice}\n{reason}"
        ) from error
    return attempt, members


class _Meeting:
    """One rank's part. All of its waits share one deadline."""

    def __init__(self, master: Master, rank: int, size: int, timeout: float) -> None:
        self.master, self.rank, self.size, self.timeout = master, rank, size, timeout
        self.deadline = time.monotonic() + timeout

    def reach_store(self) -> tuple[dist.Store, str | None]:
        """The store, which rank 0 serves unless torchrun does, and this rank's address toward it."""
        timeout = timedelta(seconds=self.timeout)
        if self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            store = dist.TCPStore(
                *self.master, is_master=True, timeout=timeout, wait_for_workers=False, multi_tenant=True
            )
            return store, None
        while True:
            try:
                with socket.create_connection(self.master, min(self.timeout, 10)) as connection:
                    address = network.outward_address(connection)
                break
            except OSError as error:
                if not self._pause():
                    raise TimeoutError(
                        f"rank {self.rank} found nobody at {self.master} in "
                        f"launch.timeout={self.timeout:g} s ({error}); "
                        "check that rank 0 has started, and that this node can reach that address"
                    ) from error
        return dist.TCPStore(*self.master, timeout=timeout, wait_for_workers=False), address

    def lead(self, store: dist.Store, member: Member) -> dist.Store:
        """Open an attempt, and close it once every rank has signed in."""
        name = uuid.uuid4().hex
        attempt = dist.PrefixStore(name, store)
        attempt.set("member/0", json.dumps(member))
        store.set(ATTEMPT, name)
        keys = [f"member/{rank}" for rank in range(self.size)]
        while not attempt.check(keys):
            if not self._pause():
                raise self._absence(attempt)
        attempt.set("members", json.dumps([json.loads(entry) for entry in attempt.multi_get(keys)]))
        return attempt

    def follow(self, store: dist.Store, member: Member) -> dist.Store:
        """Sign in to each attempt that is open, until one of them closes. A dead rank 0's never does."""
        name, signed = None, None
        while signed is None or not signed.check(["members"]):
            newest = store.get(ATTEMPT).decode() if store.check([ATTEMPT]) else None
            if newest is not None and newest != name:
                name, attempt = newest, dist.PrefixStore(newest, store)
                if not attempt.check(["members"]):
                    attempt.set(f"member/{self.rank}", json.dumps(member))
                    signed = attempt
            if not self._pause():
                raise self._absence(signed)
        return signed

    def _pause(self) -> bool:
        """Sleep between two looks, and say whether there is time left."""
        time.sleep(POLL_SECONDS)
        return time.monotonic() < self.deadline

    def _absence(self, attempt: dist.Store | None) -> TimeoutError:
        """If nobody is missing from an attempt that is still open, its rank 0 is gone."""
        missing = [
            rank for rank in range(self.size) if attempt and not attempt.check([f"member/{rank}"])
        ] or [0]
        named = ", ".join(map(str, missing[:8])) + (", ..." if len(missing) > 8 else "")
        return TimeoutError(
            f"rank{'s' if len(missing) > 1 else ''} {named} of {self.size} did not join in "
            f"launch.timeout={self.timeout:g} s; check that every node has started, with {self.master}"
        )
