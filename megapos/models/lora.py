"""LoRA for any model: train low-rank adapters on its linear layers, and leave its weights as they are."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megapos.layers.adapter import Adapter
from megapos.layers.linear import ColumnParallelLinear, RowParallelLinear
from megapos.optim.hidden import hidden_matrices
from megapos.parallel.shard import Shard, parameter_shards

# The names that transformers' models give to layers, with ours. A number picks one of the fused projections.
THEIR_NAMES: dict[str, tuple[str, int | None]] = {
    **dict.fromkeys(["q_proj", "query"], ("attention.qkv", 0)),
    **dict.fromkeys(["k_proj", "key"], ("attention.qkv", 1)),
    **dict.fromkeys(["v_proj", "value"], ("attention.qkv", 2)),
    **dict.fromkeys(["c_attn", "query_key_value", "Wqkv"], ("attention.qkv", None)),
    "o_proj": ("attention.output", None),
    "gate_proj": ("mlp.up", 0),
    "up_proj": ("mlp.up", -1),
    "down_proj": ("mlp.down", None),
}


def add_lora(
    model: nn.Module,
    rank: int = 16,
    alpha: float | None = None,
    targets: Iterable[str] = (),
    *,
    device: torch.device | str | None = None,
) -> nn.Module:
    """Freeze the model, and give its linear layers adapters, which train. Returns the same model.

    Every tensor rank must call it with torch's generator in the same state.

    Args:
        alpha: the adapters are scaled by `alpha / rank`. By default it is twice the rank.
        targets: the last parts of layers' names, with `*` for any text, or transformers' names for them, such
            as `q_proj`. By default, every linear layer outside the head.
        device: of the adapters. By default each is on its layer's.

    >>> model = add_lora(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), rank=2, targets=["1"])
    >>> [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    ['1.lora.a_0', '1.lora.b_0']
    """
    if rank < 1:
        raise ValueError(f"the rank of LoRA is {rank}, and must be 1 or more")
    if any(isinstance(module, Adapter) for module in model.modules()):
        raise ValueError("the model has adapters already; merge them first, with merge_lora")
    shards = parameter_shards(model)
    chosen = _chosen_parts(model, shards, [targets] if isinstance(targets, str) else list(targets))
    model.requires_grad_(False)
    scale = adapter_scale(rank, alpha)
    for layer, parts in chosen.items():
        dtype = torch.promote_types(layer.weight.dtype, torch.float32)  # small updates would round away
        place = torch.device(device or layer.weight.device)
        layer.lora = Adapter(shards[layer.weight], parts, rank, scale, place, dtype)
        if type(layer) is nn.Linear:
            layer.register_forward_hook(_add_adapters_term)
    return model


def adapter_scale(rank: int, alpha: float | None) -> float:
    return 2.0 if alpha is None else alpha / rank


def _chosen_parts(model: nn.Module, shards: dict[Tensor, Shard], targets: list[str]) -> dict[Any, set[int]]:
    """The layers to adapt, each with the indices of the projections in it."""
    # A subclass of nn.Linear may never be called, as the one in nn.MultiheadAttention is not.
    layers: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, ColumnParallelLinear | RowParallelLinear) or type(module) is nn.Linear
    }
    if not targets:
        tables = (module for module in model.modules() if hasattr(module, "num_embeddings"))
        hidden = set(hidden_matrices(model, getattr(next(tables, None), "num_embeddings", 0), frozen=True))
        layers = {name: layer for name, layer in layers.items() if layer.weight in hidden}
    if not layers:
        raise ValueError(f"{type(model).__name__} has no linear layer for LoRA to adapt")

    def named(pattern: str) -> list[Any]:
        return [layer for name, layer in layers.items() if fnmatchcase(f".{name}", f"*.{pattern}")]

    chosen: dict[Any, set[int]] = {}
    for target in targets or ["*"]:
        pattern, part = (target, None) if named(target) else THEIR_NAMES.get(target, (target, None))
        if not named(pattern):
            raise ValueError(
                f"the LoRA target {target!r} matches no linear layer; give the end of a name such as "
                f"{next(iter(layers))!r}, with * for any text"
            )
        for layer in named(pattern):
            every = range(len(shards[layer.weight].parts) or 1)
            chosen.setdefault(layer, set()).update(every if part is None else [every[part]])
    return {layer: chosen[layer] for layer in layers.values() if layer in chosen}


def _add_adapters_term(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    a, b = (factor.to(inputs[0].dtype) for factor in layer.lora.factors())
    return output.add(F.linear(F.linear(inputs[0], a), b), alpha=layer.lora.scale)


@torch.no_grad()
def merge_lora(model: nn.Module) -> nn.Module:
    """Add each adapter into its layer's weight, and remove it. Returns the same model, still frozen.

    It needs no communication.
    """
    for layer in list(model.modules()):
        if isinstance(adapter := getattr(layer, "lora", None), Adapter):
            a, b = adapter.factors()
            weight = layer.get_parameter("weight")
            weight.copy_(torch.addmm(weight.to(a.dtype), b, a, alpha=adapter.scale))
            del layer.lora
            for key in [key for key, hook in layer._forward_hooks.items() if hook is _add_adapters_term]:
                del layer._forward_hooks[key]
    return model
