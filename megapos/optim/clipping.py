"""The gradient norm of a sharded model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from megapos.parallel.collectives import all_reduce
from megapos.parallel.grid import Group
from megapos.parallel.shard import parameter_shards


def squared_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The sum of the squares of all elements, in float64."""
    if device.type == "cpu":  # its kernel keeps a running fp32 sum, which drifts over a large tensor
        tensors = [block for tensor in tensors for block in tensor.flatten().split(2**16)]
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    return torch.stack(torch._foreach_norm(list(tensors), 2, dtype=dtype)).double().square().sum()


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """What to multiply gradients by, as `torch.nn.utils.clip_grad_norm_` has it."""
    return (max_norm / (norm + 1e-6)).clamp(max=1)


@torch.no_grad()
def clip_grad_norm_(module: nn.Module, max_norm: float) -> Tensor:
    """Clip the gradients of any module to a total 2-norm, and return the norm that they had.

    Every shard counts, and a replicated or tied parameter counts once. All ranks of the layers' groups
    must call it, after any data-parallel averaging. It runs one scalar all-reduce for each group.
    A sparse gradient stays sparse.

    >>> layer = nn.Linear(2, 1, bias=False)
    >>> layer.weight.grad = torch.tensor([[3.0, 4.0]])
    >>> clip_grad_norm_(layer, 1.0)
    tensor(5.)
    """
    grads: dict[Group, list[Tensor]] = {}
    device = torch.device("cpu")
    for parameter, shard in parameter_shards(module).items():
        device = parameter.device
        own = grads.setdefault(shard.group, [])  # a rank with no gradient still joins the all-reduce
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()  # adds up the entries of a row that was used twice
            own.append(parameter.grad.values())
        elif parameter.grad is not None:
            own.append(parameter.grad)
    squares = [all_reduce(squared_norm(own, device), group) for group, own in grads.items()]
    norm = sum(squares, torch.zeros((), device=device)).sqrt().float()
    if every := [grad for own in grads.values() for grad in own]:
        torch._foreach_mul_(every, clip_factor(norm, max_norm))
    return norm
