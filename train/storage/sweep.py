"""Which folder a sweep's job gets. A job is known by its settings, whatever its number is this time."""

import fcntl
import itertools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from ..settings.config import FIRST_SECTIONS, LAYOUT, SECTIONS, TOP_LEVEL, Config, stands_for_itself
from .description import RunDescription
from .run_folder import RunFolder

# A job that differs only in these is the same job, unless the sweep is over them.
OPERATIONAL = (
    *LAYOUT,
    *("checkpoint.", "launch.", "log.", "data.cache_dir", "train.device", "train.compile", "train.stop_at"),
    *("train.log_every", "train.eval_every", "train.max_skipped", "train.sample_tokens"),
)


def check_sweep_folder(folder: Path) -> None:
    """Refuse a folder that is a run's, or in which Hydra would write over a file of the user's."""
    if folder.is_file():
        raise ValueError(f"run_dir={folder} is a file; name a folder")
    if RunFolder(folder).holds_run():
        raise ValueError(
            f"run_dir={folder} holds a run, and a sweep needs a folder for its jobs; use another"
        )
    if (summary := folder / "multirun.yaml").exists():
        content = yaml.safe_load(summary.read_bytes())
        if not (isinstance(content, dict) and content.keys() >= {"hydra", *FIRST_SECTIONS}):
            raise ValueError(f"run_dir={folder} holds a {summary.name} that is not ours; use a new folder")


def job_folder(numbered: Path, config: Config, stated: Collection[str], swept: Collection[str]) -> Path:
    """The folder that holds this job already, or else a free one, which is then kept for it.

    Args:
        numbered: the folder that Hydra has given it, which is the first choice.
        swept: the keys and groups to which the sweep gives several values.
    """
    sweep = numbered.parent
    with (sweep / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a launcher plugin may start the jobs all at once
        runs = [run for run in map(RunFolder, [numbered, *sorted(sweep.iterdir())]) if run.holds_run()]
        for run in runs:
            if (stored := run.description()) and _is_same_job(stored, config, stated, swept):
                return run.path
        numbers = (sweep / str(number) for number in itertools.count())
        free = next(path for path in itertools.chain([numbered], numbers) if not any(path.glob("[!.]*")))
        free.mkdir(exist_ok=True)
        RunDescription(config, config.settings(), set(stated), str(Path.cwd())).write(free)
        return free


def _is_same_job(
    stored: RunDescription, config: Config, stated: Collection[str], swept: Collection[str]
) -> bool:
    settings, used = config.settings(), stored.config.settings()
    names = {name.lstrip("+") for name in swept}
    # A recipe, such as an `experiment=` file, may set any key.
    sweeps_recipes = any(name.partition(".")[0] not in (*SECTIONS, *TOP_LEVEL) for name in names)

    def counts(key: str) -> bool:
        if stored.first_version == 1 and key not in stated:  # it did not record which values were filled in
            return False
        is_swept = key in names or key.partition(".")[0] in names or (sweeps_recipes and key in LAYOUT)
        return is_swept or not key.startswith(OPERATIONAL)

    def agrees(key: str, value: Any) -> bool:
        is_newly_stated = (
            stored.first_version > 1
            and key in stated
            and key not in stored.stated
            and stands_for_itself(key, value)
        )
        return value == used[key] or (value == stored.asked[key] and not is_newly_stated)

    return all(agrees(key, value) for key, value in settings.items() if counts(key))
