"""`python -m megapos.train` is `megapos train`, for launchers that take a module."""

import sys

from .cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
