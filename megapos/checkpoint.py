"""The checkpoint format, and how to read it. docs/checkpoints.md describes it.

A checkpoint is data alone: JSON and safetensors. Nothing that it names is ever imported or run.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
# The JSON types of each field of `Manifest`. Those that are not required have their default where missing.
REQUIRED_TYPES: dict[str, tuple[type, ...]] = {
    "step": (int,),
    "config": (dict,),
    "data": (dict,),
    "files": (dict,),
}
OPTIONAL_TYPES: dict[str, tuple[type, ...]] = {
    "directory": (str, NoneType),
    "val_loss": (float, int, NoneType),
    "skipped_steps": (int,),
    "seconds": (float, int),
    "callbacks": (dict,),
    "base": (dict,),
}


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


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What a checkpoint says about itself, in `manifest.json`.

    Attributes:
        config: the run's resolved config, as nested dicts.
        data: what the run's data was. Whatever else it holds, `tokenizer` is the tokenizer's identity.
        directory: the folder from which the config's relative paths lead. Version 1 did not record it.
        val_loss: None unless this step was validated.
        skipped_steps, seconds: totals of the run so far.
        callbacks: for each callback that has a state, by name, its `_target_` and that `state` as YAML.
        base: the frozen weights that a LoRA run leaves out; see `megapos.models.base`.
        files: the checksum of each other file, by name.
    """

    format_version: int = FORMAT_VERSION
    step: int
    config: dict[str, Any]
    data: dict[str, Any]
    directory: str | None = None
    val_loss: float | None = None
    skipped_steps: int = 0
    seconds: float = 0.0
    callbacks: dict[str, dict[str, str]] = field(default_factory=dict)
    base: dict[str, Any] | None = None
    files: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        try:
            stored = json.loads(path.read_bytes())
        except (
            FileNotFoundError,
            NotADirectoryError,
            IsADirectoryError,
            ValueError,
            RecursionError,
        ) as error:
            raise DamagedError(f"{path} is missing or is not JSON") from error
        if not isinstance(stored, dict) or stored.get("checksum") != manifest_checksum(stored):
            raise DamagedError(f"{path} does not match its checksum")
        if type(version := stored.get("format_version")) is not int or version < 1:
            raise DamagedError(f"{path} has no valid format_version")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{path.parent} has format version {version}, and this megapos reads up to "
                f"{FORMAT_VERSION}; upgrade megapos"
            )
        types = REQUIRED_TYPES | {key: allowed for key, allowed in OPTIONAL_TYPES.items() if key in stored}
        for key, allowed in types.items():
            if type(stored.get(key)) not in allowed:
                raise DamagedError(f"{path} has no valid {key}")
        if any(Path(name).name != name for name in stored["files"]):
            raise DamagedError(f"{path} names a file outside its folder")
        return cls(format_version=version, **{key: stored[key] for key in types})

    def to_json(self) -> str:
        """The file's text, with its checksum."""
        stored = json.loads(json.dumps(asdict(self)))  # as a reader will see it: every key is a string
        for key in ("callbacks", "base"):
            if not stored[key]:
                del stored[key]
        return json.dumps(stored | {"checksum": manifest_checksum(stored)}, indent=1) + "\n"

    @property
    def has_diverged(self) -> bool:
        """Version 1 saved checkpoints whose validation loss was not finite."""
        return isinstance(self.val_loss, float) and not math.isfinite(self.val_loss)

    @property
    def tokenizer_identity(self) -> str | None:
        """None if nobody named the tokenizer that made the run's token ids."""
        return self.data["tokenizer"]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Read and check the manifest. `damage` checks the other files."""
        return cls(folder, Manifest.read(folder / MANIFEST))

    @property
    def step(self) -> int:
        return self.manifest.step

    def damage(self, share: slice = slice(None)) -> list[str]:
        """What is wrong with the files, or with a share of them."""
        problems = []
        for name, checksum in list(self.manifest.files.items())[share]:
            if not (path := self.folder / name).is_file():
                problems.append(f"{path} is missing")
            elif file_checksum(path) != checksum:
                problems.append(f"{path} does not match its checksum")
        return problems

    def tensors(self, kind: str) -> dict[str, StoredTensor]:
        """The full tensors of the `model` or of the `optimizer`."""
        return open_tensors(self.folder / name for name in self.manifest.files if name.startswith(kind))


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
