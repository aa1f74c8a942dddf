"""The class that each `Architecture.kind` stands for."""

from megapos.layers.architecture import Architecture
from megapos.models.bert import BERT
from megapos.models.gpt import GPT


def stock_class(architecture: Architecture) -> type[GPT | BERT]:
    return GPT if architecture.kind == "gpt" else BERT
