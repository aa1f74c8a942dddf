"""Ways to join a backward pass that DeepSpeed starts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _OnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, callback: Callable[[], None], anchor: Tensor | None) -> Tensor:
        ctx.callback = callback
        return tensor.detach()  # autograd forbids changing a view made here in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ctx.callback()
        return grad, None, None


def on_backward(tensor: Tensor, callback: Callable[[], None], anchor: Tensor | None = None) -> Tensor:
    """The same tensor. The backward pass calls `callback` once it has undone all that was computed later.

    That holds because autograd runs the newest operation first. With an `anchor` that needs a gradient,
    there is a backward pass even if `tensor` depends on no parameter.
    """
    return _OnBackward.apply(tensor, callback, anchor)


class _WithAuxiliary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stream: Tensor, auxiliary: Tensor, factor: Tensor) -> Tensor:
        ctx.auxiliary_grad = factor.to(auxiliary.dtype).expand_as(auxiliary)
        return stream.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.auxiliary_grad, None


def with_auxiliary(stream: Tensor, auxiliary: Tensor, factor: Tensor) -> Tensor:
    """The same stream. A backward pass through it also takes the gradient of `auxiliary * factor`."""
    return _WithAuxiliary.apply(stream, auxiliary, factor)


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the backward pass that is now running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
