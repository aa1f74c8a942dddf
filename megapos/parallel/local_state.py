"""Keeps the shards in a `state_dict()` from being taken for whole tensors, or for another rank's.

To torch, tensors of one name on several ranks are copies of one another. So it would save one rank's shard
and give it to all. Each shard in a state dict is therefore a `LocalShard`, which knows whose it is.
"""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

if TYPE_CHECKING:
    from megapos.parallel.shard import GroupModule

COPYING = {"clone", "contiguous", "cpu", "cuda", "detach", "to", "float", "half", "bfloat16", "pin_memory"}
STAGING = "new_empty"  # how `async_save` makes its copy, unless it fills a plain tensor with `copy_`


class LocalShard(Tensor):
    """One rank's share of a tensor. A copy of it is one too, and any other result is a plain tensor.

    It is pickled as a plain tensor with the same attribute, so `torch.load` reads it without megapos.

    Attributes:
        megapos_shard: the rank that holds it, and the number of ranks.
    """

    megapos_shard: tuple[int, int]

    @classmethod
    def of(cls, tensor: Tensor, owner: tuple[int, int]) -> "LocalShard":
        shard = tensor.as_subclass(cls)
        shard.megapos_shard = owner
        return shard

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if type(result) is not Tensor or not args:
            return result
        if func.__name__ in (*COPYING, STAGING) and isinstance(args[0], cls):
            return cls.of(result, args[0].megapos_shard)
        if func is Tensor.copy_ and isinstance(args[-1], cls) and result.shape == args[-1].shape:
            result.__class__ = cls
            vars(result).update(vars(args[-1]))
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "LocalShard":
        return self.of(copy.deepcopy(self.as_subclass(Tensor), memo), self.megapos_shard)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self.as_subclass(Tensor)
        vars(plain).update(vars(self))
        return plain.__reduce_ex__(protocol)

    def _refuse(self, *_: Any) -> NoReturn:
        raise RuntimeError(  # torch would replace a ValueError's message with its own
            "torch.distributed.checkpoint would give one rank's shard of a state_dict() to every rank; "
            "use megapos.save_sharded and megapos.load_sharded"
        )

    # torch.distributed.checkpoint calls these to plan a save and a load.
    __create_write_items__ = __create_chunk_list__ = _refuse


def guard_state_dict(module: "GroupModule") -> None:
    """Make `module` mark its shards in `state_dict()`, and check the marks in `load_state_dict()`."""
    module.register_state_dict_post_hook(_mark)
    module.register_load_state_dict_pre_hook(_check)


def _mark(module: "GroupModule", state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, shard in module.shards.items():
        tensor = state.get(prefix + name)
        if shard.size > 1 and type(tensor) is Tensor:  # with `keep_vars` it is the parameter itself
            state[prefix + name] = LocalShard.of(tensor, (shard.rank, shard.size))


def _check(module: "GroupModule", state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, shard in module.shards.items():
        if (owner := getattr(state.get(prefix + name), "megapos_shard", None)) is None:
            continue
        rank, size = owner
        if (rank, size) != (shard.rank, shard.size):
            raise ValueError(
                f"{prefix}{name} is the shard of rank {rank} of {size}, and this is rank {shard.rank} of "
                f"{shard.size}; load each rank's own file, or use full_state_dict and load_full_state_dict"
            )
        state[prefix + name] = state[prefix + name].as_subclass(Tensor)  # `assign` makes it a parameter
