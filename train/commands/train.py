"""`megapos train`: a Hydra application, so that its sweeps, launchers and flags all work."""

import os
import sys
from pathlib import Path

import hydra
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig

from ..launch import forks
from ..launch.console import expendable_console
from ..launch.program import is_launched, is_the_program
from ..run.command import is_surely_one_rank, read_command
from ..settings.compose import CONFIG_NAME, OUR_CONFIGS, brief_errors, quoted, stated_in_job
from ..settings.config_files import lenient_files
from ..settings.suggestions import unknown_flag
from ..storage.run_folder import new_name
from .errors import errors_as_exit

# The run folder is ours to make, and Hydra adds nothing to it or to the terminal. They are overrides, so
# that they hold for a user's own primary config too.
HYDRA_OVERRIDES = ["hydra.run.dir=.", "hydra.output_subdir=null"]
HYDRA_OVERRIDES += ["hydra/job_logging=none", "hydra/hydra_logging=none"]
PATH_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")
HYDRA_FLAGS = (
    "--help --hydra-help --version --cfg --resolve --package --run --multirun --shell-completion "
    "--config-path --config-name --config-dir --experimental-rerun --info"
).split()


def job(settings: DictConfig, swept: list[str]) -> float | None:
    """Hydra's task. It returns the validation loss, for sweepers to minimise.

    `swept` has the keys to which the command line gives several values.
    """
    context = HydraConfig.get()
    with expendable_console():
        if context.mode == RunMode.MULTIRUN:  # a job that fails is recorded, and the sweep goes on
            return _job(settings, context, swept)
        with errors_as_exit():  # Hydra would add lines of its own to an exception
            return _job(settings, context, swept)


def _job(settings: DictConfig, context: HydraConf, swept: list[str]) -> float | None:
    stated, config = stated_in_job(context), read_command(settings)
    is_sweep = context.mode == RunMode.MULTIRUN
    if not is_launched() and (is_sweep or not is_surely_one_rank(config)):
        forks.warm_up()
    from ..run.job import run_job
    from ..run.joining import join_job
    from ..storage.sweep import job_folder

    if is_sweep:
        numbered = Path(context.runtime.output_dir)
        config.run_dir = str(
            job_folder(numbered, config, stated, [*swept, *(context.sweeper.get("params") or {})])
        )
        elsewhere = "" if Path(config.run_dir) == numbered else f" (in folder {Path(config.run_dir).name})"
        print(f"\nJob {context.job.num}{elsewhere}: {' '.join(context.overrides.task)}", flush=True)
    if is_launched():
        result = join_job(config, stated, owns_process=True)
    elif is_sweep:  # each job has processes of its own, so that even a crash leaves the sweep to go on
        result = run_job(config, stated)
    else:
        result = run_job(config, stated, lone_rank_here=True, owns_process=is_the_program())
    if result.stop_signal:
        sys.exit(128 + result.stop_signal)  # as if the signal had ended the process
    return result.val_loss


def _sweep_folder(overrides: list[Override]) -> str:
    """A sweep's jobs are numbered folders inside `run_dir`."""
    given = [override for override in overrides if override.key_or_group == "run_dir"]
    if given and given[-1].is_sweep_override():
        raise ValueError(
            "run_dir cannot be swept; give one folder, and each job gets a numbered one inside it"
        )
    folder = given[-1].value() if given else None
    return new_name() if folder is None else str(Path(str(folder)).expanduser())


def _flags_and_overrides(argv: list[str]) -> tuple[list[str], list[str]]:
    """Hydra's parser takes overrides only in one unbroken run."""
    flags: list[str] = []
    overrides: list[str] = []
    for before, word in zip(["", *argv], argv, strict=False):
        is_override = word[:1] == "~" or ("=" in word and word[0] != "-")
        (overrides if is_override and before not in PATH_FLAGS else flags).append(word)
    return flags, overrides


def _check_flags(flags: list[str]) -> None:
    """Hydra's parser takes the start of a flag's name for the flag."""
    for word in flags:
        name = word.partition("=")[0]
        if name.startswith("--") and not any(known.startswith(name) for known in HYDRA_FLAGS):
            raise unknown_flag(word)


def main(argv: list[str]) -> None:
    argv = [word for word in argv if not word.startswith(("--local_rank", "--local-rank"))]
    is_sweep = not {"-m", "--multirun"}.isdisjoint(argv)
    if is_sweep and is_launched():
        raise ValueError("--multirun starts its own ranks for each job; run it without an outside launcher")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra prints errors itself, at length
    with brief_errors(), expendable_console(), lenient_files():
        flags, overrides = _flags_and_overrides(argv)
        _check_flags(flags)
        parsed = OverridesParser.create().parse_overrides(overrides)
        folder, swept = _sweep_folder(parsed), [one.key_or_group for one in parsed if one.is_sweep_override()]
        if is_sweep:
            from ..storage.sweep import check_sweep_folder

            check_sweep_folder(Path(folder))
        sys.argv = [
            "megapos train",
            *flags,
            *HYDRA_OVERRIDES,
            f"hydra.sweep.dir={quoted(folder)}",
            *overrides,
        ]

        def task(settings: DictConfig) -> float | None:
            return job(settings, swept)

        try:
            hydra.main(OUR_CONFIGS, CONFIG_NAME, version_base="1.3")(task)()
        finally:
            if is_sweep:
                from ..tools.compare import print_results

                print_results(folder)
