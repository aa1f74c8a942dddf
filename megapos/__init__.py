"""Model-parallel layers and models whose results do not depend on the layout.

Names are imported on first use, so that `megapos --help` answers without loading torch.
"""

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megapos.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # `from megapos import layers` asks here before it looks for the subpackage.
        if importlib.util.find_spec(f"{__name__}.{name}") is None:
            api = importlib.import_module("megapos.api")
            if name == "__all__" or name in api.__all__:
                return getattr(api, name)
        raise AttributeError(f"module 'megapos' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})
