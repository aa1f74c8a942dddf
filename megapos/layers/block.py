"""The transformer block that GPT and BERT share."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from megapos.layers.architecture import Architecture
from megapos.layers.attention import Attention, LayerCache, Sequences, output_init
from megapos.layers.cross_entropy import at_least_fp32
from megapos.layers.dropout import seeded_dropout
from megapos.layers.init import init_method_normal
from megapos.layers.linear import ColumnParallelLinear, RowParallelLinear
from megapos.layers.named_draws import draws_by_name
from megapos.layers.norm import Norm
from megapos.layers.parts import Parts, build_part, run_part
from megapos.parallel.grid import Group, group_size
from megapos.parallel.shard import GroupModule


def gelu_tanh(x: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        return F.gelu(x, approximate="tanh")
    exact = x.to(at_least_fp32(x.dtype))  # (1 + tanh(u)) / 2 is sigmoid(2u), which compiles to less work
    return (exact * torch.sigmoid(math.sqrt(8 / math.pi) * (exact + 0.044715 * exact**3))).to(x.dtype)


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def geglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.gelu(gate) * value


def squared_relu(x: Tensor) -> Tensor:
    positive = F.relu(x)
    return positive * positive  # autocast would run `square` in fp32


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": gelu_tanh,
    "swiglu": swiglu,
    "geglu": geglu,
    "relu2": squared_relu,
}


def hidden_norm(architecture: Architecture, group: Group = None) -> Norm:
    """The architecture's norm of the residual stream. `group` names the ranks that share its tokens out."""
    return Norm(
        architecture.hidden,
        rms=architecture.norm == "rms",
        eps=architecture.norm_eps,
        bias=architecture.bias,
        group=group,
    )


class MLP(nn.Module):
    """A column layer, an activation and a row layer. A gated activation's gate is the first half of `up`."""

    @draws_by_name
    def __init__(
        self,
        architecture: Architecture,
        group: Group = None,
        sequence_parallel: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        width = architecture.mlp_hidden
        parts = (width, width) if architecture.is_gated else (width,)
        self.activation = architecture.activation
        self.up = ColumnParallelLinear(
            architecture.hidden,
            sum(parts),
            architecture.bias,
            group=group,
            init_method=init_method_normal(architecture.init_std),
            sequence_parallel=sequence_parallel,
            device=device,
            dtype=dtype,
            parts=parts,
        )
        self.down = RowParallelLinear(
            width,
            architecture.hidden,
            architecture.bias,
            group=group,
            init_method=output_init(architecture),
            sequence_parallel=sequence_parallel,
            device=device,
            dtype=dtype,
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.down(ACTIVATIONS[self.activation](self.up(x)))


class Block(GroupModule):
    """Attention and an MLP on a flat `[tokens, hidden]` stream, or with `sequence_parallel` on a slice of it.

    Args:
        parts: the user's own classes for some of its modules.
        layer: its index in the model.
    """

    def __init__(
        self,
        architecture: Architecture,
        group: Group = None,
        sequence_parallel: bool = False,
        parts: Parts | None = None,
        layer: int = 0,
    ) -> None:
        super().__init__(group if sequence_parallel else None)
        self.post_norm, self.dropout = architecture.post_norm, architecture.dropout
        self.parallel_residual = architecture.parallel_residual
        self.own_parts = frozenset(parts or ())
        stock: dict[str, Callable[[], nn.Module]] = {
            "norm": partial(hidden_norm, architecture, self.group),
            "attention": partial(Attention, architecture, group, sequence_parallel),
            "mlp": partial(MLP, architecture, group, sequence_parallel),
        }

        def build(part: str, name: str) -> nn.Module:
            if parts and part in parts:
                return build_part(parts, part, f"blocks.{layer}.{name}", architecture, group, layer)
            return stock[part]()

        input_is_normalised = architecture.embedding_norm and layer == 0
        self.attention_norm = nn.Identity() if input_is_normalised else build("norm", "attention_norm")
        self.attention = build("attention", "attention")
        self.mlp_norm = build("norm", "mlp_norm")
        self.mlp = build("mlp", "mlp")

    def forward(
        self,
        x: Tensor,
        sequences: Sequences,
        dropout_seeds: tuple[Tensor | None, Tensor | None] = (None, None),
        cache: LayerCache | None = None,
        only: Tensor | None = None,
    ) -> Tensor:
        """`dropout_seeds` has a seed for each token, for each of the two branches.

        `only` lists the tokens to return, and the MLP then skips the rest. The block must be `is_plain`.
        """

        def called(part: str, module: Callable) -> Callable:
            if part not in self.own_parts:
                return module
            return lambda stream: run_part(module, stream, sequences, self.group)

        def attend(x: Tensor) -> Tensor:
            return self.attention(x, sequences) if cache is None else self.attention(x, sequences, cache)

        def add(
            x: Tensor, branch_input: Tensor, branch: Callable, norm: Callable, seeds: Tensor | None
        ) -> Tensor:
            if self.post_norm:
                return norm(x + seeded_dropout(branch(branch_input), seeds, self.dropout))
            return x + seeded_dropout(branch(norm(branch_input)), seeds, self.dropout)

        block_input, (attention_seeds, mlp_seeds) = x, dropout_seeds
        x = add(x, x, called("attention", attend), called("norm", self.attention_norm), attention_seeds)
        mlp_input = block_input if self.parallel_residual else x
        if only is not None:
            x, mlp_input = x.index_select(0, only), mlp_input.index_select(0, only)
            mlp_seeds = None if mlp_seeds is None else mlp_seeds.index_select(0, only)
        return add(x, mlp_input, called("mlp", self.mlp), called("norm", self.mlp_norm), mlp_seeds)

    @property
    def is_stock(self) -> bool:
        """Whether megapos's own layers alone see the tokens."""
        kinds = type(self), type(self.attention), type(self.mlp)
        return kinds == (Block, Attention, MLP) and not self.own_parts

    @property
    def is_plain(self) -> bool:
        """Whether it is stock, and this rank has all the tokens."""
        return self.is_stock and group_size(self.group) == 1
