"""Hydra's edge: composes overrides into a `Config`, and says briefly what is wrong with them."""

import argparse
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.conf import HydraConf
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from .config import SCHEMA_NAME, SECTIONS, Config, flatten
from .hydra_session import hydra_session
from .suggestions import advice_for_key

CONFIG_PACKAGE, CONFIG_NAME = "megapos.configs", "megapos"
OUR_CONFIGS = f"pkg://{CONFIG_PACKAGE}"


@contextmanager
def brief_errors() -> Iterator[None]:
    """Turn the many-line errors of Hydra, OmegaConf and YAML into a `ValueError` of one line."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise ValueError(_explain(error)) from error


def _explain(error: BaseException) -> str:
    text = str(error)
    if isinstance(error, OverrideParseException):
        return (
            f"cannot read the override {error.override}; write key=value, and give a value with brackets, "
            "commas or other signs its own quotes, as in \"data.train='my (new) text.txt'\""
        )
    if "@experiment." in text or "Key 'experiment' not in" in text:
        return "an experiment's file must start with the line `# @package _global_`, above its settings"
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__
    if isinstance(cause, OmegaConfBaseException):
        override = re.search(r"Could not override '([^']+)'", text)
        key, reason = override[1] if override else str(cause.full_key), str(cause).splitlines()[0]
        if isinstance(cause, MissingMandatoryValue):
            return f"{key} has no default in this config; give it, as in {key}=VALUE"
        if not isinstance(cause, AttributeError | KeyError):
            return f"{key}: {reason}" if key else reason
        if ".args." in key:
            return f"{key} is a new key; add it as +{key}=VALUE"
        return f"there is no setting {key}; {advice_for_key(key)}"
    text = text.partition("Config search path:")[0].strip()
    return re.sub(r"\s*\n\s*", " ", re.sub(r"(?<!:)\n\t", ", ", text))


def compose(
    overrides: Sequence[str], config_dir: str | None = None, config_name: str = CONFIG_NAME
) -> Config:
    """The config that `megapos train` would compose, before the machine and the data fill anything in."""
    return checked(compose_unchecked(overrides, config_dir, config_name))


def compose_unchecked(overrides: Sequence[str], config_dir: str | None, config_name: str) -> DictConfig:
    with brief_errors(), hydra_session(_locations(config_dir)):
        return hydra.compose(config_name, list(overrides))


def checked(settings: DictConfig) -> Config:
    """What Hydra has composed, with its keys, types and values checked."""
    with brief_errors():
        config = Config.parse(settings)
    config.check()
    return config


def stated_keys(
    overrides: Sequence[str], config_dir: str | None = None, config_name: str = CONFIG_NAME
) -> set[str]:
    """The settings that the user wrote, in an override or in a config file that they chose.

    A group whose option they chose, as in `model=gpt2`, is among the keys too.
    """
    locations = _locations(config_dir)
    if config_dir is None and not any("hydra.searchpath" in override for override in overrides):
        return _stated_keys(locations, config_name, overrides)
    # `hydra.searchpath` may add places, which are known only after composing.
    with brief_errors(), hydra_session(locations):
        return stated_in_job(hydra.compose(config_name, list(overrides), return_hydra_config=True).hydra)


def stated_in_job(job: HydraConf) -> set[str]:
    """The same for a job that Hydra has composed."""
    sources = [source for source in job.runtime.config_sources if source.provider not in ("hydra", "schema")]
    locations = [f"{source.schema}://{source.path}" for source in sources]
    return _stated_keys(locations, job.job.config_name, [*job.overrides.hydra, *job.overrides.task])


def _locations(config_dir: str | None) -> list[str]:
    """Where configs are looked for, in the order that Hydra's `--config-dir` gives."""
    if config_dir is None:
        return [OUR_CONFIGS]
    if not Path(config_dir).is_dir():
        raise ValueError(f"--config-dir {config_dir} is not a folder")
    return [OUR_CONFIGS, f"file://{Path(config_dir).absolute()}"]


def _stated_keys(locations: Sequence[str], config_name: str | None, overrides: Sequence[str]) -> set[str]:
    """Hydra keeps no record of where a value came from, so this goes through the files that it merges."""
    written = set[str]()
    with brief_errors(), hydra_session(locations) as loader:
        merged = loader.compute_defaults_list(config_name, list(overrides), RunMode.RUN)
        for entry in merged.defaults:
            path = str(entry.config_path)
            if path == SCHEMA_NAME or path.startswith("hydra/"):
                continue
            source = next(one for one in loader.get_sources() if one.available() and one.is_config(path))
            file, group = source.load_config(path), path.rpartition("/")[0]
            is_chosen = group in merged.overrides.override_choices
            is_default = CONFIG_NAME in (path, entry.parent) and not is_chosen
            if is_default and file.path == OUR_CONFIGS:
                continue
            content: Any = OmegaConf.to_container(file.config)
            written |= {group, *flatten({entry.package: content} if entry.package else content)}
    for override in merged.config_overrides:
        written |= flatten({override.key_or_group: override.value()}).keys()
    written = {".".join(key.split(".")[:2]) for key in written}  # `model.args.window` states `model.args`
    return written & {*SECTIONS, *Config().settings()}


def as_override(key: str, text: str) -> str:
    """`key=text` as a word of a shell command."""
    return shlex.quote(
        f"{key}={text if re.fullmatch(r'[./A-Z_a-z][-./0-9A-Z_a-z]*', text) else quoted(text)}"
    )


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """For commands that take a config as `megapos train` does."""
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="as for `megapos train`")
    parser.add_argument("--config-dir", metavar="DIR", help="a folder with your own configs")
    parser.add_argument("--config-name", default=CONFIG_NAME, metavar="NAME", help="your own primary config")


def quoted(text: str) -> str:
    """Any text as the value of an override."""
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # or OmegaConf would take it for an interpolation
    return "'" + re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + ("\\'" if found[2] else ""), text) + "'"
