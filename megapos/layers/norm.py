"""LayerNorm and RMSNorm."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megapos.parallel.collectives import copy_to_group
from megapos.parallel.grid import Group
from megapos.parallel.shard import GroupModule


class Norm(GroupModule):
    """LayerNorm, or with `rms` RMSNorm, over the last dimension. Its parameters are replicated.

    `group` names the ranks that each see a different part of the input, be it tokens or heads. Their
    gradients are summed inside autograd, since ZeRO takes a gradient away as soon as it is there.
    """

    def __init__(self, width: int, *, rms: bool, eps: float, bias: bool, group: Group = None) -> None:
        super().__init__(group)
        self.width, self.rms, self.eps = width, rms, eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if bias and not rms else None

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        weight = copy_to_group(self.weight, self.group).to(x.dtype)
        if self.rms:
            return F.rms_norm(x, (self.width,), weight, self.eps)
        bias = None if self.bias is None else copy_to_group(self.bias, self.group).to(x.dtype)
        return F.layer_norm(x, (self.width,), weight, bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.width}, rms={self.rms}, eps={self.eps}, bias={self.bias is not None}, replicated"
