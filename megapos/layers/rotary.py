"""Rotary positions, and the ways to stretch them over a longer context.

Column i of a head is paired with column i + width / 2, and each pair is turned by an angle: the token's
position times the pair's frequency. The product of a query and a key then depends on their distance alone.

Scaling divides frequencies by a factor, so that far positions get angles that the model has seen. `linear`
divides them all. `llama3` and `yarn` count the turns that a pair makes within the original positions: they
leave a pair with many turns as it is, slow a pair with few down in full, and blend those between.
"""

import math

import torch
from torch import Tensor, nn

from megapos.layers.architecture import Architecture
from megapos.layers.checks import require_indices


def yarn_amplitude(factor: float, strength: float = 1.0) -> float:
    """What YaRN multiplies queries and keys by, since attention over more keys would be too flat."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


class RotaryEmbedding(nn.Module):
    """Gives `[batch, length]` positions the factors that `rotate` takes, `[2, batch, length, 1, width]`.

    It holds no tensor. The angles are worked out in float64 at each call, so no cast can damage them.

    Args:
        architecture: completed.
        base: replaces its `position_base`.

    >>> rotary = RotaryEmbedding(Architecture(vocab_size=9, head_dim=2, position="rotary").completed())
    >>> rotate(torch.tensor([1.0, 0.0]), rotary(torch.tensor([[1]]))).flatten()  # turned by 1 radian
    tensor([0.5403, 0.8415])
    """

    def __init__(self, architecture: Architecture, base: float | None = None) -> None:
        super().__init__()
        self.base, self.width = base or architecture.position_base, architecture.rotary_width
        self.scaling, self.factor = architecture.rotary_scaling, architecture.rotary_factor
        self.max_positions = architecture.max_positions
        self.original_positions = architecture.rotary_original_positions
        self.amplitude = 1.0
        if self.scaling in ("llama3", "yarn"):
            self.slow_turns, self.fast_turns = architecture.rotary_turns
        if self.scaling == "yarn":
            self.amplitude = architecture.rotary_amplitude or yarn_amplitude(self.factor)

    def frequencies(self, device: torch.device) -> Tensor:
        """The angle by which each pair turns from one position to the next."""
        pairs = torch.arange(self.width // 2, dtype=torch.float64, device=device)
        unscaled = self.base ** (pairs * (-2 / self.width))
        if self.scaling == "none":
            return unscaled
        if self.scaling == "linear":
            return unscaled / self.factor
        if self.scaling == "llama3":  # it blends by the number of turns
            turns = unscaled * (self.original_positions / math.tau)
            scaled_share = (self.fast_turns - turns) / (self.fast_turns - self.slow_turns)
        else:  # YaRN blends by the number of the pair
            first = max(math.floor(self._pair_that_makes(self.fast_turns)), 0)
            last = min(math.ceil(self._pair_that_makes(self.slow_turns)), self.width - 1)
            scaled_share = (pairs - first) / (last - first or 1)
        return unscaled.lerp(unscaled / self.factor, scaled_share.clamp(0, 1))

    def _pair_that_makes(self, turns: float) -> float:
        return self.width / 2 * math.log(self.original_positions / (turns * math.tau), self.base)

    def forward(self, positions: Tensor) -> Tensor:
        require_indices(positions, self.max_positions, "position")
        angles = positions[..., None, None] * self.frequencies(positions.device)
        cos, sin = angles.cos().float(), angles.sin().float()
        factors = torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])
        return factors if self.amplitude == 1 else factors * self.amplitude

    def extra_repr(self) -> str:
        scaling = "" if self.scaling == "none" else f", scaling={self.scaling}, factor={self.factor}"
        return f"{self.width}, base={self.base}{scaling}"


def rotate(x: Tensor, factors: Tensor) -> Tensor:
    """Turn `[batch, length, heads, head_dim]`. Columns beyond the factors' width stay as they are."""
    width = factors.shape[-1]
    if width < x.shape[-1]:
        turned, kept = x.split([width, x.shape[-1] - width], -1)
        return torch.cat([rotate(turned, factors), kept], -1)
    for_itself, for_partner = factors.to(x.dtype)
    return torch.addcmul(x * for_itself, x.roll(width // 2, -1), for_partner)
