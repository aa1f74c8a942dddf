"""What the user asks for in one start of a run, from the command line or through `fit`."""

from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from ..settings.compose import brief_errors, checked, compose_unchecked, stated_keys
from ..settings.config import Config
from ..storage.run_folder import RunFolder


def compose_command(
    overrides: Sequence[str], config_dir: str | None, config_name: str
) -> tuple[Config, set[str]]:
    """The config, and the keys in it that the user wrote."""
    command = read_command(compose_unchecked(overrides, config_dir, config_name))
    return command, stated_keys(overrides, config_dir, config_name)


def read_command(settings: DictConfig) -> Config:
    """Check what Hydra has composed. Some recipes demand a `data.train`, which a resumed run has already."""
    with brief_errors():
        lacks_corpus = OmegaConf.is_dict(settings.get("data")) and OmegaConf.is_missing(
            settings.data, "train"
        )
        run_dir = settings.get("run_dir")
        if lacks_corpus and run_dir and RunFolder(Path(str(run_dir)).expanduser()).latest.exists():
            settings.data.train = None
    return checked(settings)


def is_surely_one_rank(command: Config) -> bool:
    """Whether the job will need no other process, as far as can be told before torch is imported."""
    return command.parallel.tensor == 1 and command.parallel.ranks == 1 and not command.launch.restarts
