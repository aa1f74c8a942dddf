"""`megapos plan`: lists what each layout would cost, and recommends one."""

import argparse

from ..settings.compose import add_config_arguments, compose, stated_keys

GIB = 2**30
COLUMNS = "tensor data pipeline zero sequence recompute micro "
COLUMNS += "weights gradients optimizer activations total traffic idle step"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "megapos plan", description="List the memory and traffic of each layout of a config. It needs no GPU."
    )
    add_config_arguments(parser)
    parser.add_argument("--gpus", type=int, default=8, help="the number of GPUs (default: 8)")
    parser.add_argument("--memory", type=float, default=80, help="each one's memory in GiB (default: 80)")
    arguments = parser.parse_intermixed_args(argv)
    if not (0 < arguments.gpus <= 2**20 and arguments.memory > 0):
        raise ValueError("--gpus and --memory must be above 0, and --gpus at most 1,048,576")
    overrides = ["data.train=null", *arguments.overrides]  # a recipe need not be given its corpus
    config = compose(overrides, arguments.config_dir, arguments.config_name)

    from ..run.resolve import resolve_model
    from ..tools.plan import USABLE_MEMORY, Planner

    resolve_model(config, stated_keys(arguments.overrides))
    config.train.device = "cuda"
    room = USABLE_MEMORY * arguments.memory * GIB
    plans = sorted(
        Planner(config).plans(arguments.gpus, arguments.memory * GIB),
        key=lambda plan: (max(plan.fullest.memory, room), plan.seconds, plan.fullest.memory),
    )
    if not plans:
        raise ValueError(
            f"no layout uses all {arguments.gpus} GPUs with train.global_batch={config.train.global_batch}; "
            "make the batch a multiple of their number"
        )

    print("GiB on the fullest rank. Traffic is what a rank sends in a step. Times assume H100s, 8 to a node.")
    _print_row(COLUMNS.split())
    for plan in plans:
        parallel, train, stage = plan.config.parallel, plan.config.train, plan.fullest
        sizes = (
            stage.weights,
            stage.gradients,
            stage.optimizer,
            stage.activations + stage.workspace,
            stage.memory,
        )
        _print_row(
            [
                *map(str, (parallel.tensor, parallel.data, parallel.pipeline, parallel.zero)),
                *("yes" if on else "-" for on in (parallel.sequence, train.recompute)),
                str(train.micro_batch),
                *(f"{size / GIB:.2f}" for size in (*sizes, max(stage.traffic for stage in plan.stages))),
                f"{plan.idle:.0%}",
                f"{plan.seconds:.3g} s" if stage.memory <= room else "too big",
            ]
        )
    best = plans[0]
    if best.fullest.memory > room:
        raise ValueError(
            f"no layout fits: the smallest needs {best.fullest.memory / GIB:.1f} GiB, and "
            f"{room / GIB:.1f} are usable; use more GPUs or a shorter model.context"
        )
    layout = " ".join(f"parallel.{key}={value}" for key, value in vars(best.config.parallel).items())
    train = best.config.train
    print("\nRecommended:")
    print(f"{layout} train.micro_batch={train.micro_batch} train.recompute={train.recompute}".lower())


def _print_row(cells: list[str]) -> None:
    print(
        " ".join(cell.rjust(max(len(title), 7)) for cell, title in zip(cells, COLUMNS.split(), strict=True))
    )
