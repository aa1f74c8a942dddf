"""An encoder that predicts masked tokens."""

from typing import Any

from torch import Tensor, nn

from megapos.layers.architecture import Architecture
from megapos.layers.block import ACTIVATIONS, hidden_norm
from megapos.layers.init import init_method_normal
from megapos.layers.linear import ColumnParallelLinear
from megapos.models.transformer import Transformer


def _dense(shape: Architecture, outputs: int) -> ColumnParallelLinear:
    """A replicated layer. These few see too few tokens to repay a collective."""
    init = init_method_normal(shape.init_std)
    return ColumnParallelLinear(shape.hidden, outputs * shape.hidden, shape.bias, init_method=init)


class Transform(nn.Module):
    """The layer between BERT's encoder and its masked-LM head."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.activation = shape.activation
        self.dense = _dense(shape, 2 if shape.activation == "swiglu" else 1)
        self.norm = hidden_norm(shape)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(ACTIVATIONS[self.activation](self.dense(hidden)).to(hidden.dtype))


class BERT(Transformer):
    """A bidirectional transformer with a masked-LM head and a pooler. See `Transformer` for the arguments.

    >>> import torch
    >>> model = BERT(Architecture(kind="bert", vocab_size=11, layers=1, token_types=2))
    >>> model.pool(model.hidden_states(torch.tensor([[1, 2, 3]]))).shape
    torch.Size([1, 96])
    """

    kind = "bert"
    last_stage_only = (*Transformer.last_stage_only, "transform", "pooler")

    def __init__(self, architecture: Architecture, **options: Any) -> None:
        super().__init__(architecture, **options)
        self.transform = Transform(self.architecture)
        self.pooler = _dense(self.architecture, 1)

    def predict(self, hidden: Tensor, target: Tensor | None = None, reduction: str = "mean") -> Tensor:
        return super().predict(self.transform(hidden), target, reduction)

    def pool(self, hidden: Tensor) -> Tensor:
        """The pooled output, `[batch, hidden]`, of the first position of `hidden_states`."""
        return self.pooler(hidden[:, 0]).tanh()
