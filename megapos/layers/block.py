"""The transformer block that GPT and BERT share."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megapos.layers.architecture import Architecture
from megapos.layers.attention import Attention, LayerCache, Sequences
from megapos.layers.cross_entropy import at_least_fp32
from megapos.layers.dropout import keyed_dropout
from megapos.layers.init import InitMethod, init_method_normal, scaled_init_method_normal
from megapos.layers.linear import ColumnParallelLinear, RowParallelLinear
from megapos.layers.norm import Norm
from megapos.parallel.grid import Group


def gelu_tanh(x: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        return F.gelu(x, approximate="tanh")
    exact = x.to(at_least_fp32(x.dtype))  # (1 + tanh(u)) / 2 is sigmoid(2u), which compiles to less work
    return (exact * torch.sigmoid(math.sqrt(8 / math.pi) * (exact + 0.044715 * exact**3))).to(x.dtype)


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def squared_relu(x: Tensor) -> Tensor:
    positive = F.relu(x)
    return positive * positive  # autocast would run `square` in fp32


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": gelu_tanh,
    "swiglu": swiglu,
    "relu2": squared_relu,
}


def hidden_norm(shape: Architecture, group: Group = None) -> Norm:
    """The architecture's norm of the residual stream. `group` names the ranks that share its tokens out."""
    return Norm(shape.hidden, rms=shape.norm == "rms", eps=shape.norm_eps, bias=shape.bias, group=group)


class MLP(nn.Module):
    """A column layer, an activation and a row layer. SwiGLU's gate is the first half of `up`."""

    def __init__(self, shape: Architecture, group: Group, sliced: bool, output_init: InitMethod) -> None:
        super().__init__()
        parts = (shape.mlp_hidden,) * (2 if shape.activation == "swiglu" else 1)
        self.activation = shape.activation
        self.up = ColumnParallelLinear(
            shape.hidden,
            sum(parts),
            shape.bias,
            group=group,
            init_method=init_method_normal(shape.init_std),
            sequence_parallel=sliced,
            parts=parts,
        )
        self.down = RowParallelLinear(
            parts[0], shape.hidden, shape.bias, group=group, init_method=output_init, sequence_parallel=sliced
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.down(ACTIVATIONS[self.activation](self.up(x)))


class Block(nn.Module):
    """Attention and an MLP on a flat `[tokens, hidden]` stream: all tokens, or if `sliced` this rank's."""

    def __init__(self, shape: Architecture, group: Group = None, sliced: bool = False) -> None:
        super().__init__()
        output_init = scaled_init_method_normal(0.0 if shape.zero_init else shape.init_std, shape.layers)
        self.post_norm, self.dropout = shape.post_norm, shape.dropout
        self.attention_norm = hidden_norm(shape, group if sliced else None)
        self.attention = Attention(shape, group, sliced, output_init)
        self.mlp_norm = hidden_norm(shape, group if sliced else None)
        self.mlp = MLP(shape, group, sliced, output_init)

    def forward(
        self,
        x: Tensor,
        sequences: Sequences,
        keys: tuple[Tensor | None, Tensor | None] = (None, None),
        cache: LayerCache | None = None,
    ) -> Tensor:
        """`keys` holds the dropout keys of the two branches."""
        attend = partial(self.attention, sequences=sequences, cache=cache)
        x = self._residual(x, attend, self.attention_norm, keys[0])
        return self._residual(x, self.mlp, self.mlp_norm, keys[1])

    def _residual(self, x: Tensor, branch: Callable, norm: Norm, keys: Tensor | None) -> Tensor:
        x = x + keyed_dropout(branch(x if self.post_norm else norm(x)), keys, self.dropout)
        return norm(x) if self.post_norm else x
