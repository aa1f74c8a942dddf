"""`same_losses.py RUN BASELINE` fails unless both logged the same steps and, to rounding, losses."""

import json
import math
import sys
from pathlib import Path


def series(run, key):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[key]) for line in lines if key in line]


if __name__ == "__main__":
    for key in ("loss", "grad_norm", "val_loss"):
        actual, expected = (series(run, key) for run in sys.argv[1:])
        assert expected, f"the baseline has no {key}"
        assert [step for step, _ in actual] == [step for step, _ in expected], f"{key} is at other steps"
        for (step, ours), (_, theirs) in zip(actual, expected, strict=True):
            assert math.isclose(ours, theirs, rel_tol=1e-5), f"{key} at step {step}: {ours} is not {theirs}"
