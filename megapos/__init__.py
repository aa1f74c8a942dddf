"""Model-parallel layers and models whose results do not depend on the layout.

`api.py` lists the public names. Each is imported on first use, from its own module alone, so that a layer
loads nothing but torch and `megapos --help` not even that.
"""

import ast
import functools
import importlib
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megapos.api import *  # noqa: F403
else:

    @functools.cache
    def _homes() -> dict[str, str]:
        """The module of each public name. Running `api.py` would import them all, so it is only read."""
        statements = ast.parse(Path(__file__).with_name("api.py").read_bytes()).body
        imports = [statement for statement in statements if isinstance(statement, ast.ImportFrom)]
        return {alias.name: statement.module for statement in imports for alias in statement.names}

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return sorted(_homes())
        if name not in _homes():
            raise AttributeError(f"module 'megapos' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_homes()[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_homes()})
