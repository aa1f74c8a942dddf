"""`megapos verify`: shows that a layout trains as one process does."""

import argparse
import sys
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from ..launch import forks
from ..settings.compose import add_config_arguments, compose, stated_keys

if TYPE_CHECKING:
    from ..tools.verify import Verdict


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "megapos verify",
        description="Train a config for a few fp32 steps on its layout and in one process, and compare. "
        "It uses CPU ranks where there are too few GPUs, and exits with 1 on a mismatch.",
    )
    add_config_arguments(parser)
    parser.add_argument("--steps", type=int, default=3, help="how many steps to run (default: 3)")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.steps < 1:
        raise ValueError(f"--steps {arguments.steps} must be 1 or more")
    config = compose(arguments.overrides, arguments.config_dir, arguments.config_name)
    forks.warm_up()
    import torch

    from ..run.capacity import resolve_to_fit
    from ..run.opening import open_data
    from ..run.report import describe_layout
    from ..run.resolve import resolve_model
    from ..tools.verify import other_micro_batch, verify

    train, parallel = config.train, config.parallel
    train.precision, train.stop_at, config.run_dir = "fp32", arguments.steps, None
    chooses_micro_batch = not train.micro_batch  # then another layout would get another one
    train.compile = train.compile is True
    if train.device == "auto" and parallel.ranks > torch.cuda.device_count():
        train.device = "cpu"
    if config.model.attention_dropout:
        print("model.attention_dropout is off for this check: its draws depend on the layout.")
        config.model.attention_dropout = 0.0
    resolve_model(config, stated_keys(arguments.overrides, arguments.config_dir, arguments.config_name))
    config = resolve_to_fit(config)
    open_data(config)
    print(f"Comparing {describe_layout(config)} with one process", flush=True)
    size = other_micro_batch(config) if chooses_micro_batch else config.train.micro_batch
    verdict = verify(config, size)
    _show(verdict)
    if verdict.failure and verdict.layout.draws:
        print("The model draws from torch's generator, as nn.Dropout does. Those draws depend on the layout.")
    if verdict.failure and size != config.train.micro_batch:
        print(
            f"The micro-batches had {config.train.micro_batch} and {size} samples. If it passes with "
            "train.micro_batch stated, the model mixes the samples of a micro-batch."
        )
    if verdict.failure:
        sys.exit(f"MISMATCH: {verdict.failure}")
    print("OK: this layout trains as one process does.")


def _show(verdict: "Verdict") -> None:
    steps = Table("step", "loss", "difference", "gradient norm", "difference", box=box.SIMPLE_HEAD)
    metrics = {(one.what, one.step): one.absolute for one in verdict.differences if not one.name}
    for step, values in enumerate(verdict.layout.steps, 1):
        cells = [(f"{values[name]:.6f}", f"{metrics[name, step]:.1e}") for name in ("loss", "gradient norm")]
        steps.add_row(str(step), *cells[0], *cells[1])
    tensors = Table("", "largest difference", "relative", "allowed", "worst", box=box.SIMPLE_HEAD)
    for what, label in {
        "gradient": "gradients",
        "optimizer state": "optimizer state",
        "value": "weights",
    }.items():
        if differences := [one for one in verdict.differences if one.what == what and one.name]:
            worst = max(differences, key=lambda difference: difference.relative)
            largest = max(difference.absolute for difference in differences)
            tensors.add_row(
                label, f"{largest:.1e}", f"{worst.relative:.1e}", f"{worst.tolerance:.0e}", worst.name
            )
    Console(markup=False, highlight=False, width=120).print(steps, tensors)
    print("Replicas are not bit-equal." if verdict.layout.drifted else "Replicas are bit-equal.", flush=True)
