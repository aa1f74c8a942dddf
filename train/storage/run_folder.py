"""A run's folder: who may write to it, what is in it, and whether a config may continue it."""

import fcntl
import json
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from ..settings.config import Config, ModelConfig, flatten
from .files import sync, write_whole

if TYPE_CHECKING:
    from megapos.checkpoint import Checkpoint
    from megapos.data.tokenizer import Tokenizer

# A change to any of these, or to the data, makes another experiment.
DEFINING = ("model.", "train.seed", "train.global_batch", "optim.name", "optim._target_")


def new_name() -> str:
    return f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(3)}"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.tokenizer = self.path / "tokenizer"
        self.checkpoints = self.path / "checkpoints"
        self.latest = self.path / "latest"  # outlives the checkpoints, so that their loss is noticed
        self._lock = self.path / ".lock"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder for this run. The lock goes with the process, however that ends."""
        if self.path.is_file():
            raise ValueError(f"run_dir={self.path} is a file; name a folder")
        ours = (self.config, self.metrics, self.tokenizer, self.checkpoints, self.latest)
        known = self._lock.exists() or any(self.checkpoints.glob("step_*/manifest.json"))
        if not known and (taken := [path for path in ours if path.exists()]):
            raise ValueError(
                f"run_dir={self.path} holds a {taken[0].name} that is not a run's; use a new folder"
            )
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(
                    f"run_dir={self.path} is in use by a live run; stop it or use another"
                ) from None
            yield

    def newest_checkpoint(
        self, damage: Callable[["Checkpoint"], list[str]]
    ) -> tuple["Checkpoint | None", list[str]]:
        """The checkpoint to go on from, None if none was ever saved, and what is wrong with newer ones."""
        from megapos.checkpoint import checkpoint_folders, newest_checkpoint

        if not self.latest.exists() and not checkpoint_folders(self.path):
            return None, []
        checkpoint, problems = newest_checkpoint(self.path, damage)
        if self.latest.exists() and not (last := self.checkpoints / self.latest.read_text().strip()).exists():
            problems.insert(0, f"{last} is missing")
        return checkpoint, problems

    def describe(self, config: Config, tokenizer: "Tokenizer", resumed: bool) -> None:
        """Record the config, without `run_dir`, so that running it again makes a new folder."""
        text = yaml.safe_dump(asdict(config) | {"run_dir": None}, sort_keys=False, allow_unicode=True)
        write_whole(self.config, text.replace("${", "\\${"))
        if not (resumed and self.tokenizer.exists()):
            tokenizer.save(self.tokenizer)
            for path in [*self.tokenizer.iterdir(), self.tokenizer, self.path]:
                sync(path)

    def rewind(self, step: int) -> None:
        """Drop the metrics after `step`, and move aside the damaged checkpoints that follow it."""
        from megapos.checkpoint import checkpoint_folders

        for partial in self.checkpoints.glob(".step_*.partial"):
            shutil.rmtree(partial)
        if step:
            write_whole(self.latest, f"step_{step}\n")
        for folder in checkpoint_folders(self.path):
            if int(re.sub(r"\D", "", folder.name)) > step:
                folder.rename(folder.with_name(f"{folder.name}.damaged-{secrets.token_hex(2)}"))
        kept = [line for line in self.read_metrics() if line["step"] <= step]
        write_whole(self.metrics, "".join(json.dumps(line) + "\n" for line in kept))

    def read_metrics(self) -> list[dict[str, Any]]:
        """The whole lines. A kill can tear the last one."""
        lines = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else ():
            with suppress(ValueError):
                lines.append(json.loads(line))
        return lines


def check_same_experiment(checkpoint: "Checkpoint", config: Config, data: dict[str, Any]) -> None:
    """Refuse to continue a checkpoint as another experiment, showing the difference."""
    saved = checkpoint.manifest["config"] | {"data": checkpoint.manifest["data"]}
    defaults = flatten({"model": asdict(ModelConfig())})  # for options that are newer than the checkpoint
    before = defaults | flatten(saved)
    now = flatten(asdict(config) | {"data": data})
    changed = [
        f"{key} was {before.get(key)} and is {now.get(key)}"
        for key in before | now
        if key.startswith((*DEFINING, "data.")) and before.get(key) != now.get(key)
    ]
    if changed:
        raise ValueError(
            f"run_dir={config.run_dir} holds another experiment: {'; '.join(changed)}.\n"
            "Use a new run_dir, with model.init_from= this one if you want its weights."
        )
