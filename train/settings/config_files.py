"""Lets Hydra find a config file's `# @package` line below a `---`, a comment or a byte order mark."""

import re
from itertools import takewhile
from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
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


def install() -> None:
    SourcesRegistry.instance().types["file"] = FileConfigSource
