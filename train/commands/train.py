"""`megapos train`: a Hydra application, so that its sweeps, launchers and flags all work."""

import os
import sys

import hydra
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig

from ..cli import errors_as_exit
from ..launch import forks
from ..settings.compose import CONFIG_NAME, CONFIG_PACKAGE, brief_errors, quoted, stated_keys
from ..settings.config import Config
from ..storage.run_folder import new_name

# The run folder is ours to make, and Hydra adds nothing to it or to the terminal. They are overrides, so
# that they hold for a user's own primary config too.
HYDRA_OVERRIDES = ["hydra.run.dir=.", "hydra.output_subdir=null"]
HYDRA_OVERRIDES += ["hydra/job_logging=none", "hydra/hydra_logging=none"]
PATH_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")


def _is_launched() -> bool:
    """By torchrun, deepspeed or a script that sets their variables."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def job(settings: DictConfig) -> float | None:
    """Hydra's task. It returns the validation loss, for sweepers to minimise."""
    context = HydraConfig.get()
    if context.mode == RunMode.MULTIRUN:  # a job that fails is recorded, and the sweep goes on
        return _job(settings, context)
    with errors_as_exit():  # Hydra would add lines of its own to an exception
        return _job(settings, context)


def _job(settings: DictConfig, context: HydraConf) -> float | None:
    with brief_errors():
        config = Config.parse(settings)
    config.check()
    command = ["megapos", "train", *(word for word in sys.argv[1:] if not _is_ours(word))]
    if context.mode == RunMode.MULTIRUN:
        config.run_dir = context.runtime.output_dir
        command = ["megapos", "train", "--config-dir", config.run_dir, "--config-name", "config"]
        print(f"\nJob {context.job.num}: {' '.join(context.overrides.task)}", flush=True)
    if not _is_launched():
        forks.warm_up()
    from ..run.job import join_job, run_job

    return (join_job if _is_launched() else run_job)(config, stated_keys(context.overrides.task), command)


def _is_ours(word: str) -> bool:
    return word in HYDRA_OVERRIDES or word.startswith("hydra.sweep.dir=")


def _sweep_folder(argv: list[str]) -> str:
    """A sweep's jobs are numbered folders inside `run_dir`."""
    given = OverridesParser.create().parse_overrides([word for word in argv if word.startswith("run_dir=")])
    if given and given[-1].is_sweep_override():
        raise ValueError(
            "run_dir cannot be swept; give one folder, and each job gets a numbered one inside it"
        )
    return str(given[-1].value()) if given and given[-1].value() is not None else new_name()


def _overrides_last(argv: list[str]) -> list[str]:
    """Hydra's parser takes overrides only in one unbroken run."""
    flags: list[str] = []
    overrides: list[str] = []
    for before, word in zip(["", *argv], argv, strict=False):
        is_override = word[:1] == "~" or ("=" in word and word[0] != "-")
        (overrides if is_override and before not in PATH_FLAGS else flags).append(word)
    return flags + overrides


def main(argv: list[str]) -> None:
    argv = [word for word in argv if not word.startswith(("--local_rank", "--local-rank"))]
    is_sweep = not {"-m", "--multirun"}.isdisjoint(argv)
    if is_sweep and _is_launched():
        raise ValueError("--multirun starts its own ranks for each job; run it without an outside launcher")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra prints errors itself, at length
    with brief_errors():
        folder = _sweep_folder(argv)
        ours = [*HYDRA_OVERRIDES, f"hydra.sweep.dir={quoted(folder)}"]
        sys.argv = ["megapos train", *_overrides_last(ours + argv)]
        try:
            hydra.main(f"pkg://{CONFIG_PACKAGE}", CONFIG_NAME, version_base="1.3")(job)()
        finally:
            if is_sweep:
                from ..tools.compare import print_results

                print_results(folder)
