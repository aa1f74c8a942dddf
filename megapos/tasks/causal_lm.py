"""Causal language modelling: each token predicts the next."""

from dataclasses import replace

import numpy as np
from torch import nn

from megapos.data.batch import IGNORE
from megapos.data.items import Item
from megapos.data.samples import Sample
from megapos.models.generation import generate
from megapos.tasks.corpus_data import CorpusData, Pretraining
from megapos.tasks.own_data import OwnData
from megapos.tasks.task import DataRequest, TaskData

PROMPT = "The"


class CausalLM(Pretraining):
    sample_flops = 1e9

    def open_data(self, request: DataRequest) -> TaskData:
        if request.own_class is None:
            return CorpusData(request, masked=False)
        return OwnCausalData(request)

    def sample(self, model: nn.Module, request: DataRequest, max_tokens: int) -> str:
        tokenizer = request.tokenizer
        prompt = tokenizer.encode_prompt(PROMPT)
        tokens = generate(model, prompt, max_tokens, temperature=0.8, vocab_size=tokenizer.vocab_size)
        shown = [*prompt[len(tokenizer.opening_ids) :], *tokens]
        return tokenizer.decode(shown).replace(tokenizer.end_of_text, "\n\n")


class OwnCausalData(OwnData):
    """Plain ids and Hugging Face's `labels` are shifted by one. `targets` are taken as they are."""

    is_causal = True

    def __init__(self, request: DataRequest) -> None:
        super().__init__(request)
        labelled = [item for item in self.train.probes.values() if item.targets_from == "labels"]
        are_next_tokens = all(_agree(item.targets[:-1], item.tokens[1:]) for item in labelled)
        are_own_tokens = all(_agree(item.targets[:-1], item.tokens[:-1]) for item in labelled)
        if are_next_tokens and not are_own_tokens:
            raise ValueError(
                f"the `labels` of {self.train.name} are shifted already, and would be shifted again, as "
                "Hugging Face's are; name them `targets`"
            )

    def to_sample(self, item: Item, key: np.ndarray) -> Sample:
        if item.targets_from == "targets":
            return item
        shifted = replace(
            item,
            targets=np.append(item.targets[1:], IGNORE),
            per_token={name: values[1:] for name, values in item.per_token.items()},
        )
        # The last token predicts nothing, so an item may have one more than fits.
        return shifted.cut(self.context) if len(item) == self.context + 1 else shifted


def _agree(labels: np.ndarray, tokens: np.ndarray) -> bool:
    return bool(((labels == tokens) | (labels == IGNORE)).all())
