"""What a run's folder says about the run: `config.yaml`, and in `megapos.json` how that config came about."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from megapos.checkpoint import FORMAT_VERSION

from ..settings.compose import brief_errors
from ..settings.config import FIRST_SECTIONS, SECTIONS, TOP_LEVEL, Config
from .files import write_whole

CONFIG, RECORD = "config.yaml", "megapos.json"
RECORD_TYPES = {
    "format_version": int,
    "first_version": int,
    "directory": str,
    "stated": list,
    "filled": dict,
    "wandb_id": str,
}


@dataclass(frozen=True)
class RunDescription:
    """A run's settings, as they were asked for and as they were used.

    Attributes:
        config: the resolved config.
        asked: its `settings` before anything was filled in, such as `train.device: auto`.
        stated: the keys that the user wrote, at the first start or at a later one.
        directory: the folder from which its relative paths lead.
        wandb_id: the id under which Weights & Biases knows the run.
        first_version: of the format, when the run began. After version 1, `asked` has filled-in values too.
        version: of the format, as it is stored now. Version 1 kept `config` alone.
    """

    config: Config
    asked: dict[str, Any]
    stated: set[str] = field(default_factory=set)
    directory: str | None = None
    wandb_id: str | None = None
    first_version: int = FORMAT_VERSION
    version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: Path) -> "RunDescription":
        """A value that someone has edited in `config.yaml` counts as asked for."""
        config = _read_config(folder / CONFIG)
        asked = config.settings()
        if not (folder / RECORD).exists():
            return cls(config, asked, wandb_id=_version_1_wandb_id(folder), first_version=1, version=1)
        record = read_record(folder)
        if record is None:
            raise ValueError(f"{folder / RECORD} is damaged; restore it from a copy, or remove it")
        if record["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"{folder} has format version {record['format_version']}, and this megapos reads up to "
                f"{FORMAT_VERSION}; upgrade megapos"
            )
        for key, (before, after) in record["filled"].items():
            if key in asked and asked[key] == after:
                asked[key] = before
        stated, wandb_id = set(record["stated"]), record["wandb_id"] or None
        return cls(config, asked, stated, record["directory"], wandb_id, record["first_version"])

    def write(self, folder: Path) -> None:
        """The config gets no `run_dir`, so that running it again makes a new folder."""
        used = self.config.settings()
        record = {
            "format_version": FORMAT_VERSION,
            "first_version": self.first_version,
            "directory": self.directory or "",
            "stated": sorted(self.stated),
            "filled": {key: [value, used[key]] for key, value in self.asked.items() if value != used[key]},
            "wandb_id": self.wandb_id or "",
        }
        texts = {
            RECORD: json.dumps(record, indent=1) + "\n",
            CONFIG: _as_yaml(asdict(self.config) | {"run_dir": None}),
        }
        # A kill may come between the two. In a new folder the record is what marks the config as ours, and
        # in an old one it must not claim a version that the config does not have yet.
        for name in (CONFIG, RECORD) if (folder / CONFIG).exists() else (RECORD, CONFIG):
            write_whole(folder / name, texts[name])


def read_record(folder: Path) -> dict[str, Any] | None:
    """The content of `megapos.json`, or None if the folder has no such file of ours."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None
    if not isinstance(record, dict) or any(type(record.get(k)) is not t for k, t in RECORD_TYPES.items()):
        return None
    is_sound = all(isinstance(pair, list) and len(pair) == 2 for pair in record["filled"].values())
    return record if is_sound and all(isinstance(key, str) for key in record["stated"]) else None


def has_written_config(folder: Path) -> bool:
    """Whether `config.yaml` is, to the letter, what megapos writes. Version 1 left no other mark."""
    try:
        text = (folder / CONFIG).read_text("utf-8").replace("\\${", "${")
        settings = yaml.safe_load(text)
    except (OSError, ValueError, yaml.YAMLError):
        return False
    expected, later = [*FIRST_SECTIONS, "run_dir"], {*SECTIONS, *TOP_LEVEL}.difference(FIRST_SECTIONS)
    is_whole = isinstance(settings, dict) and [key for key in settings if key not in later] == expected
    return is_whole and _as_yaml(settings) == text.replace("${", "\\${")


def _as_yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).replace("${", "\\${")


def _read_config(path: Path) -> Config:
    try:
        with brief_errors():
            settings = OmegaConf.load(path)
            if missing := [name for name in FIRST_SECTIONS if name not in settings]:
                raise ValueError(f"it has no section `{missing[0]}`")
            config = Config.parse(settings)
        config.check()
    except ValueError as error:
        raise ValueError(
            f"{path} is not a run's config: {error}. Mend it, or move it away to resume with the config "
            "of the last checkpoint"
        ) from None
    return config


def _version_1_wandb_id(folder: Path) -> str | None:
    """Weights & Biases names its folders `run-DATE_TIME-ID`."""
    names = [path.name.partition("run-")[2] for path in folder.glob("wandb/*run-*_*-*")]
    return max(names).partition("-")[2] if names else None
