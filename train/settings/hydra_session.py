"""Sets Hydra up for our own use, and puts back the state of a calling program that uses Hydra too."""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.version import VersionBase

from .config_files import lenient_files

_locations: ContextVar[Sequence[str]] = ContextVar("config_locations", default=())
_one_at_a_time = threading.RLock()


class _Locations(SearchPathPlugin):
    """Hydra's way to search several places in a given order. Outside a session it adds none."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for location in _locations.get():
            search_path.append("megapos", location)


@contextmanager
def hydra_session(locations: Sequence[str]) -> Iterator[ConfigLoader]:
    """Inside this block, `hydra.compose` looks for configs in these `pkg://` and `file://` places."""
    with _one_at_a_time, lenient_files(), ExitStack() as undo:
        singleton: Any
        for singleton in (GlobalHydra, VersionBase):
            undo.callback(singleton.set_instance, singleton.instance())
            singleton.set_instance(copy.copy(singleton.instance()))
        undo.callback(JobRuntime().set, "name", JobRuntime().get("name"))
        undo.callback(_locations.reset, _locations.set(locations))
        Plugins.instance().register(_Locations)
        GlobalHydra.instance().clear()
        # It wants a first place. Its own configs come first in any case, so naming them adds nothing.
        hydra.initialize_config_module("hydra.conf", job_name="megapos", version_base="1.3")
        yield GlobalHydra.instance().config_loader()
