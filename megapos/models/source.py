"""A trained model that has been found and checked, and the kind that is in Hugging Face's format."""

import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megapos.data.tokenizer import ByteTokenizer, Tokenizer
from megapos.hub import open_repository
from megapos.layers.architecture import Architecture
from megapos.models.extension import extended_tensors
from megapos.models.huggingface.config import read_config
from megapos.models.huggingface.files import CONFIG, weight_files
from megapos.models.huggingface.origin import RECORD, Origin, read_stop_ids
from megapos.models.huggingface.reader import Weights
from megapos.models.own_classes import OwnClasses

# The files of a tokenizer in a form that megapos does not read.
VOCABULARY = re.compile(r"vocab\.(json|txt)|tekken\.json|.*\.model")
ORIGIN = "origin"
"""The folder of a run that holds its `Origin`."""


class Source(ABC):
    """A model that `open_source` has found and checked. It holds no weights, so it can be sent to ranks.

    Attributes:
        name: opens these very weights again: the hub name with its commit, the folder, or the checkpoint.
        architecture: completed.
        run_config: the resolved config of the run that trained it; empty for a model outside a run.
        own_classes: the user's classes that the weights belong to, with their arguments.
        seed: the one that it was built with, for a class that draws what no checkpoint holds.
        is_from_a_run: megapos trained it, so it knows its tokenizer's end-of-text token.
        micro_batch: the samples that its run validated at a time, or 0 if that is not known.
    """

    is_from_a_run = True
    micro_batch = 0

    def __init__(
        self,
        name: str,
        architecture: Architecture,
        run_config: dict[str, Any],
        own_classes: OwnClasses,
        seed: int = 0,
    ) -> None:
        self.name, self.architecture, self.run_config = name, architecture, run_config
        self.own_classes, self.seed = own_classes, seed

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:  # noqa: B027
        """Raise if the weights are known to have been trained with another tokenizer."""

    def check_healthy(self) -> None:  # noqa: B027
        """Raise if training is known to have diverged before these weights were saved."""

    def find_origin(self) -> Origin | None:
        """`origin`, looked for as an export needs it: at the cost of a download, if need be."""
        return self.origin

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The ids at which its generation config, or that of the model it was tuned from, ends a text."""
        return self.origin.stop_ids if self.origin else ()

    def tensors_for(self, architecture: Architecture) -> Mapping[str, Any]:
        """`tensors`, with rows for the tokens and the positions that `architecture` adds."""
        return extended_tensors(self.tensors(), self.architecture, architecture)

    def store_origin(self, run_dir: str | Path) -> None:
        """Keep in `run_dir/origin` what the export of a run that starts from this model must carry.

        One process calls it, before the run's first checkpoint. It replaces what an earlier start stored.
        """
        origin, folder = self.find_origin(), Path(run_dir, ORIGIN)
        if origin and folder.exists() and not (folder / RECORD).exists():
            raise ValueError(f"{folder} is not a run's, and the run needs that name; use a new run_dir")
        if origin and Path(origin.repository.name).resolve() == folder.resolve():
            return  # this is a checkpoint of that very run
        if (folder / RECORD).exists():
            shutil.rmtree(folder)
        if origin:
            origin.store(folder)

    @property
    @abstractmethod
    def origin(self) -> Origin | None:
        """The Hugging Face model that it is, or that it was tuned from."""

    @property
    @abstractmethod
    def tokenizer(self) -> str | None:
        """What `load_tokenizer` finds its tokenizer by, or None if it has none."""

    @abstractmethod
    def tensors(self) -> Mapping[str, Any]:
        """Full tensors under our names, a tied one under its first. Slicing one reads only the slice."""


class HuggingFaceSource(Source):
    """A hub name, or a folder in Hugging Face's format."""

    is_from_a_run = False

    def __init__(self, name: str) -> None:
        try:
            repository = open_repository(name)
            if (config := repository.read_object(CONFIG)) is None:
                raise ValueError(
                    f"found no {CONFIG} and no checkpoints; name a model's folder, a run or a hub model"
                )
            family, architecture = read_config(config)
            stop_ids = read_stop_ids(repository, config)
            self._weights = weights = Weights(family, architecture, weight_files(repository))
        except ValueError as error:
            raise ValueError(f"cannot load {name}: {error}") from None
        weights.warn_of_spare(name)
        self._has_warned = False
        self._origin = Origin(
            repository.name,
            repository.revision,
            repository,
            config,
            stop_ids,
            weights.untrained,
            weights.spare,
        )
        super().__init__(repository.pinned_name, architecture, {}, OwnClasses())

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def tokenizer(self) -> str | None:
        return self.name if "tokenizer.json" in self._origin.repository.files() else None

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        vocabularies = [file for file in self._origin.repository.files() if VOCABULARY.fullmatch(file)]
        if vocabularies and not self.tokenizer and isinstance(tokenizer, ByteTokenizer):
            raise ValueError(
                f"{self.name} has a {vocabularies[0]} but no tokenizer.json, and its ids are not bytes; "
                "write one with AutoTokenizer's save_pretrained, and name its folder as the tokenizer"
            )

    def tensors(self) -> Mapping[str, Any]:
        return self._weights.tensors()

    def tensors_for(self, architecture: Architecture) -> Mapping[str, Any]:
        tensors = super().tensors_for(architecture)
        if not self._has_warned:  # only now is it known whether the model needs a masked-LM head
            self._weights.warn_of_lacking(self.name, tensors)
        self._has_warned = True
        return tensors
