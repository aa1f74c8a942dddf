"""What a training job gives back to its caller."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    run_dir: Path
    """The run's folder, as an absolute path."""
    step: int
    """The step that was saved last."""
    val_loss: float | None
    """The validation loss after that step, or None if a signal stopped the run at a step without one."""
    stop_signal: int = 0
    """The number of the signal that stopped the run, or 0."""
