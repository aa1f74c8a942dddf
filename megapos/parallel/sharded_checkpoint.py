"""A model and its optimizers in the format of `torch.distributed.checkpoint`, which any layout loads.

Every tensor is stored in its full shape, and each rank writes and reads only the stretches that it holds.
The keys are `model.NAME`, `optimizer.NAME.KEY` for a parameter's state, and `options.NAME` for the
settings of its optimizer group.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.optim import Optimizer

from megapos.parallel.shard import Shard
from megapos.parallel.state import state_entries

METADATA = ".metadata"  # torch writes it last
FLAT: dict[str, Any] = {"flatten_state_dict": False, "flatten_sharded_tensors": False}  # it is flat already


class _Stretches(Tensor):
    """Has the full tensor's shape and no memory of its own, and points torch to this rank's stretches."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    by_offset: dict[torch.Size, Tensor]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(offset, stretch.shape) for offset, stretch in self.by_offset.items()]

    def __create_write_items__(self, key: str, _: Any) -> list[WriteItem]:
        return [
            WriteItem(
                MetadataIndex(key, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        assert index.offset is not None
        return self.by_offset[index.offset]


def save_sharded(folder: str | Path, module: nn.Module, *optimizers: Optimizer) -> None:
    """Write a module, and the state of its optimizers, into a new folder that all ranks share.

    Every rank of the job must call it. No tensor is gathered, and replicas write each tensor once.
    """
    if Path(folder, METADATA).exists():
        raise ValueError(f"{folder} holds a checkpoint, which a failed save would destroy; name a new folder")
    state = _model_state(module)
    for optimizer in optimizers:
        for group, name, parameter, shard in _parameters(module, optimizer):
            state[f"options.{name}"] = {key: group[key] for key in group.keys() - {"params", "param_names"}}
            for key, value in optimizer.state.get(parameter, {}).items():
                state[f"optimizer.{name}.{key}"] = _state_in_full(f"{name}'s {key}", value, shard)
    dcp.save(state, checkpoint_id=folder, planner=dcp.DefaultSavePlanner(**FLAT))


def load_sharded(folder: str | Path, module: nn.Module, *optimizers: Optimizer) -> None:
    """Load what `save_sharded` wrote on any layout. Every rank of the job must call it.

    Names and shapes are checked before anything is changed. Torch keeps the metadata as a pickle, so load
    only folders that you trust.
    """
    if not Path(folder, METADATA).exists():
        raise ValueError(f"{folder} has no {METADATA}, so it is not a finished checkpoint of save_sharded")
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = _model_state(module)
    _check_fit(state, {key: entry for key, entry in stored.items() if key.startswith("model.")})
    keys_by_parameter: dict[str, list[str]] = {}
    for key in stored:
        keys_by_parameter.setdefault(key.rpartition(".")[0], []).append(key)
    local: dict[str, Any] = {}
    for optimizer in optimizers:
        for _, name, _, shard in _parameters(module, optimizer):
            if f"options.{name}" not in stored:
                raise ValueError(f"{folder} was saved without an optimizer for {name}")
            state[f"options.{name}"] = None
            for key in keys_by_parameter.get(f"optimizer.{name}", ()):
                local[key] = _empty_state(stored[key], shard)
                state[key] = _state_in_full(key, local[key], shard)
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(**FLAT))
    loaded = state | {key: value for key, value in local.items() if value is not None}
    for optimizer in optimizers:
        states = {}
        for index, (group, name, _, _) in enumerate(_parameters(module, optimizer)):
            group.update(loaded[f"options.{name}"])
            if keys := keys_by_parameter.get(f"optimizer.{name}"):
                states[index] = {key.rpartition(".")[2]: loaded[key] for key in keys}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": states})


def _entries(module: nn.Module) -> Iterator[tuple[str, Tensor, Shard]]:
    """The tensors of a state dict, under names that DDP and `torch.compile` leave alone."""
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, nn.parallel.DistributedDataParallel):
        module = module.module
    for names, tensor, shard in state_entries(module):
        if tensor.is_meta or tuple(tensor.shape) != shard.local_shape(shard.rank):
            raise ValueError(f"{names[0]} holds no weights here: it is on the meta device, or ZeRO-3 has it")
        yield from ((name.replace("_orig_mod.", ""), tensor, shard) for name in names)


def _model_state(module: nn.Module) -> dict[str, Any]:
    return {f"model.{name}": _in_full(tensor.detach(), shard) for name, tensor, shard in _entries(module)}


def _parameters(module: nn.Module, optimizer: Optimizer) -> Iterator[tuple[dict, str, Tensor, Shard]]:
    """Each parameter of an optimizer in order, with its group, its first name and its description."""
    known = {tensor: (name, shard) for name, tensor, shard in reversed(list(_entries(module)))}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter not in known:
                raise ValueError(
                    "the optimizer holds a tensor that is no parameter of the module; under DeepSpeed, use "
                    "the engine's own save_checkpoint"
                )
            name, shard = known[parameter]
            yield group, name, parameter, shard


def _in_full(local: Tensor, shard: Shard) -> Tensor:
    """What stands for a tensor in the checkpoint. Loading into it fills `local`."""
    if shard.size == 1:
        return local
    full = local.new_empty(()).expand(shard.shape).as_subclass(_Stretches)
    ranges = shard.ranges(shard.rank)
    full.by_offset = {
        torch.Size(own.start if dim == shard.dim else 0 for dim in range(local.dim())): stretch
        for own, stretch in zip(ranges, local.split([len(own) for own in ranges], shard.dim), strict=True)
        if own
    }
    return full


def _state_in_full(label: str, value: Any, shard: Shard) -> Any:
    """An optimizer's state is a scalar, the same on all ranks, or is split as its parameter is."""
    if shard.size == 1 or not isinstance(value, Tensor) or value.dim() == 0:
        return value
    if tuple(value.shape) != shard.local_shape(shard.rank):
        raise ValueError(f"{label} is not shaped like its parameter, so it means nothing on another layout")
    return _in_full(value, shard)


def _empty_state(entry: Any, shard: Shard) -> Tensor | None:
    """Room for this rank's share of a stored state, or None for one that is not a tensor."""
    if not isinstance(entry, dcp.TensorStorageMetadata):
        return None
    shape = shard.local_shape(shard.rank) if tuple(entry.size) == shard.shape else entry.size
    return torch.empty(shape, dtype=entry.properties.dtype, device="cpu")


def _check_fit(state: Mapping[str, Tensor], stored: Mapping[str, Any]) -> None:
    if state.keys() != stored.keys():
        missing, unexpected = sorted(state.keys() - stored.keys()), sorted(stored.keys() - state.keys())
        raise ValueError(
            f"the checkpoint does not fit the module: missing {missing}, unexpected {unexpected}"
        )
    for key, tensor in state.items():
        if (shape := tuple(stored[key].size)) != tuple(tensor.shape):
            raise ValueError(
                f"{key} has shape {shape}, but the module's full tensor has {tuple(tensor.shape)}"
            )
