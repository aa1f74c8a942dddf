"""Times attention within a window against full attention: `python -m scripts.bench.window`.

It is one layer's attention alone, forward and backward, with the time to build its mask.
"""

import argparse
import time

import torch

from megapos import Architecture
from megapos.models.inputs import Inputs

HEADS, HEAD_DIM = 4, 64
CASES = [("gpt", 512), ("bert", 65)]


def seconds(kind: str, window: int, length: int, dtype: torch.dtype, rounds: int) -> float:
    """The best of several rounds. A window of 0 is full attention."""
    architecture = Architecture(kind=kind, vocab_size=1, context=length, head_dim=HEAD_DIM).completed()
    inputs = Inputs(architecture, torch.zeros(1, length, dtype=torch.long), None, None, 0, training=True)
    projections = [torch.randn(1, length, HEADS, HEAD_DIM, dtype=dtype, requires_grad=True) for _ in "qkv"]
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        mixed = inputs.sequences(window, None).attend(*(x.transpose(1, 2) for x in projections))
        torch.autograd.grad(mixed, projections, mixed)
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for kind, window in CASES:
        for dtype in (torch.float32, torch.bfloat16):
            full, local = (seconds(kind, size, args.length, dtype, args.rounds) for size in (0, window))
            print(
                f"{kind} {dtype}: full {1000 * full:.0f} ms, window={window} {1000 * local:.0f} ms, "
                f"{full / local:.1f}x"
            )


if __name__ == "__main__":
    main()
