"""Muon (Jordan et al., 2024): momentum, orthogonalised before it is applied."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from megapos.parallel.exchange import Exchange, Holding, shard_holdings
from megapos.parallel.grid import Group
from megapos.parallel.shard import Shard

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
BATCH_ELEMENTS = 2**24  # matrices of one shape share their products, up to this many elements


def orthogonalize(matrices: Tensor, dtype: torch.dtype, steps: int = 5) -> Tensor:
    """Push the singular values of `[batch, rows, columns]` towards 1 with a Newton-Schulz iteration."""
    a, b, c = NEWTON_SCHULZ
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices / matrices.square().sum((1, 2), keepdim=True).sqrt().clamp(min=1e-7)).to(dtype)
    x = (x.mT if tall else x).contiguous()
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` for sharded matrices. It orthogonalises each full matrix, on one rank of `group`.

    The momentum stays sharded. A step overwrites the gradients. Like torch's fused optimizers it honours
    the attributes `grad_scale` and `found_inf`, so a skipped step needs no host synchronisation.

    Args:
        shards: each parameter's description from `named_shards`, in order. None if nothing is sharded.
        group: the ranks that hold the shards and share the work.
        holdings: under ZeRO, the part of each matrix that each rank of `group` has as its parameter.
        dtype: the precision of the iteration. bf16 is faster, but amplifies rounding differences.

    >>> weight = torch.nn.Parameter(torch.zeros(2, 2))
    >>> weight.grad = torch.eye(2)
    >>> Muon([weight], lr=0.1).step()
    >>> weight.detach().sign()
    tensor([[-1.,  0.],
            [ 0., -1.]])
    """

    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        *,
        shards: Sequence[Shard] | None = None,
        group: Group = None,
        holdings: Sequence[Sequence[Holding]] | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        weights = [weight for options in self.param_groups for weight in options["params"]]
        if shards is None and any(getattr(weight, "tensor_model_parallel", False) for weight in weights):
            raise ValueError("Muon was given sharded matrices; pass their `shards` and their `group`")
        shards = shards or [Shard(tuple(weight.shape)) for weight in weights]
        for shard in shards:
            if len(shard.shape) != 2:
                raise ValueError(
                    f"Muon takes matrices, not a tensor of shape {shard.shape}; give it to AdamW"
                )
            if shard.size > 1 and group is None:
                raise ValueError("Muon was given sharded matrices; pass their `group`")
        holdings = holdings or shard_holdings(shards, group, weights[0].device)
        self.exchange, self.dtype = Exchange(shards, holdings, group), dtype

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        entries = [(weight, options) for options in self.param_groups for weight in options["params"]]
        scale, skipped = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        # 0 in a skipped step and 1 otherwise. It stays a tensor, since an `if` would wait for the device.
        step_weight = entries[0][0].new_ones((), dtype=torch.float32) if skipped is None else 1 - skipped
        updates = []
        for weight, options in entries:
            grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            if scale is not None:
                grad.div_(scale)
            if skipped is not None:
                grad.nan_to_num_(0, 0, 0)
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            momentum = self.state[weight]["momentum"]
            if weight.grad is not None:
                momentum.lerp_(grad, (1 - options["momentum"]) * step_weight)
            updates.append(grad.lerp_(momentum, options["momentum"]))  # Nesterov's look-ahead

        self.exchange.scatter(self._orthogonalized(dict(self.exchange.gather(updates))), updates)

        for (weight, options), update, shard in zip(entries, updates, self.exchange.shards, strict=True):
            if weight.grad is not None:
                learning_rate, (rows, columns) = options["lr"] * step_weight, shard.shape
                if options["weight_decay"]:
                    weight.mul_(1 - learning_rate * options["weight_decay"])
                weight.addcmul_(update, learning_rate, value=-math.sqrt(max(1, rows / columns)))
        return loss

    def _orthogonalized(self, matrices: dict[int, Tensor]) -> dict[int, Tensor]:
        by_shape = defaultdict(list)
        for matrix in matrices.values():
            by_shape[matrix.shape].append(matrix)
        for shape, alike in by_shape.items():
            count = max(1, BATCH_ELEMENTS // shape.numel())
            for batch in (alike[start : start + count] for start in range(0, len(alike), count)):
                torch._foreach_copy_(batch, orthogonalize(torch.stack(batch), self.dtype).unbind())
        return matrices
