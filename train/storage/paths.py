"""Finds the files that a run's config names by relative paths, from any current folder."""

import glob
from pathlib import Path
from typing import Any

# The settings that hold a path, or a list of paths and weights.
PATHS = ("data.train", "data.val", "data.cache_dir", "data.tokenizer", "model.init_from")


def located(value: Any, directory: str | None) -> Any:
    """A setting of a run that was started in `directory`, as it must be spelled in the current folder.

    A path that leads nowhere from `directory` stays as it is, since the project may have moved here.
    """
    if isinstance(value, list):
        return [located(item, directory) for item in value]
    if not isinstance(value, str) or not directory or Path(directory) == Path.cwd():
        return value
    if Path(value).expanduser().is_absolute() or value == "bytes":
        return value
    path = f"{directory}/{value}"
    if Path(path).exists() or Path(f"{path}.idx").exists():
        return path
    pattern = f"{glob.escape(directory)}/{value}"
    return pattern if glob.glob(pattern, recursive=True) else value  # noqa: PTH207
