"""Masked language modelling: hidden tokens are predicted from those on both sides."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from megapos.data.batch import IGNORE
from megapos.data.items import Item
from megapos.data.masking import Masking
from megapos.data.samples import Sample
from megapos.tasks.corpus_data import CorpusData, Pretraining
from megapos.tasks.own_data import OwnData
from megapos.tasks.task import DataRequest, TaskData


class MaskedLM(Pretraining):
    masks_tokens = True

    def open_data(self, request: DataRequest) -> TaskData:
        if request.own_class is None:
            return CorpusData(request, masked=True)
        return OwnMaskedData(request)


class OwnMaskedData(OwnData):
    """Plain ids are masked here. An item with `targets` or `labels` is taken as masked already."""

    is_causal = False

    def to_sample(self, item: Item, key: np.ndarray) -> Sample:
        if item.targets_from != "ids":
            return item
        tokens = item.tokens[None].copy()
        targets = self._masking.hide(tokens, item.targets[None] != IGNORE, key)
        return replace(item, tokens=tokens[0], targets=targets[0])

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"mask_rate": self.request.config.mask_rate}

    @cached_property
    def _masking(self) -> Masking:
        return Masking.of(self.tokenizer, self.request.config.mask_rate, self.request.architecture.vocab_size)
