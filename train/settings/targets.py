"""Finds the classes of a config that the running script or notebook defines."""

import re
import sys
from typing import Any

from .config import Config


def defined_in_main(config: Config) -> dict[str, Any]:
    """What the targets name in the running script or notebook. For `__main__.A.B`, that is `A`."""
    main = vars(sys.modules["__main__"])
    matches = (re.match(r"__main__[.:](\w+)", target) for target in config.targets().values())
    return {match[1]: main[match[1]] for match in matches if match and match[1] in main}
