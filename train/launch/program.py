"""Tells how this process was started. It imports no torch."""

import os
import sys
from pathlib import Path


def is_launched() -> bool:
    """By torchrun, deepspeed or a script that sets their variables."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def is_the_program() -> bool:
    """Whether it was started as `megapos` or `python -m megapos.train`, and so ends with the command."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return script.name == "megapos" or script == Path(__file__).parents[1] / "__main__.py"
