"""Lets Hydra find a config file's `# @package` line below a `---`, a comment or a byte order mark."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult

PREAMBLE = re.compile(r"\s*(%.*|(---)?\s*(#.*)?)")  # a line that YAML allows before the content
PACKAGE = re.compile(r"\s*(?:---\s+)?#\s*@package\s+(\S+)\s*")


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's own reads that line only at the very top. Its registry insists on this name for the class."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        try:
            result = super().load_config(config_path)
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8; save it in that encoding") from None
        for line in takewhile(PREAMBLE.fullmatch, path.read_text("utf-8-sig").splitlines()):
            if found := PACKAGE.fullmatch(line):
                result.header["package"] = found[1]
        return result


@contextmanager
def lenient_files() -> Iterator[None]:
    """Inside this block Hydra reads files with that class. Its public API cannot replace its own."""
    Plugins.instance()  # its first use registers Hydra's own class
    types = SourcesRegistry.instance().types
    earlier, types["file"] = types["file"], FileConfigSource
    try:
        yield
    finally:
        types["file"] = earlier
