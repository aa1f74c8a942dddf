"""Linear layers split by output or by input features.

Split `A` by its output features and `B` by its input features. Then, for an elementwise `f`,

    f(x A) B = f(x A_1) B_1 + ... + f(x A_n) B_n

so a column layer followed by a row layer needs one all-reduce forward and one backward.

With `sequence_parallel=True` the pair takes and returns a slice of dimension -2. Each all-reduce is then
done as its two halves, a reduce-scatter and an all-gather, and the work between pairs is on the slice.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from megapos.layers.accumulation import add_product, sum_finder
from megapos.layers.init import DEFAULT_INIT, InitMethod, draw_shard
from megapos.parallel import collectives
from megapos.parallel.grid import Group, group_size
from megapos.parallel.shard import GroupModule, Shard


def to_compute_dtype(tensor: Tensor) -> Tensor:
    """Cast as autocast would for a matrix product. Doing it before a collective halves the traffic."""
    if not tensor.is_floating_point():  # the weights are cast to the input's type
        raise ValueError(f"the input must have a float type, but got {tensor.dtype}")
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


class _Linear(torch.autograd.Function):
    """`F.linear` of an input that all ranks of `group` share, whole or as slices of the sequence.

    It keeps only the slice and the parameter itself for the backward pass, never a gathered or cast copy,
    which would undo the savings of sequence parallelism and ZeRO-3. The input's gradient travels while the
    weight's is computed. With an adapter's factors, the weight counts as `weight + scale * b @ a`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        scale: float,
        group: Group,
        sequence_parallel: bool,
    ) -> Tensor:
        ctx.group, ctx.sequence_parallel, ctx.find_sum = group, sequence_parallel, sum_finder(weight)
        ctx.scale = scale
        if group_size(group) > 1:
            ctx.gradient_flow = (
                collectives.NEVER_REPLICATED if sequence_parallel else collectives.FROM_REPLICATED
            )
        whole = collectives.all_gather(x, group, -2) if sequence_parallel else x
        y = F.linear(whole, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
        narrow = None
        if a is not None and b is not None:
            narrow = _as_rows(whole) @ a.to(x.dtype).T
            y = _as_rows(y).addmm_(narrow, b.to(x.dtype).T, alpha=scale).view(y.shape)
        ctx.save_for_backward(x if weight.requires_grad or a is not None else None, weight, a, b, narrow)
        return y.detach()  # autograd forbids changing a view made here in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if group_size(ctx.group) > 1:
            collectives.forbid_second_derivative()
        x, weight, a, b, narrow = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        rows = _as_rows(grad)
        if x is not None:
            if ctx.sequence_parallel and torch.compiler.is_compiling():
                # Unless this gather depends on `grad`, the compiler keeps the forward pass's result for it.
                x = torch.where(rows[:1, :1].any(), x, x)
            whole = collectives.start_all_gather(x, ctx.group if ctx.sequence_parallel else None, -2)
        if a is not None:
            collectives.forbid_second_derivative()
            grad_narrow = rows @ b.to(grad.dtype) * ctx.scale
        if needs_x:
            partial = grad @ weight.to(grad.dtype)
            if a is not None:
                partial = _as_rows(partial).addmm_(grad_narrow, a.to(grad.dtype)).view(partial.shape)
            if ctx.sequence_parallel:
                grad_x = collectives.start_reduce_scatter(partial, ctx.group, -2)
            else:
                grad_x = collectives.start_all_reduce(partial, ctx.group)
        grad_weight = grad_bias = grad_a = grad_b = None
        inputs: Any = None if x is None else _as_rows(whole())
        if needs_weight and ctx.find_sum is not None and (total := ctx.find_sum()) is not None:
            add_product(total, rows.T, inputs)
        elif needs_weight:
            grad_weight = rows.T @ inputs
        if needs_bias:  # a sum over many tokens may be beyond fp16's range
            grad_bias = rows.sum(0, dtype=torch.float32 if rows.dtype == torch.float16 else None)
        if a is not None:
            grad_a, grad_b = grad_narrow.T @ inputs, rows.T @ narrow * ctx.scale
        return grad_x() if needs_x else None, grad_weight, grad_bias, grad_a, grad_b, None, None, None


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0).flatten(0, -2)


class _ParallelLinear(GroupModule):
    bias: nn.Parameter | None

    def __init__(
        self,
        weight: Shard,
        init_method: InitMethod,
        sequence_parallel: bool,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(weight.group)
        self.out_features, self.in_features = weight.shape
        self.init_method = init_method
        self.sequence_parallel = sequence_parallel and group_size(weight.group) > 1
        self.weight = self.new_shard("weight", weight, device, dtype)
        self.register_parameter("bias", None)

    def _product(self, x: Tensor, bias: Tensor | None, group: Group, sequence_parallel: bool) -> Tensor:
        """`add_lora` gives the layer a submodule `lora`."""
        adapter: Any = self._modules.get("lora")
        a, b, scale = (None, None, 0.0) if adapter is None else (*adapter.factors(), adapter.scale)
        return _Linear.apply(x, self.weight, bias, a, b, scale, group, sequence_parallel)

    def reset_parameters(self) -> None:
        draw_shard(self.weight, self.shards["weight"], self.init_method)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, {self.shards['weight']}"
        )


class ColumnParallelLinear(_ParallelLinear):
    """`nn.Linear` with its output features, and so its bias, split over `group`.

    Takes a replicated `[..., in_features]` and returns this rank's features, or all of them with
    `gather_output`. The backward pass all-reduces the input's gradient. `parts` gives the widths of
    projections that are fused into this one, so that each is split on its own.

    >>> ColumnParallelLinear(4, 6)(torch.ones(2, 4)).shape
    torch.Size([2, 6])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: Group = None,
        gather_output: bool = False,
        init_method: InitMethod = DEFAULT_INIT,
        sequence_parallel: bool = False,
        parts: tuple[int, ...] = (),
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if parts and sum(parts) != out_features:
            raise ValueError(f"parts={parts} must add up to out_features={out_features}")
        super().__init__(
            Shard((out_features, in_features), group, 0, parts), init_method, sequence_parallel, device, dtype
        )
        self.gather_output = gather_output
        if bias:
            self.bias = self.new_shard("bias", Shard((out_features,), group, 0, parts), device, dtype)
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        y = self._product(to_compute_dtype(x), self.bias, self.group, self.sequence_parallel)
        return self.shards["weight"].gather(y, -1) if self.gather_output else y


class RowParallelLinear(_ParallelLinear):
    """`nn.Linear` with its input features split over `group`. The bias is replicated.

    Takes a column layer's output, this rank's share of `in_features`, and all-reduces to a replicated
    `[..., out_features]`.

    >>> RowParallelLinear(6, 4)(torch.ones(2, 6)).shape
    torch.Size([2, 4])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: Group = None,
        init_method: InitMethod = DEFAULT_INIT,
        sequence_parallel: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            Shard((out_features, in_features), group, 1), init_method, sequence_parallel, device, dtype
        )
        if bias:
            self.bias = nn.Parameter(torch.empty(out_features, device=device, dtype=dtype))
        self.reset_parameters()

    def partial_parameters(self) -> list[nn.Parameter]:
        return [self.bias] if self.sequence_parallel and self.bias is not None else []

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.weight.shape[1]:
            raise ValueError(
                f"the input has {x.shape[-1]} features, but this rank holds {self.weight.shape[1]} of "
                f"{self.in_features}; pass the output of a ColumnParallelLinear with gather_output=False"
            )
        x = to_compute_dtype(x)
        bias: Tensor | None = self.bias
        if group_size(self.group) == 1:
            return self._product(x, bias, None, False)
        y = self._product(x, None, None, False)
        if self.sequence_parallel:
            y = collectives.reduce_over_group(y, self.group, -2)
            bias = None if bias is None else self.with_summed_gradient(bias)
        else:
            y = collectives.reduce_from_group(y, self.group)
        if bias is None:
            return y
        # Added in fp32, the bias gets a gradient whose sum over the tokens cannot overflow.
        return (y + bias).to(y.dtype) if y.dtype == torch.float16 else y + bias.to(y.dtype)
