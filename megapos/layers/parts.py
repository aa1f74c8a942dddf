"""A user's own attention, MLP or norm, in place of a block's.

    part         built as                                  called as
    attention    cls(architecture, group=group)            part(x, sequences)
    mlp          cls(architecture, group=group)            part(x)
    norm         cls(architecture.hidden)                  part(x)

`x` and the result are `[batch, length, hidden]` and replicated over the group, on every layout. So a part
need not know about sequence parallelism: the tokens are gathered before it and split again after it.
A constructor with an argument `layer` is given its block's index.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from megapos.layers.architecture import Architecture
from megapos.layers.attention import Sequences
from megapos.layers.named_draws import own_part
from megapos.parallel.collectives import gather_from_group, split_over_group
from megapos.parallel.grid import Group, group_size

PART_NAMES = ("attention", "mlp", "norm")
Parts = Mapping[str, Callable[..., nn.Module]]
"""Classes by the part that each replaces. `functools.partial` gives one further arguments."""


def build_part(
    parts: Parts, part: str, name: str, architecture: Architecture, group: Group, layer: int
) -> nn.Module:
    """`name` is the module's in the whole model."""
    options: dict[str, Any] = {"layer": layer} if "layer" in inspect.signature(parts[part]).parameters else {}
    with own_part(name):
        if part == "norm":
            module = parts[part](architecture.hidden, **options)
        else:
            module = parts[part](architecture, group=group, **options)
    vars(module)["sees_all_tokens"] = True
    return module


def run_part(part: Callable[[Tensor], Tensor], stream: Tensor, sequences: Sequences, group: Group) -> Tensor:
    """Run it on whole sequences, of which each rank of `group` has a slice of the flat tokens."""
    x = all_tokens(stream, sequences, group)
    y = part(x)
    if not isinstance(y, Tensor) or y.shape != x.shape:
        raise ValueError(
            f"a part must return one tensor shaped like its input, {tuple(x.shape)}; give anything else to "
            "megapos.add_to_loss"
        )
    return own_tokens(y.flatten(0, 1), group)


def own_tokens(flat: Tensor, group: Group) -> Tensor:
    """This rank's equal share of the rows, which are padded to divide evenly."""
    if padding := -len(flat) % group_size(group):
        flat = F.pad(flat, (0, 0) * (flat.dim() - 1) + (0, padding))
    return split_over_group(flat, group, 0)


def all_tokens(stream: Tensor, sequences: Sequences, group: Group) -> Tensor:
    """The reverse, as `[batch, length, hidden]`."""
    batch, length = sequences.batch, sequences.length
    return gather_from_group(stream, group, 0)[: batch * length].view(batch, length, -1)
