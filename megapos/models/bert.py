"""An encoder that predicts masked tokens."""

from typing import Any

from torch import Tensor, nn

from megapos.layers.architecture import Architecture
from megapos.layers.block import ACTIVATIONS, hidden_norm
from megapos.layers.init import init_method_normal
from megapos.layers.linear import ColumnParallelLinear
from megapos.layers.named_draws import draws_by_name
from megapos.models.transformer import Transformer


def replicated_dense(architecture: Architecture, outputs: int = 1) -> ColumnParallelLinear:
    """A replicated layer. These few see too few tokens to repay a collective."""
    init = init_method_normal(architecture.init_std)
    return ColumnParallelLinear(
        architecture.hidden, outputs * architecture.hidden, architecture.bias, init_method=init
    )


class Transform(nn.Module):
    """The layer between BERT's encoder and its masked-LM head."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        # As in ModernBERT, a model with GeGLU has no gate here.
        self.activation = "gelu" if architecture.activation == "geglu" else architecture.activation
        self.dense = replicated_dense(architecture, 2 if self.activation == "swiglu" else 1)
        self.norm = hidden_norm(architecture)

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
    output_modules = (*Transformer.output_modules, "transform", "pooler")

    @draws_by_name
    def __init__(self, architecture: Architecture, **options: Any) -> None:
        super().__init__(architecture, **options)
        self.transform = Transform(self.architecture)
        self.pooler = replicated_dense(self.architecture)

    def predict(self, hidden: Tensor, target: Tensor | None = None, reduction: str = "mean") -> Tensor:
        return super().predict(self.transform(hidden), target, reduction)

    def untrained_parameters(self) -> list[nn.Parameter]:
        """The masked-LM loss does not reach the pooler. A subclass's own may."""
        methods = "loss", "run_stage", "forward", "predict", "hidden_states"
        is_stock = all(getattr(type(self), name) is getattr(BERT, name) for name in methods)
        return list(self.pooler.parameters()) if is_stock else []

    def pool(self, hidden: Tensor) -> Tensor:
        """The pooled output, `[batch, hidden]`, of the first position of `hidden_states`."""
        return self.pooler(hidden[:, 0]).tanh()
