"""A run's folder: who may write to it, and what is in it."""

import fcntl
import json
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .files import sync, write_whole

if TYPE_CHECKING:
    from megapos.checkpoint import Checkpoint
    from megapos.data.tokenizer import Tokenizer

    from .description import RunDescription

# A folder that has one of these holds something else, with which a run would be confused.
OTHER_CONTENTS = {
    "multirun.yaml": "a sweep; repeat the sweep's command, or name one of its jobs",
    "manifest.json": "a checkpoint; name its run to resume that, or a new folder",
    "model.safetensors": "a Hugging Face model; use a new folder",
    "model.safetensors.index.json": "a Hugging Face model; use a new folder",
}


def new_name() -> str:
    return f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(3)}"


class RunFolder:
    """Its methods import what needs torch, so that `megapos train --help` answers at once."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.log = self.path / "train.log"
        self.environment = self.path / "environment.json"
        self.tokenizer = self.path / "tokenizer"
        self.checkpoints = self.path / "checkpoints"
        self.latest = self.path / "latest"  # outlives the checkpoints, so that their loss is noticed
        self._lock = self.path / ".lock"

    def checkpoint_folder(self, step: int) -> Path:
        return self.checkpoints / f"step_{step}"

    def holds_run(self) -> bool:
        """Whether megapos has begun a run here. That takes a file whose content only megapos writes."""
        from megapos.checkpoint import Checkpoint, DamagedError, checkpoint_folders

        from .description import has_written_config, read_record

        if read_record(self.path) or (self._lock.exists() and has_written_config(self.path)):
            return True
        for folder in checkpoint_folders(self.path):
            with suppress(DamagedError):
                return bool(Checkpoint.open(folder))
        return False

    def check_free(self) -> None:
        """Refuse to begin a run where it would write over something, or into it."""
        from megapos.models.base import BASE
        from megapos.models.pretrained import ORIGIN

        from .description import RECORD

        if self.path.is_file():
            raise ValueError(f"run_dir={self.path} is a file; name a folder")
        ours = [self.config, self.metrics, self.environment, self.tokenizer, self.latest]
        taken = [
            p
            for p in (*ours, self.path / RECORD, self.path / ORIGIN, self.path / BASE)
            if p.exists() or p.is_symlink()
        ]
        # An empty log is allowed, as a shell's `>` makes one. So is an empty folder for the checkpoints,
        # which may be a link to another disk.
        if self.log.exists() and self.log.stat().st_size:
            taken.append(self.log)
        if self.checkpoints.is_file() or any(self.checkpoints.glob("*")):
            taken.append(self.checkpoints)
        if taken:
            raise ValueError(
                f"run_dir={self.path} holds a {taken[0].name} that is not a run's; use a new folder"
            )
        for name, content in OTHER_CONTENTS.items():
            if (self.path / name).exists():
                raise ValueError(f"run_dir={self.path} has a {name}, so it holds {content}")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder for this run. The lock goes with the process, however that ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(
                    f"run_dir={self.path} is in use by a live run; stop it or use another"
                ) from None
            yield

    def description(self) -> "RunDescription | None":
        """None if the folder has no `config.yaml`."""
        from .description import RunDescription

        return RunDescription.read(self.path) if self.config.exists() else None

    def newest_checkpoint(
        self, damage: Callable[["Checkpoint"], list[str]]
    ) -> tuple["Checkpoint | None", list[str]]:
        """The checkpoint to go on from, None if none was ever saved, and what is wrong with newer ones."""
        from megapos.checkpoint import checkpoint_folders, newest_checkpoint

        def faults(checkpoint: "Checkpoint") -> list[str]:
            if checkpoint.manifest.has_diverged:
                return [f"{checkpoint.folder} has diverged: its validation loss is not finite"]
            return damage(checkpoint)

        if not self.latest.exists() and not checkpoint_folders(self.path):
            return None, []
        checkpoint, problems = newest_checkpoint(self.path, faults)
        if self.latest.exists() and not (last := self.checkpoints / self.latest.read_text().strip()).exists():
            problems.insert(0, f"{last} is missing")
        return checkpoint, problems

    def saved_steps(self) -> dict[int, Path]:
        """The folder of each checkpoint, newest first."""
        from megapos.checkpoint import checkpoint_folders

        return {int(folder.name.removeprefix("step_")): folder for folder in checkpoint_folders(self.path)}

    def keep_tokenizer(self, tokenizer: "Tokenizer | None") -> None:
        """Make this the run's tokenizer. None is for token files whose tokenizer is not known."""
        if tokenizer is None:
            shutil.rmtree(self.tokenizer, ignore_errors=True)
            return
        tokenizer.save(self.tokenizer)
        for path in [*self.tokenizer.rglob("*"), self.tokenizer, self.path]:
            sync(path)

    def set_aside_after(self, step: int, reason: str) -> None:
        """Rename the checkpoints that follow `step`, so that no command takes them for the run's."""
        saved = self.saved_steps()
        if staying := [earlier for earlier in saved if earlier <= step]:
            write_whole(self.latest, f"{saved[staying[0]].name}\n")
        else:
            self.latest.unlink(missing_ok=True)
        for later, folder in saved.items():
            if later > step:
                folder.rename(folder.with_name(f"{folder.name}.{reason}-{secrets.token_hex(2)}"))

    def rewind(self, step: int) -> None:
        """Drop the metrics after `step`, and move aside the damaged checkpoints that follow it."""
        for partial in self.checkpoints.glob(".step_*.partial"):
            shutil.rmtree(partial)
        self.set_aside_after(step, "damaged")
        kept = [line for line in self.read_metrics() if line["step"] <= step]
        write_whole(self.metrics, "".join(json.dumps(line) + "\n" for line in kept))

    def read_metrics(self) -> list[dict[str, Any]]:
        """The whole lines. A kill can tear the last one."""
        lines = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else ():
            with suppress(ValueError):
                lines.append(json.loads(line))
        return lines
