"""The checkpoint format, and how to read it. docs/checkpoints.md describes it.

A checkpoint is data alone: JSON and safetensors. Nothing that it names is ever imported or run.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
MANIFEST_TYPES = {"step": int, "config": dict, "data": dict, "files": dict}


class DamagedError(ValueError):
    """A checkpoint is not as it was written."""


class StoredTensor:
    """A tensor in a safetensors file. Slicing it reads only the slice."""

    def __init__(self, file: Any, name: str) -> None:
        self._file, self._name = file, name
        self.shape = tuple(file.get_slice(name).get_shape())

    def __getitem__(self, index: Any) -> Tensor:
        return self._file.get_tensor(self._name)[index]  # the file is mapped, so this copies nothing


def open_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        try:
            file = safe_open(path, "pt")
        except SafetensorError as error:
            raise DamagedError(f"{path.name} is damaged ({error}); copy the model again") from None
        tensors |= {name: StoredTensor(file, name) for name in file.keys()}  # noqa: SIM118
    return tensors


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def manifest_checksum(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Read and check the manifest. `damage` checks the other files."""
        path = folder / MANIFEST
        try:
            manifest = json.loads(path.read_bytes())
        except (
            FileNotFoundError,
            NotADirectoryError,
            IsADirectoryError,
            ValueError,
            RecursionError,
        ) as error:
            raise DamagedError(f"{path} is missing or is not JSON") from error
        if not isinstance(manifest, dict) or manifest.get("checksum") != manifest_checksum(manifest):
            raise DamagedError(f"{path} does not match its checksum")
        if type(version := manifest.get("format_version")) is not int or version < 1:
            raise DamagedError(f"{path} has no valid format_version")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{folder} has format version {version}, and this megapos reads up to "
                f"{FORMAT_VERSION}; upgrade megapos"
            )
        for key, kind in MANIFEST_TYPES.items():
            if type(manifest.get(key)) is not kind:
                raise DamagedError(f"{path} has no valid {key}")
        if any(Path(name).name != name for name in manifest["files"]):
            raise DamagedError(f"{path} names a file outside its folder")
        return cls(folder, manifest)

    @property
    def step(self) -> int:
        return self.manifest["step"]

    def damage(self, share: slice = slice(None)) -> list[str]:
        """What is wrong with the files, or with a share of them."""
        problems = []
        for name, checksum in list(self.manifest["files"].items())[share]:
            if not (path := self.folder / name).is_file():
                problems.append(f"{path} is missing")
            elif file_checksum(path) != checksum:
                problems.append(f"{path} does not match its checksum")
        return problems

    def tensors(self, kind: str) -> dict[str, StoredTensor]:
        """The full tensors of the `model` or of the `optimizer`."""
        return open_tensors(self.folder / name for name in self.manifest["files"] if name.startswith(kind))


def checkpoint_folders(run_dir: Path) -> list[Path]:
    """A run's checkpoints, newest first."""
    found = [
        path for path in (run_dir / "checkpoints").glob("step_*") if re.fullmatch(r"step_\d+", path.name)
    ]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step_")))


def newest_checkpoint(
    run_dir: Path, damage: Callable[[Checkpoint], list[str]] = Checkpoint.damage
) -> tuple[Checkpoint, list[str]]:
    """A run's newest good checkpoint, and what is wrong with any newer ones."""
    problems: list[str] = []
    for folder in checkpoint_folders(run_dir):
        try:
            checkpoint = Checkpoint.open(folder)
            found = damage(checkpoint)
        except DamagedError as error:
            found = [str(error)]
        if not found:
            return checkpoint, problems
        problems += found
    raise DamagedError(f"{run_dir} has no good checkpoint: {'; '.join(problems) or 'there is none'}")
