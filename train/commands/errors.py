"""Turns a user's mistake into one line without a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def errors_as_exit() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
