"""What a Hugging Face model holds besides the weights that megapos trains, kept for its export.

A run stores this in a folder of its own, since the model may be changed or gone by the time of the export.
That folder holds the model's files as they were, with two of ours: `RECORD` and `SPARE_WEIGHTS`.
"""

import json
import logging
import shutil
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from torch import Tensor

from megapos.checkpoint import open_tensors
from megapos.data import tokenizer_files
from megapos.hub import Repository
from megapos.layers.architecture import Architecture
from megapos.models.extension import is_extension
from megapos.models.huggingface.config import read_config
from megapos.models.huggingface.family import ConfigJson
from megapos.models.huggingface.files import (
    CONFIG,
    GENERATION_CONFIG,
    whole_folder,
    write_object,
    write_tensors,
)

logger = logging.getLogger(__name__)

RECORD, SPARE_WEIGHTS = "origin.json", "spare.safetensors"
# Files are chosen by name, because a folder may also hold its owner's data, which an export must not spread.
SETTINGS = ("*config*.json", "modules.json")
MODULE_FILES = ("*.json", "*.safetensors")
PAPERS = ("readme*", "licen[cs]e*", "copying*", "notice*", "citation*", "use_policy*")


@dataclass(frozen=True)
class Origin:
    """The Hugging Face model that some weights began as.

    Attributes:
        name, revision: its hub name and commit, or its folder and None.
        repository: where its files are now.
        config: its `config.json`.
        stop_ids: the ids at which transformers stops generating.
        untrained: our modules for which it had no weights, such as a BERT's pooler.
        spare: the file and the stored name of each weight that megapos has no use for, by today's name.
    """

    name: str
    revision: str | None
    repository: Repository
    config: ConfigJson
    stop_ids: tuple[int, ...]
    untrained: tuple[str, ...]
    spare: dict[str, tuple[Path, str]]

    @classmethod
    def stored_in(cls, folder: Path) -> "Origin":
        """What `store` wrote."""
        repository = Repository(str(folder))
        try:
            record, config = repository.read_object(RECORD), repository.read_object(CONFIG)
            if record is None or config is None:
                raise ValueError(f"it lacks {RECORD} or {CONFIG}")
            spare = {name: (folder / SPARE_WEIGHTS, name) for name in record["spare"]}
            stop_ids, untrained = read_stop_ids(repository, config), tuple(record["untrained"])
            return cls(record["name"], record["revision"], repository, config, stop_ids, untrained, spare)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{folder} is damaged ({error}); restore it, or remove it") from None

    @property
    def text_limit(self) -> int | None:
        """The tokens at which its tokenizer cuts a text, if that says so."""
        limit = (self.repository.read_object("tokenizer_config.json") or {}).get("model_max_length")
        return limit if isinstance(limit, int) and limit > 0 else None

    def describes(self, architecture: Architecture) -> bool:
        """Whether training can have turned this model into one of that architecture."""
        return is_extension(architecture, of=read_config(self.config)[1])

    def store(self, folder: Path) -> None:
        """Write a new `folder`, whole or not at all."""
        with whole_folder(folder) as draft:
            self.copy_files(draft, tokenizer=False)
            record = {"name": self.name, "revision": self.revision, "untrained": self.untrained}
            write_object(draft / RECORD, record | {"spare": list(self.spare)})
            if self.spare:
                write_tensors(draft / SPARE_WEIGHTS, self.spare_tensors())

    def spare_tensors(self) -> dict[str, Tensor]:
        stored = open_tensors({path for path, _ in self.spare.values()})
        return {name: stored[stored_name][...].clone() for name, (_, stored_name) in self.spare.items()}

    def copy_files(self, folder: Path, *, tokenizer: bool) -> None:
        """Copy its settings, its licence and its card into `folder`, and if asked its tokenizer's files."""
        for name in self._files(tokenizer):
            try:
                path = self.repository.find(name)
            except ValueError as error:  # such as a file that an offline cache lacks
                if name in tokenizer_files.FILES:
                    raise ValueError(f"cannot read {self.name}: {error}") from None
                logger.warning("going on without the %s of %s: %s", name, self.name, error)
                continue
            if path is not None:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / name)

    def _files(self, tokenizer: bool) -> list[str]:
        names = [
            name
            for name in self.repository.files()
            if (tokenizer if name in tokenizer_files.FILES else _matches(name, SETTINGS + PAPERS))
        ]
        if tokenizer:
            names += self.repository.files(tokenizer_files.TEMPLATE_FOLDER)
        for module in self.repository.folders():  # sentence-transformers numbers its own, as in 1_Pooling
            if "modules.json" in names and fnmatch(module, "[0-9]_*"):
                names += [name for name in self.repository.files(module) if _matches(name, MODULE_FILES)]
        return names


def read_stop_ids(repository: Repository, config: ConfigJson) -> tuple[int, ...]:
    """As in transformers, `config.json` counts only where there is no `generation_config.json`."""
    generation = repository.read_object(GENERATION_CONFIG)
    file, settings = (CONFIG, config) if generation is None else (GENERATION_CONFIG, generation)
    ids = listed_ids(settings.get("eos_token_id"))
    if not all(type(token) is int for token in ids):
        raise ValueError(f"eos_token_id={json.dumps(ids)} in {file} must be an id or a list of ids")
    return tuple(ids)


def listed_ids(value: Any) -> list[Any]:
    """A setting that holds null, one id or a list of them, as a list."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name.lower(), pattern) for pattern in patterns)
