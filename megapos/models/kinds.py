"""The class that an `Architecture` stands for."""

from megapos.layers.architecture import Architecture
from megapos.models.bert import BERT
from megapos.models.classifier import Classifier
from megapos.models.gpt import GPT


def stock_class(architecture: Architecture) -> type[GPT | BERT | Classifier]:
    if architecture.labels:
        return Classifier
    return GPT if architecture.kind == "gpt" else BERT
