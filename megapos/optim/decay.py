"""Which parameters weight decay applies to."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from megapos.optim.patterns import matching_parameters
from megapos.parallel.shard import parameter_shards


def _is_norm(module: nn.Module) -> bool:
    """Libraries share no base class for norms, but they do share the word. Wrappers have children."""
    named = any("Norm" in cls.__name__ for cls in type(module).__mro__)
    holds_matrix = isinstance(module, (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd))
    return named and not holds_matrix and next(module.children(), None) is None


def _is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """A `[1, 1, width]` class token is a vector, but the `[1, width]` weight of a regression layer is not."""
    words = name.rpartition(".")[2].split("_")
    return len(shape) > 1 and "bias" not in words and ("weight" in words or sum(n > 1 for n in shape) > 1)


def weight_decay_groups(
    module: nn.Module, weight_decay: float, *, exclude: Iterable[str] = ()
) -> list[dict[str, Any]]:
    """Parameter groups for any torch optimizer: matrices decay; biases, norms and other vectors do not.

    Each trainable parameter is listed once, in the module's own order, and no group is empty. `exclude`
    holds shell-style patterns of further names that do not decay, such as `"*embed*"`. A tied parameter is
    excluded if any of its names matches.

    >>> groups = weight_decay_groups(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)), 0.1)
    >>> [(len(group["params"]), group["weight_decay"]) for group in groups]
    [(1, 0.1), (3, 0.0)]
    """
    named = dict(module.named_parameters(remove_duplicate=False))
    spared = {id(p) for owner in module.modules() if _is_norm(owner) for p in owner.parameters()}
    shards = parameter_shards(module)
    spared.update(id(p) for name, p in named.items() if not _is_matrix(name, shards[p].shape))
    spared.update(id(parameter) for parameter in matching_parameters(module, exclude, "weight-decay"))

    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not trainable:
        raise ValueError(f"{type(module).__name__} has no trainable parameter")
    groups = [
        {"params": [p for p in trainable if id(p) not in spared], "weight_decay": weight_decay},
        {"params": [p for p in trainable if id(p) in spared], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]
