"""Time to a validation loss of 1.88 on Tiny Shakespeare, for the whole process."""

import itertools
import subprocess
import sys
import time
from pathlib import Path

from megapos.train.launch.allocator import tuned_allocator
from megapos.train.settings.compose import quoted

from .harness import Result, Setup, compare, train

TARGET = 1.88


def benchmark(setup: Setup) -> None:
    if setup.corpus is None:
        print("\ntime to loss: skipped; give Tiny Shakespeare as --corpus")
        return
    seeds, losses = itertools.count(1000), dict[str, list[float]]()

    def ours() -> Result:
        settings = [
            "experiment=speedrun",
            f"data.train={quoted(str(setup.corpus))}",
            f"train.seed={next(seeds)}",
        ]
        run, seconds = train(setup, [*settings, "train.device=cpu", *["train.steps=2"] * setup.small])
        losses.setdefault("megapos", []).append(loss := run.read_metrics()[-1]["val_loss"])
        if loss > TARGET and not setup.small:
            sys.exit(f"time to loss: megapos ended at {loss:.4f}, above {TARGET}")
        return Result(seconds)

    @tuned_allocator()
    def recipe() -> Result:
        command = [
            sys.executable,
            Path(__file__).with_name("plain_gpt.py"),
            setup.corpus,
            "2" if setup.small else "2000",
        ]
        start = time.perf_counter()
        losses.setdefault("the recipe", []).append(float(subprocess.check_output(command)))
        return Result(time.perf_counter() - start)

    compare(setup, "time to loss", {"megapos experiment=speedrun": ours, "nanoGPT's CPU recipe": recipe})
    for name, reached in losses.items():
        print(f"  {name} ended at {', '.join(f'{loss:.4f}' for loss in reached)}")
