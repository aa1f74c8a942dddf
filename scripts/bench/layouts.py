"""What each kind of parallelism does to a rank's memory and to the step, and what a checkpoint costs."""

import shutil
import tempfile
import time
from dataclasses import asdict, replace
from functools import partial

import torch
import torch.distributed as dist
from megapos.train.launch.agent import launch
from megapos.train.run.opening import open_data
from megapos.train.run.resolve import resolve
from megapos.train.settings import hardware
from megapos.train.settings.compose import compose
from megapos.train.settings.config import Config
from megapos.train.storage.run_folder import RunFolder

from .harness import Result, Setup, compare, held_memory, now, train

RUN = "train.steps=4 train.log_every=2 train.sample_tokens=0 data.val_samples=1 optim.lr=1e-4 parallel=single"
SMALL = "model.layers=2 model.hidden=32 model.context=16"
GROUPS = {
    "where weights dominate: 101M parameters, 256 tokens": (
        "model.layers=8 model.hidden=1024 model.heads=8 train.global_batch=4",
        "parallel.tensor=2",
        "parallel.pipeline=2",
        "parallel.data=2",
        "parallel.data=2 parallel.zero=1",
        "parallel.data=2 parallel.zero=2",
        "parallel.data=2 parallel.zero=3",
        "parallel.data=4 parallel.zero=1",
        "parallel.data=4 parallel.zero=2",
        "parallel.data=4 parallel.zero=3",
    ),
    "where activations dominate: 6M parameters, 16,384 tokens in one pass": (
        "model.layers=8 model.hidden=256 model.heads=4 model.context=128 "
        "train.global_batch=128 train.micro_batch=128",
        "parallel.tensor=2",
        "parallel.tensor=2 parallel.sequence=true",
        "train.recompute=true",
    ),
}


def _run(setup: Setup, settings: str) -> Result:
    run, _ = train(setup, f"{RUN} {settings} {SMALL * setup.small}".split())
    line = [line for line in run.read_metrics() if "loss" in line][-1]
    shutil.rmtree(run.path)
    seconds = line["tokens"] / line["step"] / line["tokens_per_second"]
    return Result(seconds, line["peak_memory"], (line["loss"],))


def memory(setup: Setup) -> None:
    for title, (model, *layouts) in GROUPS.items():
        names = {"one process": ""} | {layout.replace("parallel.", ""): layout for layout in layouts}
        contestants = {
            name: partial(_run, setup, f"{model} {layout}")
            for name, layout in names.items()
            if setup.has_ranks(compose(f"{RUN} {layout}".split()).parallel.ranks)
        }
        compare(setup, f"layouts {title}", contestants)


def scaling(setup: Setup) -> None:
    usual = "model.layers=2 model.hidden=256 model.heads=4 model.context=128 model.vocab_size=5000"
    usual += " train.global_batch=8"
    larger = ["train.global_batch=80", "model.layers=20", "model.vocab_size=50000", "model.context=1280"]
    contestants = {
        change or "the usual size": lambda change=change: replace(_run(setup, f"{usual} {change}"), checks=())
        for change in ["", *larger]
    }
    compare(setup, "a step at ten times the size", contestants)
    first_step = {"megapos train": lambda: Result(train(setup, f"{RUN} train.steps=1".split())[1])}
    compare(setup, "the whole process for one step, one validation batch and one save", first_step)


def _save_and_load(device: torch.device, config: Config) -> str:
    from megapos.train.run.loop import shared_damage
    from megapos.train.run.start import start_engine
    from megapos.train.storage.saver import Saver

    from megapos.checkpoint import Manifest

    run, engine = RunFolder(str(config.run_dir)), start_engine(config, device)
    engine.train_step(1, [open_data(config)[1].train_batch(0, 1).map(lambda tensor: tensor.to(device))])
    saver, before, start = Saver(run, 1), held_memory("cpu"), now(device.type)
    saver.save(Manifest(step=1, config=asdict(config), data={}), engine.full_tensors())
    pause = time.perf_counter() - start
    saver.wait()
    dist.barrier()
    written, peak = time.perf_counter() - start, hardware.peak_memory(torch.device("cpu"))
    del engine
    start = time.perf_counter()
    start_engine(config, device, run.newest_checkpoint(shared_damage)[0])
    size = sum(path.stat().st_size for path in run.checkpoints.rglob("*.safetensors"))
    return (
        f"{size / 1e6:,.0f} MB; pause {pause:.2f} s, on disk after {written:.1f} s; checked and loaded in "
        f"{now(device.type) - start:.1f} s; a rank holds {before / 1e6:,.0f} MB, peak {peak / 1e6:,.0f} MB"
    )


def checkpoint(setup: Setup) -> None:
    print("\ncheckpoint of GPT-2 124M with AdamW's state")
    for tensor in filter(setup.has_ranks, (1, 2)):
        settings = f"model=gpt2 model.vocab_size=50257 model.max_positions=1024 {SMALL * setup.small}"
        settings += " model.context=16"
        settings += (
            f" train.global_batch=1 parallel.data=1 parallel.tensor={tensor} train.device={setup.device}"
        )
        config = resolve(compose([*settings.split(), "model.heads=4" if setup.small else "model.heads=12"]))
        with tempfile.TemporaryDirectory() as config.run_dir:
            print(
                f"  tensor={tensor}: {launch(_save_and_load, (config,), ranks=tensor, device=setup.device)}"
            )
