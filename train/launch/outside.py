"""Tells whether an outside launcher has started this process. It imports no torch."""

import os


def is_launched() -> bool:
    """By torchrun, deepspeed or a script that sets their variables."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))
