"""Times megapos beside its peers: `python -m scripts.bench [WORKLOAD...]`. It needs the `peers` extra."""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from megapos.train.settings import hardware

from . import baselines, chat, classify, head, layouts, speedrun, steps
from .harness import Setup

WORKLOADS: dict[str, Callable[[Setup], None]] = {
    "head": head.benchmark,
    **{name: lambda setup, c=contest: steps.contest(setup, *c) for name, contest in steps.CONTESTS.items()},
    "speedrun": speedrun.benchmark,
    "chat": chat.benchmark,
    "classify": classify.benchmark,
    "layouts": layouts.memory,
    "scaling": layouts.scaling,
    "checkpoint": layouts.checkpoint,
    "baselines": baselines.benchmark,
}
DEFAULT = {
    "cpu": ["head", "tensor", "data", "single", "masked", "zero", "speedrun"],
    "cuda": ["gpt2", "head", "tensor", "data"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--rounds", type=int, default=3, help="how often each contestant runs (default: 3)")
    parser.add_argument("--corpus", type=Path, help="Tiny Shakespeare, for `speedrun`")
    parser.add_argument("--instructions", type=Path, help="a JSON array of Alpaca's records, for `chat`")
    parser.add_argument("--chat-steps", type=int, default=Setup.chat_steps, help="(default: %(default)s)")
    parser.add_argument(
        "--trl-batching", nargs="+", choices=chat.BATCHINGS, default=Setup.trl_batching, help="for `chat`"
    )
    parser.add_argument("--sst2", type=Path, metavar="FOLDER", help="train.tsv and dev.tsv, for `classify`")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that the benchmark works")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    device = hardware.choose_device(arguments.device, 1)
    machine = hardware.describe(torch.device(device))
    print(f"{machine['device']}, {machine['cores']} cores, torch {machine['versions']['torch']}")
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(device, arguments.rounds, Path(scratch), arguments.corpus, arguments.small)
        setup = replace(
            setup,
            instructions=arguments.instructions,
            chat_steps=arguments.chat_steps,
            trl_batching=tuple(arguments.trl_batching),
            sst2=arguments.sst2,
        )
        for name in arguments.workloads or DEFAULT[device]:
            WORKLOADS[name](setup)


if __name__ == "__main__":
    main()
