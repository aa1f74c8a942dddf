"""`megapos plan`: shows the best few layouts of a config, and what each would cost."""

import argparse
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..settings.compose import add_config_arguments, compose, stated_keys

if TYPE_CHECKING:
    from ..run.planner import Plan, Planner

WIDTH = 80
COLUMNS = "tensor data pipeline zero sequence recompute micro    GiB  tokens/s       run"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "megapos plan", description="Show the fastest layouts of a config that fit. It needs no GPU."
    )
    add_config_arguments(parser)
    parser.add_argument("--gpus", type=int, default=8, help="the number of GPUs (default: 8)")
    parser.add_argument("--memory", type=float, default=80, help="each one's memory in GiB (default: 80)")
    parser.add_argument("--top", type=int, default=8, help="how many layouts to show (default: 8)")
    arguments = parser.parse_intermixed_args(argv)
    if not (0 < arguments.gpus <= 2**20 and arguments.memory > 0 and arguments.top > 0):
        raise ValueError("--gpus, --memory and --top must be above 0, and --gpus at most 1,048,576")
    overrides = ["data.train=null", *arguments.overrides]  # a recipe need not be given its corpus
    config = compose(overrides, arguments.config_dir, arguments.config_name)

    from ..run.capacity import check_gpus
    from ..run.planner import GIB, Planner
    from ..run.resolve import check_stated_layout, check_targets, resolve_model

    resolve_model(config, stated_keys(arguments.overrides, arguments.config_dir, arguments.config_name))
    check_gpus(config, arguments.gpus, arguments.memory * GIB)
    check_targets(config)
    check_stated_layout(config)
    train = config.train
    train.device, train.precision = "cuda", "bf16" if train.precision == "auto" else train.precision
    planner = Planner(config, arguments.memory * GIB)
    best = planner.choose(range(arguments.gpus, arguments.gpus + 1))
    count = planner.footprints.parameter_count
    print(f"{count:,} parameters, {train.steps:,} steps of {config.step_tokens:,} tokens")
    print(
        f"GPUs: {arguments.gpus:,} of {arguments.memory:g} GiB. Times are estimates for H100s, 8 to a node."
    )
    for note in _notes(planner):
        print(textwrap.fill(note, WIDTH))
    print(f"\n{COLUMNS}")
    for plan in planner.ranked(arguments.gpus)[: arguments.top]:
        print(_row(plan, plan.memory / GIB, planner.fits(plan)))

    chosen = [f"parallel.{key}={value}" for key, value in vars(best.config.parallel).items()]
    chosen += [f"train.{key}={getattr(best.config.train, key)}" for key in ("micro_batch", "recompute")]
    print("\nmegapos train picks the first by itself. As overrides:")
    print(" \\\n".join(textwrap.wrap(" ".join(chosen).lower(), WIDTH - 2)))


def _notes(planner: "Planner") -> Iterator[str]:
    """What is frozen, what the figures assume, and what was not considered."""
    survey, stock = planner.footprints.survey, planner.config.model.kind.upper()
    if survey.problem:
        yield (
            f"The model could not be built on the meta device ({survey.problem}), so the parameters of a "
            f"plain {stock} stand in for its own."
        )
    elif frozen := survey.parameter_count - survey.trained_count:
        yield f"{frozen:,} of the parameters are frozen."
    if not survey.has_known_passes:
        logits = ", with all the logits held" if survey.holds_logits else ""
        yield f"The activations and times of a plain {stock} stand in for the model's own{logits}."
    if never := planner.never_chosen():
        yield f"Used only if you state them, after `megapos verify`: {', '.join(never)}."


def _row(plan: "Plan", gib: float, fits: bool) -> str:
    parallel, train = plan.config.parallel, plan.config.train
    sequence, recompute = ("yes" if on else "-" for on in (parallel.sequence, train.recompute))
    speed = _short(plan.config.step_tokens / plan.seconds, {"G": 1e9, "M": 1e6, "k": 1e3, "": 1})
    length = _short(plan.seconds * train.steps, {" days": 86400, " h": 3600, " min": 60, " s": 1})
    return (
        f"{parallel.tensor:6} {parallel.data:4} {parallel.pipeline:8} {parallel.zero:4} {sequence:>8} "
        f"{recompute:>9} {train.micro_batch:5} {gib:6.1f} {speed:>9} {length if fits else 'too big':>9}"
    )


def _short(value: float, units: dict[str, float]) -> str:
    """About three digits, in the first unit of which there are at least two."""
    name = next((name for name, size in units.items() if value >= 2 * size), list(units)[-1])
    amount = value / units[name]
    return f"{amount:.0f}{name}" if amount >= 100 else f"{amount:.1f}{name}"
