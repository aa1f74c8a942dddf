"""Hydra's edge: composes overrides into a `Config`, and says briefly what is wrong with them."""

import argparse
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.conf import HydraConf
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from . import config_files
from .config import SCHEMA_NAME, SECTIONS, Config, flatten, nearest_key

CONFIG_PACKAGE, CONFIG_NAME = "megapos.configs", "megapos"

config_files.install()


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
        guess = f"did you mean {nearest}?" if (nearest := nearest_key(key)) else "see `megapos train --help`"
        return f"there is no setting {key}; {guess}"
    text = text.partition("Config search path:")[0].strip()
    return re.sub(r"\s*\n\s*", " ", re.sub(r"(?<!:)\n\t", ", ", text))


def compose(
    overrides: Sequence[str], config_dir: str | None = None, config_name: str = CONFIG_NAME
) -> Config:
    """The config that `megapos train` would compose, before the machine and the data fill anything in."""
    loader = ConfigLoaderImpl(_search_path(config_dir))
    with brief_errors():
        settings = loader.load_configuration(config_name, list(overrides), RunMode.RUN)
        config = Config.parse(
            OmegaConf.masked_copy(settings, [str(key) for key in settings if key != "hydra"])
        )
    config.check()
    return config


def stated_keys(
    overrides: Sequence[str], config_dir: str | None = None, config_name: str = CONFIG_NAME
) -> set[str]:
    """The settings that the user wrote, in an override or in a config file that they chose.

    A group whose option they chose, as in `model=gpt2`, is among the keys too.
    """
    return _stated_keys(_search_path(config_dir), config_name, overrides)


def stated_in_job(job: HydraConf) -> set[str]:
    """The same for a job that Hydra has started."""
    search_path = ConfigSearchPathImpl()
    for source in job.runtime.config_sources:
        search_path.append(source.provider, f"{source.schema}://{source.path}")
    return _stated_keys(search_path, job.job.config_name, [*job.overrides.hydra, *job.overrides.task])


def _search_path(config_dir: str | None) -> ConfigSearchPath:
    if config_dir is not None and not Path(config_dir).is_dir():
        raise ValueError(f"--config-dir {config_dir} is not a folder")
    version.setbase("1.3")
    search_path = create_config_search_path(f"pkg://{CONFIG_PACKAGE}")
    if config_dir is not None:  # where Hydra's own flag puts it; its compose API has no such option
        search_path.prepend(
            "command-line", f"file://{Path(config_dir).absolute()}", SearchPathQuery("schema")
        )
    return search_path


def _stated_keys(
    search_path: ConfigSearchPath, config_name: str | None, overrides: Sequence[str]
) -> set[str]:
    """Hydra keeps no record of where a value came from, so this goes through the files that it merges."""
    loader, written = ConfigLoaderImpl(search_path), set[str]()
    with brief_errors():
        parsed, files = loader._parse_overrides_and_create_caching_repo(config_name, list(overrides))
        merged = create_defaults_list(files, config_name, parsed, prepend_hydra=True, skip_missing=False)
        for entry in merged.defaults:
            file = loader._load_single_config(entry, files)
            group = str(entry.config_path).rpartition("/")[0]
            is_chosen = group in merged.overrides.override_choices
            is_default = CONFIG_NAME in (entry.config_path, entry.parent) and not is_chosen
            if entry.config_path == SCHEMA_NAME or (is_default and file.path == f"pkg://{CONFIG_PACKAGE}"):
                continue
            content: Any = OmegaConf.to_container(file.config)
            written |= {group, *flatten(content)}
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
