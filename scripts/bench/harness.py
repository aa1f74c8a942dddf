"""Runs contestants in fresh processes and in alternation, and prints how they compare."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from megapos.train.settings import hardware
from megapos.train.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Setup:
    device: str
    rounds: int
    scratch: Path
    corpus: Path | None
    small: bool
    instructions: Path | None = None
    chat_steps: int = 30
    trl_batching: tuple[str, ...] = ("packing",)
    sst2: Path | None = None

    @property
    def precision(self) -> str:
        return hardware.fast_precision(self.device)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def has_ranks(self, ranks: int) -> bool:
        return self.device == "cpu" or ranks <= torch.cuda.device_count()


@dataclass(frozen=True)
class Result:
    """The seconds for one unit of work, a rank's bytes, and numbers that all contestants must agree on."""

    seconds: float
    memory: int = 0
    checks: tuple[float, ...] = ()


def _rank(index: int, ranks: int, setup: Setup, folder: str, function: Callable, arguments: tuple) -> None:
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    torch.multiprocessing.set_start_method("fork", force=True)  # or libraries' locks leak on exit
    os.environ["DS_ACCELERATOR"] = setup.device
    for stream in (sys.stdout, sys.stderr):  # the peers are talkative; an exception still reaches the parent
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    torch.set_num_threads(max(1, hardware.core_count() // ranks))
    if setup.device == "cuda":
        torch.cuda.set_device(index)
    backend = "gloo" if setup.device == "cpu" else "nccl"
    dist.init_process_group(backend, f"file://{folder}/store", rank=index, world_size=ranks)
    result = function(setup, *arguments)
    dist.barrier()
    if index == 0:
        torch.save(result, Path(folder, "result"))
    os._exit(0)


def spawn(setup: Setup, ranks: int, function: Callable, *arguments: Any) -> Any:
    """Rank 0's `function(setup, *arguments)`, from plain gloo or NCCL ranks that share the cores."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (ranks, setup, folder, function, arguments), ranks)
        return torch.load(Path(folder, "result"), weights_only=False)


def train(setup: Setup, overrides: list[str]) -> tuple[RunFolder, float]:
    """Run the real command. Returns its folder and the seconds that the whole process took."""
    folder = Path(tempfile.mkdtemp(dir=setup.scratch))
    command = [sys.executable, "-m", "megapos.train", f"train.device={setup.device}", *overrides]
    start = time.perf_counter()
    subprocess.run([*command, f"run_dir={folder}"], check=True, stdout=subprocess.DEVNULL)
    return RunFolder(folder), time.perf_counter() - start


def now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def median_seconds(device: str, work: Callable[[], object], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        start = now(device)
        work()
        times.append(now(device) - start)
    return statistics.median(times)


def held_memory(device: str) -> int:
    """The bytes in use now. It also resets the peak that `hardware.peak_memory` reports."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    return hardware.peak_memory(torch.device(device))


def _matrix_rate(setup: Setup) -> float:
    size = 8192 if setup.device == "cuda" else 256 if setup.small else 2048
    a, b, out = (torch.randn(size, size, dtype=setup.dtype, device=setup.device) for _ in range(3))
    torch.mm(a, b.T, out=out)
    dist.barrier()
    return 2 * size**3 / median_seconds(setup.device, lambda: torch.mm(a, b.T, out=out), 30)


def compare(
    setup: Setup,
    title: str,
    contestants: Mapping[str, Callable[[], Result]],
    *,
    flops: float = 0,
    ranks: int = 1,
    tolerance: float = 0.01,
) -> None:
    """The first contestant is ours. No time is shown unless every result agrees with it."""
    results: dict[str, list[Result]] = {name: [] for name in contestants}
    rates = []
    for _ in range(setup.rounds):
        rates.append(ranks * spawn(setup, ranks, _matrix_rate) if flops else 0)
        for name, contestant in contestants.items():
            results[name].append(contestant())
            ours, theirs = next(iter(results.values()))[-1].checks, results[name][-1].checks
            if not all(abs(a - b) <= tolerance * abs(a) for a, b in zip(ours, theirs, strict=True)):
                sys.exit(f"{title}: {name} gives {theirs} where megapos gives {ours}")

    rate = statistics.median(rates)
    print(f"\n{title}" + (f" (matrix products reach {rate / 1e9:,.0f} GFLOP/s)" if flops else ""))
    print(f"  {'':44}{'median ms':>11}{'range':>21}{'/ ours':>8}{'MB a rank':>11}{'of rate':>9}")
    ours_each = [result.seconds for result in next(iter(results.values()))]
    for name, runs in results.items():
        times = [result.seconds for result in runs]
        median = statistics.median(times)
        ratio = statistics.median(theirs / ours for theirs, ours in zip(times, ours_each, strict=True))
        memory = f"{statistics.median(result.memory for result in runs) / 1e6:,.0f}" if runs[0].memory else ""
        spread = f"{min(times) * 1e3:,.1f}-{max(times) * 1e3:,.1f}"
        share = f"{flops / median / rate:.0%}" if flops else ""
        print(f"  {name:44}{median * 1e3:11,.1f}{spread:>21}{ratio:8.2f}{memory:>11}{share:>9}", flush=True)
