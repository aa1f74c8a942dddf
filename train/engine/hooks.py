"""Runs Python at a chosen point of the backward pass."""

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


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the backward pass that is now running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
