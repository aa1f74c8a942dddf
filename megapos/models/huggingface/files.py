"""Finding and writing the files of a model. No pickle and no code is ever fetched."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megapos.hub import Repository

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def weight_files(repository: Repository) -> list[Path]:
    """The one safetensors file, or all those that the index lists."""
    if "adapter_config.json" in repository.files():
        raise ValueError(
            "adapter_config.json describes an adapter that transformers would add to these weights; merge it "
            "with peft's merge_and_unload, or move it away"
        )
    if single := repository.find(WEIGHTS):
        return [single]
    if (index := repository.read_object(INDEX)) is None:
        _refuse_partial_cache(repository, WEIGHTS)
        raise ValueError(
            f"there is no {WEIGHTS} or {INDEX}; megapos reads no pickle (.bin), so save the model again "
            "with transformers' save_pretrained"
        )
    if not isinstance(weight_map := index.get("weight_map"), dict):
        raise ValueError(f"{INDEX} has no weight_map; copy the model again")
    paths = []
    for name in sorted(set(map(str, weight_map.values()))):
        if Path(name).name != name or not (path := repository.find(name)):
            _refuse_partial_cache(repository, name)
            raise ValueError(f"{INDEX} lists {name}, which is not a file beside it; copy the model again")
        paths.append(path)
    return paths


def _refuse_partial_cache(repository: Repository, missing: str) -> None:
    if repository.only_cached:
        raise ValueError(
            f"the hub is offline or out of reach, and the cache has no {missing} of commit "
            f"{repository.revision}; run once online, or name a commit that is cached, as in NAME@COMMIT"
        )


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """A draft to write into, which becomes `folder` once all of it is on the disk."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        yield draft
        for path in filter(Path.is_file, draft.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        draft.rename(folder)


def write_object(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(f"could not write {path.name}: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read
