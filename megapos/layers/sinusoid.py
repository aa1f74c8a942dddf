"""Fixed sine and cosine position encodings."""

from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.types import Device

from megapos.layers.checks import require_indices
from megapos.parallel.collectives import from_first_rank
from megapos.parallel.grid import Group
from megapos.parallel.shard import GroupModule

LAYOUTS = ("halves", "interleaved", "per_column")


def sinusoid_encoding(
    positions: Tensor, dim: int, *, layout: str = "halves", base: float = 10000.0, amplitude: float = 1.0
) -> Tensor:
    """Encode positions of any shape as fp32 `[..., dim]`. The angles are worked out in float64.

    With position p and width d, the layouts are:

    - `interleaved`: column 2i is sin(p / base^(2i/d)), and column 2i+1 the cosine of the same angle;
    - `halves`: the same columns, all sines first and then all cosines;
    - `per_column`: column k has its own angle p / base^(k/d), sine for even k and cosine for odd k.

    >>> sinusoid_encoding(torch.tensor(1), 4)
    tensor([0.8415, 0.0100, 0.5403, 0.9999])
    """
    if layout not in LAYOUTS:
        raise ValueError(f"layout={layout!r} is unknown; use one of {', '.join(LAYOUTS)}")
    if dim < 1 or base <= 0:
        raise ValueError(f"the width ({dim}) and the base ({base}) must be positive")
    exponents = torch.arange(dim, dtype=torch.float64, device=positions.device) / dim
    positions = positions.double().unsqueeze(-1)
    cosine_exponents = exponents[1::2] if layout == "per_column" else exponents[:-1:2]
    sines = (positions / base ** exponents[::2]).sin()
    cosines = (positions / base**cosine_exponents).cos()
    if layout == "halves":
        columns = torch.cat([sines, cosines], -1)
    else:
        columns = torch.stack([sines, F.pad(cosines, (0, dim % 2))], -1).flatten(-2)[..., :dim]
    return (amplitude * columns).float()


class SinePositionalEmbedding(GroupModule):
    """Looks up `sinusoid_encoding` in a table: positions of any shape give `[..., embedding_dim]`.

    The table is computed once and broadcast from the group's first rank, so every rank must build the
    module, and mixed hardware cannot disagree. The buffer `table` stays out of the state dict. It is
    refilled from an fp32 original on the host after every cast or move, so a cast does no lasting damage.

    >>> SinePositionalEmbedding(8, 4, layout="interleaved")(torch.tensor([1]))
    tensor([[0.8415, 0.5403, 0.0100, 0.9999]])
    """

    table: Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        group: Group = None,
        layout: str = "halves",
        base: float = 10000.0,
        amplitude: float = 1.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(group)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.layout, self.base, self.amplitude = layout, base, amplitude
        positions = torch.arange(num_embeddings, device="cpu")
        table = sinusoid_encoding(positions, embedding_dim, layout=layout, base=base, amplitude=amplitude)
        self._original = from_first_rank(table, group)
        self.register_buffer("table", torch.empty(table.shape, device=device, dtype=dtype), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.table.copy_(self._original)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse).reset_parameters()
        return self

    def forward(self, positions: Tensor) -> Tensor:
        require_indices(positions, self.num_embeddings, "position")
        return F.embedding(positions, self.table)

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim}, layout={self.layout!r}, base={self.base}, "
            f"amplitude={self.amplitude}, replicated"
        )
