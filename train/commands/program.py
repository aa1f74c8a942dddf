"""Tells the `megapos` program from a call of its commands by other code."""

import sys
from pathlib import Path


def is_the_program() -> bool:
    """Whether this process was started as `megapos` or `python -m megapos.train`, and so ends with `main`."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return script.name == "megapos" or script == Path(__file__).parent.with_name("__main__.py")
