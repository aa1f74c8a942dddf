"""Keeps the shards in a `state_dict()` from being taken for whole tensors, or for another rank's.

To torch, tensors of one name on several ranks are copies of one another. So it would save one rank's shard
and give it to all. Two things prevent that. A sharded layer adds its rank to the state dict, as a tensor that
any file format keeps, and checks it on loading. And its shards are `LocalShard`s, which
`torch.distributed.checkpoint` refuses, since that loads in place and would pass by the check.
"""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from megapos.parallel.shard import GroupModule

OWNER = "_extra_state"  # the one key that torch's tools allow beside a module's parameters and buffers
COPYING = {"clone", "contiguous", "cpu", "cuda", "detach", "to", "float", "half", "bfloat16", "pin_memory"}
STAGING = "new_empty"  # how `async_save` makes its copy, unless it fills a plain tensor with `copy_`


class LocalShard(Tensor):
    """One rank's share of a tensor. A copy of it is one too, and any other result is a plain tensor.

    It is pickled as a plain tensor, so `torch.load` reads it without megapos.
    """

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if type(result) is not Tensor or not args:
            return result
        if func.__name__ in (*COPYING, STAGING) and isinstance(args[0], cls):
            return result.as_subclass(cls)
        if func is Tensor.copy_ and isinstance(args[-1], cls) and result.shape == args[-1].shape:
            result.__class__ = cls
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "LocalShard":
        return copy.deepcopy(self.as_subclass(Tensor), memo).as_subclass(LocalShard)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def _refuse(self, *_: Any) -> NoReturn:
        raise RuntimeError(  # torch would replace a ValueError's message with its own
            "torch.distributed.checkpoint would give one rank's shard of a state_dict() to every rank; "
            "use megapos.save_sharded and megapos.load_sharded"
        )

    # torch.distributed.checkpoint calls these to plan a save and a load.
    __create_write_items__ = __create_chunk_list__ = _refuse


def guard_state_dict(module: "GroupModule") -> None:
    """Make `module` mark its shards in `state_dict()`, and check the mark in `load_state_dict()`."""
    module.register_state_dict_post_hook(_mark)
    module.register_load_state_dict_pre_hook(_check)


def _mark(module: "GroupModule", state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, shard in module.shards.items():
        tensor = state.get(prefix + name)
        if shard.size > 1 and type(tensor) is Tensor:  # with `keep_vars` it is the parameter itself
            state[prefix + name] = tensor.as_subclass(LocalShard)
            # Floats, so that they come through an average of several state dicts.
            state.setdefault(prefix + OWNER, torch.tensor([shard.rank, shard.size], dtype=torch.float32))


def _check(module: "GroupModule", state: dict[str, Any], prefix: str, *_: Any) -> None:
    key_is_ours = type(module).set_extra_state is nn.Module.set_extra_state
    owner = state.pop(prefix + OWNER, None) if key_is_ours else None
    for name, shard in module.shards.items():
        if prefix + name not in state:
            continue
        if owner is not None:
            rank, size = map(round, owner.tolist())
            if (rank, size) != (shard.rank, shard.size):
                raise ValueError(
                    f"{prefix}{name} is the shard of rank {rank} of {size}, and this is rank {shard.rank} of "
                    f"{shard.size}; load each rank's own file, or save with save_sharded or full_state_dict"
                )
        if isinstance(state[prefix + name], LocalShard):  # `assign` would make it a parameter
            state[prefix + name] = state[prefix + name].as_subclass(Tensor)
