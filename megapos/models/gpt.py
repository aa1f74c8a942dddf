"""A decoder that predicts the next token."""

from megapos.models.transformer import Transformer


class GPT(Transformer):
    """A causal transformer with its layers split over `group`. See `Transformer` for the arguments.

    >>> import torch
    >>> from megapos import Architecture
    >>> model = GPT(Architecture(vocab_size=11, layers=1))
    >>> model(torch.tensor([[1, 2, 3]])).shape
    torch.Size([1, 3, 11])
    """

    kind = "gpt"
