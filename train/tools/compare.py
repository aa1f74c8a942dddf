"""Finds several runs, and tells them apart by the settings in which they differ."""

from collections.abc import Sequence
from pathlib import Path

import yaml
from rich import box
from rich.console import Console
from rich.table import Table

from ..settings.config import DERIVED, flatten
from ..storage.run_folder import RunFolder

# These mostly follow from other settings, so they make a label only where nothing else would.
FOLLOWING = {"train.micro_batch", "train.compile", *DERIVED}


def runs_in(folder: str | Path) -> list[RunFolder]:
    """The run in a folder, or else the runs of the sweep or the collection in it."""
    if (run := RunFolder(folder)).config.is_file():
        return [run]
    found = [path.parent for path in Path(folder).glob("*/config.yaml")]
    return [RunFolder(path) for path in sorted(found, key=lambda path: (len(path.name), path.name))]


def labels(runs: Sequence[RunFolder]) -> list[str]:
    """For each run, the settings in which it differs from the others, and its path if they are alike."""
    settings = [flatten(yaml.safe_load(run.config.read_bytes())) for run in runs]
    keys = dict.fromkeys(key for own in settings for key in own)
    differing = [key for key in keys if len({repr(own.get(key)) for own in settings}) > 1]
    for shown in ([key for key in differing if key not in FOLLOWING], differing):
        texts = [" ".join(f"{key}={own.get(key)}" for key in shown) for own in settings]
        if shown and len(set(texts)) == len(runs):
            return texts
    return [f"{run.path} {text}".strip() for run, text in zip(runs, texts, strict=True)]


def print_results(folder: str | Path) -> None:
    """A table of a sweep's runs."""
    runs = runs_in(folder)
    if not runs:
        return
    table = Table("job", "settings", "steps", "validation loss", "tokens/s", box=box.SIMPLE_HEAD)
    for run, label in zip(runs, labels(runs), strict=True):
        last = {key: value for line in run.read_metrics() for key, value in line.items()}
        loss = "-" if last.get("val_loss") is None else f"{last['val_loss']:.4f}"
        speed = f"{last['tokens'] / last['seconds']:,.0f}" if "tokens" in last else "-"
        table.add_row(run.path.name, label, str(last.get("step", 0)), loss, speed)
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)
    print(f"Sweep folder: {folder}")
