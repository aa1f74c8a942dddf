"""LayerNorm and RMSNorm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.types import Device

from megapos.layers.cross_entropy import at_least_fp32
from megapos.parallel.grid import Group, group_size
from megapos.parallel.shard import GroupModule


class _RMSNorm(torch.autograd.Function):
    """The CPU has no RMSNorm kernel, and autograd's version keeps several fp32 copies of the input.

    LayerNorm's backward kernel does the job if it is told that the mean was 0. It then only takes away one
    term too many, the mean of the gradient, which is put back.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        exact = x.to(weight.dtype)
        scale = torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps)
        ctx.save_for_backward(x, weight, scale.rsqrt_())
        return (exact * scale).mul_(weight).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        x, grad, wanted = x.to(weight.dtype), grad.to(weight.dtype), [True, True, False]
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return (
            grad_x.add_((grad @ weight).unsqueeze(-1).mul_(scale), alpha=1 / len(weight)),
            grad_weight,
            None,
        )


class Norm(GroupModule):
    """LayerNorm, or with `rms` RMSNorm, over the last dimension. Its parameters are replicated.

    `group` names the ranks that each see a different part of the input, be it tokens or heads. The
    parameters' gradients are summed over them.
    """

    def __init__(
        self,
        width: int,
        *,
        rms: bool,
        eps: float,
        bias: bool,
        group: Group = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(group)
        self.width, self.rms, self.eps = width, rms, eps
        self.weight = nn.Parameter(torch.ones(width, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros_like(self.weight)) if bias and not rms else None

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def partial_parameters(self) -> list[nn.Parameter]:
        return list(self.parameters()) if group_size(self.group) > 1 else []

    def forward(self, x: Tensor) -> Tensor:
        weight = self.with_summed_gradient(self.weight)
        if self.rms and x.is_cpu and not torch.compiler.is_compiling():
            return _RMSNorm.apply(x, weight.to(at_least_fp32(x.dtype)), self.eps)
        weight = weight.to(x.dtype)
        if self.rms:
            return F.rms_norm(x, (self.width,), weight, self.eps)
        bias = None if self.bias is None else self.with_summed_gradient(self.bias).to(x.dtype)
        return F.layer_norm(x, (self.width,), weight, bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.width}, rms={self.rms}, eps={self.eps}, bias={self.bias is not None}, replicated"
