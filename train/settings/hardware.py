"""What this machine has, and what it is fast at."""

import math
import os
import platform
import resource
import shutil
import sys
import sysconfig
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
}
# Where a control group's limit on memory is, by the controller's name in versions 2 and 1.
CGROUP_LIMITS = {
    "": ("/sys/fs/cgroup", "memory.max"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


def counted(number: int, noun: str) -> str:
    """As in `1 GPU` and `2 GPUs`."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def choose_device(requested: str, ranks: int) -> str:
    """`cpu` or `cuda`, for this many ranks on this machine."""
    gpus = torch.cuda.device_count()
    if requested == "cpu" or (requested == "auto" and not gpus):
        return "cpu"
    if ranks > gpus:
        raise ValueError(
            f"this layout needs {counted(ranks, 'GPU')} and the machine has {gpus}; "
            "lower parallel.tensor, parallel.data or parallel.pipeline, or set train.device=cpu"
        )
    return "cuda"


def fast_precision(device: str) -> str:
    """bf16 where there are instructions for it. Emulated, it is slower than fp32."""
    if device == "cuda":
        return "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp32"
    features = torch.cpu.get_capabilities()
    return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"


def can_compile(device: str) -> bool:
    """Inductor builds CPU kernels with a C++ compiler, and Triton builds its launchers with a C compiler."""
    if device == "cpu" and " " in torch.__file__:  # it does not quote torch's folder for the linker
        return False
    compiler = os.environ.get("CXX", "g++") if device == "cpu" else os.environ.get("CC", "gcc")
    return shutil.which(compiler) is not None and Path(sysconfig.get_path("include"), "Python.h").exists()


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def host_memory() -> float:
    """The bytes that this job's processes can hold: the machine's, or less in a container or under Slurm."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in CGROUP_LIMITS:
                root, name = CGROUP_LIMITS[controllers]
                files = (Path(f"{root}{folder}", name) for folder in (Path(group), *Path(group).parents))
                texts = (file.read_text().strip() for file in files if file.exists())
                limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits) + psutil.swap_memory().total


def process_memory() -> float:
    """The bytes that `ulimit -v` and `ulimit -d` allow one process."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min(math.inf if limit == resource.RLIM_INFINITY else limit for limit in limits)


def peak_tflops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak for model, peak in PEAK_TFLOPS.items() if model in name), None)


def peak_memory(device: torch.device) -> int:
    """The most bytes that this rank has held: allocated on its GPU, or resident on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux that figure would start from the size of the parent process.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def describe(device: torch.device) -> dict[str, Any]:
    """The versions and the hardware, for a run's record."""
    on_gpu = device.type == "cuda"
    return {
        "versions": {name: version(name) for name in ("megapos", "torch", "deepspeed", "hydra-core")}
        | {"python": platform.python_version(), "cuda": torch.version.cuda},
        "platform": platform.platform(),
        "device": torch.cuda.get_device_name(device) if on_gpu else torch.cpu.get_capabilities()["cpu_name"],
        "cores": core_count(),
    }
