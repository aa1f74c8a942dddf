"""Hydra's edge: composes overrides into a `Config`, and says briefly what is wrong with them."""

import argparse
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from .config import Config, nearest_key

CONFIG_PACKAGE, CONFIG_NAME = "megapos.configs", "megapos"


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
        return "an experiment's file must start with the line `# @package _global_`, with nothing above it"
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__
    if isinstance(cause, OmegaConfBaseException):
        override = re.search(r"Could not override '([^']+)'", text)
        key, reason = override[1] if override else str(cause.full_key), str(cause).splitlines()[0]
        if isinstance(cause, MissingMandatoryValue):
            return f"{key} has no default in this config; give it, as in {key}=VALUE"
        if not isinstance(cause, AttributeError | KeyError):
            return f"{key}: {reason}"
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
    if config_dir is not None and not Path(config_dir).is_dir():
        raise ValueError(f"--config-dir {config_dir} is not a folder")
    version.setbase("1.3")
    search_path = create_config_search_path(f"pkg://{CONFIG_PACKAGE}")
    if config_dir is not None:  # where Hydra's own flag puts it; its compose API has no such option
        search_path.prepend(
            "command-line", f"file://{Path(config_dir).absolute()}", SearchPathQuery("schema")
        )
    with brief_errors():
        loader = ConfigLoaderImpl(search_path)
        settings = loader.load_configuration(config_name, list(overrides), RunMode.RUN)
        config = Config.parse(
            OmegaConf.masked_copy(settings, [str(key) for key in settings if key != "hydra"])
        )
    config.check()
    return config


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """For commands that take a config as `megapos train` does."""
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="as for `megapos train`")
    parser.add_argument("--config-dir", metavar="DIR", help="a folder with your own configs")
    parser.add_argument("--config-name", default=CONFIG_NAME, metavar="NAME", help="your own primary config")


def quoted(text: str) -> str:
    """Any text as the value of an override."""
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # or OmegaConf would take it for an interpolation
    return "'" + re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + ("\\'" if found[2] else ""), text) + "'"


def stated_keys(overrides: Sequence[str]) -> set[str]:
    """The keys that the user typed."""
    return {override.partition("=")[0].lstrip("+~") for override in overrides}
