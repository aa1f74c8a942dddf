"""The application: commands, configuration, launch, engine, loop, checkpoints and metrics."""

from .fitting import fit
from .run.result import Result

__all__ = ["Result", "fit"]
