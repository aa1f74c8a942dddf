"""Kills runs at random moments, and checks that each ends with the weights of an unbroken one.

A checkpoint is saved in every step, so some kills land in a save. A kill takes the whole job, the parent
alone or one rank. Exits with 1 unless every run's weights and losses are bit-equal to the unbroken run's.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from megapos.checkpoint import newest_checkpoint

STEPS, KILLS_A_RUN = 60, 5
SETTINGS = (
    f"train.steps={STEPS} train.log_every=1 train.global_batch=4 train.device=cpu train.sample_tokens=0 "
    "model.layers=2 model.dropout=0.1 parallel.tensor=1 parallel.data=2 parallel.zero=1 data.val_samples=4 "
    "checkpoint.every=1 checkpoint.keep=1"
)


def start(folder: Path) -> psutil.Popen:
    command = [sys.executable, "-m", "megapos.train", *SETTINGS.split(), f"run_dir={folder}"]
    return psutil.Popen([*command, f"data.cache_dir={folder.parent}"], stdout=subprocess.DEVNULL)


def kill_once(folder: Path, draw: random.Random) -> bool:
    """Start or resume a run and kill it. Returns whether a save was under way."""
    latest, job = folder / "latest", start(folder)
    before = latest.read_text() if latest.exists() else None
    early = draw.random() < 0.2  # during start-up, or else soon after the first new checkpoint
    deadline = time.monotonic() + (draw.uniform(0, 5) if early else 200)
    while time.monotonic() < deadline and job.poll() is None:
        if latest.exists() and latest.read_text() != before:
            time.sleep(draw.uniform(0, 0.2))
            break
        time.sleep(0.005)
    if job.poll() is not None:
        sys.exit(f"the run ended by itself, with code {job.returncode}")
    family = job.children(recursive=True)
    ranks = [process for process in family if process not in job.children()]
    for victim in draw.choice([[job, *family], [job], ranks[-1:] or [job]]):
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
    job.wait()
    if alive := [p for p in psutil.wait_procs(family, 20)[1] if p.status() != psutil.STATUS_ZOMBIE]:
        sys.exit(f"processes were left behind: {alive}")
    return any(folder.glob("checkpoints/.*.partial"))


def finish(folder: Path) -> tuple[dict[str, bytes], list[tuple[int, float]]]:
    """The bytes of the last weights and optimizer state, and the losses."""
    if start(folder).wait():
        sys.exit(f"the run in {folder} failed")
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    losses = [(line["step"], line.get("loss", line.get("val_loss"))) for line in lines]
    checkpoint, _ = newest_checkpoint(folder)  # by tensor, since which file holds one may differ
    tensors = checkpoint.tensors("model") | checkpoint.tensors("optimizer")
    return {name: tensor[...].numpy().tobytes() for name, tensor in tensors.items()}, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw, in_saves = random.Random(arguments.seed), 0
    with tempfile.TemporaryDirectory() as scratch:
        expected = finish(Path(scratch, "unbroken"))
        for done in range(0, arguments.kills, KILLS_A_RUN):
            folder = Path(scratch, f"run{done}")
            in_saves += sum(kill_once(folder, draw) for _ in range(min(KILLS_A_RUN, arguments.kills - done)))
            for what, found, wanted in zip(("tensors", "losses"), finish(folder), expected, strict=True):
                if found != wanted:
                    sys.exit(
                        f"a killed run's {what} differ from the unbroken one's (--seed {arguments.seed})"
                    )
    print(f"{arguments.kills} kills, {in_saves} in a save: every run ended bit-equal to the unbroken one")


if __name__ == "__main__":
    main()
