"""`megapos plot`: draws the loss curves of runs."""

import argparse
import itertools
import textwrap

from ..tools.compare import labels, runs_in

AXES = {"steps": ("step", "step"), "tokens": ("tokens", "tokens"), "time": ("seconds", "seconds of training")}
# Each curve is thinner than the one below it and has other gaps, so that equal curves all stay visible.
DASHES = ("-", (0, (5, 3)), (0, (1, 2)), (0, (6, 2, 1, 2)), (4, (3, 6)))


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "megapos plot", description="Draw training loss as lines and validation loss as dots."
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, or a sweep's")
    parser.add_argument(
        "-x", "--x", choices=AXES, default="steps", help="the horizontal axis (default: steps)"
    )
    parser.add_argument("-o", "--output", default="loss.png", help="a .png, .svg or .pdf (default: loss.png)")
    arguments = parser.parse_intermixed_args(argv)
    runs = []
    for folder in arguments.runs:
        if not (found := [run for run in runs_in(folder) if run.read_metrics()]):
            raise ValueError(f"{folder} is neither a run with metrics nor a folder of such runs")
        runs += found

    import numpy as np
    from matplotlib.figure import Figure

    key, title = AXES[arguments.x]
    figure = Figure(figsize=(8, 4.2 + 0.2 * len(runs)), dpi=110, layout="constrained")
    axes, curves = figure.subplots(), []
    widths = np.linspace(min(len(runs) + 0.5, 5), 1.2, len(runs))
    for run, width, dashes in zip(runs, widths, itertools.cycle(DASHES)):
        lines = run.read_metrics()
        training = [line for line in lines if "loss" in line]
        steps, positions = [line["step"] for line in training], [line[key] for line in training]
        losses = np.array([line["loss"] for line in training], dtype=float)  # a null leaves a gap
        curves += axes.plot(positions, losses, linewidth=width, linestyle=dashes, alpha=0.85)
        validation = [line for line in lines if line.get("val_loss") is not None]
        if validation and training:  # a validation has a step alone, so it is placed by the training lines
            at = np.interp([line["step"] for line in validation], steps, positions)
            dots, color = [line["val_loss"] for line in validation], curves[-1].get_color()
            axes.plot(at, dots, "o", color=color, markersize=3 + 2 * width, markeredgewidth=0, zorder=3)
    axes.set(xlabel=title, ylabel="loss (lines: training, dots: validation)")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(
        curves, ["-"] * len(runs), loc="outside lower center", frameon=False, fontsize=9, handlelength=4
    )
    for text, label in zip(legend.get_texts(), labels(runs), strict=True):
        text.set(text=textwrap.fill(label, 110), parse_math=False)  # a $ or a leading _ stays text
    figure.savefig(arguments.output)
    print(f"Wrote {arguments.output}")
