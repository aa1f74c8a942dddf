"""Says what went wrong with a rank, and whether a restart could help."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .liveness import Stall

# The messages of these exceptions say all there is to know, so their tracebacks are left out.
SELF_EXPLAINING = ("ValueError", "OSError", "FloatingPointError", "megapos.")


@dataclass(frozen=True)
class Failure:
    message: str
    would_recur: bool = False


def of_death(rank: int, exit_code: int) -> Failure:
    """For a rank that ended without a report. A negative code is the signal that killed it."""
    if exit_code >= 0:
        return Failure(f"rank {rank} exited with code {exit_code}")
    if exit_code == -signal.SIGKILL:
        return Failure(f"rank {rank} was killed by SIGKILL, perhaps for want of memory")
    return Failure(f"rank {rank} was killed by {signal.Signals(-exit_code).name}")


def of_exception(rank: int, description: str) -> Failure:
    """`description` is what `describe_failure` gave."""
    has_diverged = description.startswith("FloatingPointError")  # the same steps would diverge again
    if description.startswith(SELF_EXPLAINING):
        description = description.partition("\nTraceback")[0].partition(": ")[2]
    return Failure(f"rank {rank} failed: {description.rstrip()}", would_recur=has_diverged)


def of_stalls(stalls: Mapping[int, Stall], silent: Sequence[int]) -> Failure:
    """One stalled rank soon holds up all. It is the one that waits for nobody, or cannot even report."""
    busy = [rank for rank, stall in stalls.items() if not stall.is_waiting]
    suspects = busy or silent or list(stalls)
    timeout = next(iter(stalls.values())).seconds
    stack = f"\n{stalls[suspects[0]].stack.rstrip()}" if suspects[0] in stalls else ""
    return Failure(
        f"rank {' or '.join(map(str, suspects))} stalled, with no progress in launch.timeout="
        f"{timeout:g} s; raise that if a step or a save can take longer{stack}"
    )
