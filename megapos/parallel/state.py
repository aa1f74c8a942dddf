"""State dicts of full tensors, which mean the same on every layout."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from megapos.parallel.shard import Shard, parameter_shards


def state_entries(module: nn.Module) -> list[tuple[list[str], Tensor, Shard]]:
    """Each tensor of the state dict once, with all of its names."""
    shards = parameter_shards(module)
    entries: dict[int, tuple[list[str], Tensor, Shard]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        shard = shards.get(tensor, Shard(tuple(tensor.shape)))
        entries.setdefault(id(tensor), ([], tensor, shard))[0].append(name)
    return list(entries.values())


@torch.no_grad()
def full_state_dict(module: nn.Module, *, remove_duplicate: bool = False) -> dict[str, Tensor]:
    """A copy of any module's state dict with every sharded tensor made whole, on every rank.

    All ranks of the layers' groups must call it: it runs one all-gather for each sharded parameter.
    A tied parameter is one tensor under each of its names, as in `module.state_dict()`. With
    `remove_duplicate` it has only its first name, which is what safetensors can save.
    """
    state = {}
    for names, tensor, shard in state_entries(module):
        full = tensor.detach().clone() if shard.size == 1 else shard.gather(tensor, shard.dim)
        state.update(dict.fromkeys(names[:1] if remove_duplicate else names, full))
    return state


@torch.no_grad()
def load_full_state_dict(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Give each rank its shard of full tensors, without communication.

    A value may be anything with a `shape` that slices like a tensor. A tied parameter needs only one of
    its names. Names and shapes are checked before anything is changed.

    >>> from megapos import ColumnParallelLinear
    >>> layer = ColumnParallelLinear(2, 3, bias=False)
    >>> load_full_state_dict(layer, {"weight": torch.ones(3, 2)})
    >>> full_state_dict(layer)["weight"].sum()
    tensor(6.)
    """
    entries = state_entries(module)
    missing = [names[0] for names, _, _ in entries if not any(name in state for name in names)]
    unexpected = sorted(set(state).difference(*(names for names, _, _ in entries)))
    if missing or unexpected:
        raise ValueError(f"the state does not fit the module: missing {missing}, unexpected {unexpected}")
    sources = [next(name for name in names if name in state) for names, _, _ in entries]
    for name, (_, tensor, shard) in zip(sources, entries, strict=True):
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device and can hold nothing; call to_empty() first")
        if (shape := tuple(state[name].shape)) != shard.shape:
            raise ValueError(f"{name} has shape {shape}, but the module's full tensor has {shard.shape}")
    for name, (_, tensor, shard) in zip(sources, entries, strict=True):
        tensor.copy_(shard.take(state[name]))
