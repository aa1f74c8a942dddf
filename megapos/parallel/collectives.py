"""Collectives and their differentiable pairs. `torch.compile` can trace all but the all-to-all.

A tensor is *replicated* (equal on every rank), *partial* (the true value is the sum over the ranks) or
*split* along a dimension. Going from one form to another has a mirror image in the backward pass:

    function                 forward                   backward
    copy_to_group            nothing                   all-reduce
    reduce_from_group        all-reduce                nothing
    split_over_group         keep the own slice        all-gather
    gather_from_group        all-gather                keep the own slice
    reduce_over_group        reduce-scatter            all-gather
    exchange_over_group      all-to-all                all-to-all, the other way

With one rank each of them returns its input.

An autograd function that works across ranks sets `ctx.gradient_flow` to two flags: whether the gradient that
it is given differs between the ranks, and whether the one that it passes on does. From these a trainer finds
the replicated parameters whose gradients must be summed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megapos.parallel.grid import Group, group_size

_ops = torch.ops._c10d_functional

Pending = Callable[[], Tensor]
"""A collective in flight. Calling it waits for the result."""

Flow = tuple[bool, bool]
# The values of `gradient_flow`, named for what the forward pass does.
FROM_REPLICATED, TO_REPLICATED, NEVER_REPLICATED = (True, False), (False, True), (True, True)


def start_all_reduce(tensor: Tensor, group: Group) -> Pending:
    if group is None or group.size() == 1:
        return lambda: tensor
    result = _ops.all_reduce(tensor.contiguous(), "sum", group.group_name)
    return lambda: _ops.wait_tensor(result)


def start_all_gather(tensor: Tensor, group: Group, dim: int = 0) -> Pending:
    """Concatenate the ranks' equally shaped tensors along `dim`."""
    if group is None or group.size() == 1:
        return lambda: tensor
    result = _ops.all_gather_into_tensor(tensor.unsqueeze(0).contiguous(), group.size(), group.group_name)
    dim %= tensor.dim()
    return lambda: _ops.wait_tensor(result).movedim(0, dim).flatten(dim, dim + 1)


def start_reduce_scatter(tensor: Tensor, group: Group, dim: int) -> Pending:
    """Sum over the ranks, leaving each with its slice along `dim`."""
    if group is None or group.size() == 1:
        return lambda: tensor
    slices = _equal_slices(tensor, group, dim).contiguous()
    result = _ops.reduce_scatter_tensor(slices, "sum", group.size(), group.group_name)
    return lambda: _ops.wait_tensor(result).squeeze(0)


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    return start_all_reduce(tensor, group)()


def all_gather(tensor: Tensor, group: Group, dim: int = 0) -> Tensor:
    return start_all_gather(tensor, group, dim)()


def reduce_scatter(tensor: Tensor, group: Group, dim: int) -> Tensor:
    return start_reduce_scatter(tensor, group, dim)()


def all_to_all(tensor: Tensor, group: Group, sent: list[int], received: list[int]) -> Tensor:
    """Send each rank the next `sent[rank]` rows, and join the `received[rank]` rows that come from each."""
    if group is None or group.size() == 1:
        return tensor
    result = tensor.new_empty(sum(received), *tensor.shape[1:])
    dist.all_to_all_single(result, tensor.contiguous(), received, sent, group=group)
    return result


def from_first_rank(tensor: Tensor, group: Group) -> Tensor:
    """The value that a CPU tensor has on the group's first rank, whichever backend the group has."""
    if group is None or group.size() == 1:
        return tensor
    sent = tensor.to("cpu" if "cpu:" in dist.get_backend_config(group) else "cuda", copy=True)
    dist.broadcast(sent, group=group, group_src=0)
    return sent.cpu()


def _equal_slices(tensor: Tensor, group: dist.ProcessGroup, dim: int) -> Tensor:
    size, length = group.size(), tensor.shape[dim]
    if length % size:
        raise ValueError(f"a sequence of {length} cannot be split evenly over {size} ranks; pad it")
    dim %= tensor.dim()
    return tensor.unflatten(dim, (size, length // size)).movedim(dim, 0)


def _own_slice(tensor: Tensor, group: dist.ProcessGroup, dim: int) -> Tensor:
    # A copy, since a view would keep the whole tensor alive.
    return _equal_slices(tensor, group, dim)[group.rank()].clone(memory_format=torch.contiguous_format)


def _unchanged(tensor: Tensor, group: Group) -> Tensor:
    return tensor


def forbid_second_derivative() -> None:
    """For a backward pass that autograd would differentiate wrongly. A compiled one refuses by itself."""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise RuntimeError("megapos's sharded layers and losses have no second derivative; drop create_graph")


class _Mirrored(torch.autograd.Function):
    """One collective in the forward pass and another in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, group: Group, forward: Callable, backward: Callable, flow: Flow
    ) -> Tensor:
        ctx.group, ctx.mirror = group, backward
        ctx.gradient_flow = flow
        return forward(tensor, group).detach()  # autograd forbids changing a view made here in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        forbid_second_derivative()
        return ctx.mirror(grad, ctx.group), None, None, None, None


def _mirrored(tensor: Tensor, group: Group, forward: Callable, backward: Callable, flow: Flow) -> Tensor:
    return tensor if group_size(group) == 1 else _Mirrored.apply(tensor, group, forward, backward, flow)


def copy_to_group(tensor: Tensor, group: Group) -> Tensor:
    """Mark a replicated tensor that each rank is about to use in a different way."""
    return _mirrored(tensor, group, _unchanged, all_reduce, FROM_REPLICATED)


def reduce_from_group(tensor: Tensor, group: Group) -> Tensor:
    """Partial to replicated."""
    return _mirrored(tensor, group, all_reduce, _unchanged, TO_REPLICATED)


def split_over_group(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """Replicated to split."""
    return _mirrored(
        tensor, group, partial(_own_slice, dim=dim), partial(all_gather, dim=dim), FROM_REPLICATED
    )


def gather_from_group(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """Split to replicated."""
    return _mirrored(tensor, group, partial(all_gather, dim=dim), partial(_own_slice, dim=dim), TO_REPLICATED)


def reduce_over_group(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """Partial to split."""
    return _mirrored(
        tensor, group, partial(reduce_scatter, dim=dim), partial(all_gather, dim=dim), NEVER_REPLICATED
    )


def exchange_over_group(tensor: Tensor, group: Group, sent: list[int], received: list[int]) -> Tensor:
    """Split to split in another way: `all_to_all`, with each row's gradient sent back to where it was."""
    there = partial(all_to_all, sent=sent, received=received)
    back = partial(all_to_all, sent=received, received=sent)
    return _mirrored(tensor, group, there, back, NEVER_REPLICATED)
