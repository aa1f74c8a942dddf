"""An embedding table split by rows."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from megapos.layers.accumulation import sum_finder
from megapos.layers.checks import require_indices
from megapos.layers.init import DEFAULT_INIT, InitMethod, draw_shard
from megapos.parallel.collectives import reduce_from_group
from megapos.parallel.grid import Group
from megapos.parallel.shard import GroupModule, Shard


class _LookUp(torch.autograd.Function):
    """`F.embedding` that adds its few rows of gradient to a trainer's sum, with no table of zeros between."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_idx: int | None, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.find_sum, ctx.shape, ctx.padding_idx = sum_finder(weight), weight.shape, padding_idx
        return F.embedding(ids, weight).to(dtype).detach()  # autograd forbids changing a view in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None, None]:
        ids, rows = ctx.saved_tensors[0].flatten(), grad.reshape(-1, ctx.shape[1])
        if ctx.padding_idx is not None:
            rows = rows.masked_fill((ids == ctx.padding_idx).unsqueeze(1), 0)
        if (total := ctx.find_sum()) is None:
            return None, rows.new_zeros(ctx.shape).index_add(0, ids, rows), None, None
        total.index_add_(0, ids, rows.to(total.dtype))
        return None, None, None, None


class VocabParallelEmbedding(GroupModule):
    """`nn.Embedding` with its rows split over `group`.

    Each rank looks up the ids that it owns and gives zeros for the rest; one all-reduce adds them up. Ids
    are replicated, int32 or int64, of any shape. The result, `[..., embedding_dim]`, is replicated.
    `padding_idx` and `max_norm` act on the global row, and `initial_weight` is the full table.

    >>> embedding = VocabParallelEmbedding(7, 4, padding_idx=-1)
    >>> embedding(torch.tensor([6])).detach()
    tensor([[0., 0., 0., 0.]])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        *,
        group: Group = None,
        initial_weight: Tensor | None = None,
        freeze: bool = False,
        init_method: InitMethod = DEFAULT_INIT,
    ) -> None:
        super().__init__(group)
        shard = Shard((num_embeddings, embedding_dim), group)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx={padding_idx} is outside a table of {num_embeddings} rows")
        if initial_weight is not None and initial_weight.shape != shard.shape:
            raise ValueError(
                f"initial_weight has shape {tuple(initial_weight.shape)}; pass the full table, {shard.shape}"
            )
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.max_norm, self.norm_type, self.init_method = max_norm, norm_type, init_method
        self.sparse = False  # as in `nn.Embedding`
        self.output_dtype: torch.dtype | None = None  # None is the weight's
        (self.rows,) = shard.ranges(shard.rank)
        self.local_padding_idx = None
        if self.padding_idx is not None and self.padding_idx in self.rows:
            self.local_padding_idx = self.padding_idx - self.rows.start
        self.weight = self.new_shard("weight", shard)
        if initial_weight is None:
            self.reset_parameters()
        else:
            self.weight = torch.nn.Parameter(shard.take(initial_weight.detach()).clone())
        self.weight.requires_grad_(not freeze)

    @classmethod
    def from_pretrained(
        cls,
        weight: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        *,
        group: Group = None,
    ) -> Self:
        """Keep a copy of this rank's rows of the full table `weight`, in its dtype and on its device."""
        if weight.dim() != 2:
            raise ValueError(f"weight must be 2-D, [rows, width], but has shape {tuple(weight.shape)}")
        rows, width = weight.shape
        return cls(
            rows, width, padding_idx, max_norm, norm_type, group=group, initial_weight=weight, freeze=freeze
        )

    def reset_parameters(self) -> None:
        draw_shard(self.weight, self.shards["weight"], self.init_method)
        if self.local_padding_idx is not None:
            self.weight.detach()[self.local_padding_idx] = 0

    def forward(self, ids: Tensor) -> Tensor:
        require_indices(ids, self.num_embeddings, "token id")
        if len(self.rows) == self.num_embeddings and self.max_norm is None:
            return reduce_from_group(self._look_up(ids), self.group)
        local = ids - self.rows.start
        foreign = (local < 0) | (local >= len(self.rows))
        local = local.masked_fill(foreign, 0)
        if self.max_norm is not None and len(self.rows):
            self._renormalize(local.flatten(), foreign.flatten(), self.max_norm)
        return reduce_from_group(self._look_up(local).masked_fill(foreign.unsqueeze(-1), 0), self.group)

    def _look_up(self, local: Tensor) -> Tensor:
        dtype = self.output_dtype or self.weight.dtype
        if not len(self.rows):  # a rank with no rows must still take part, in the backward pass too
            return F.embedding(local, F.pad(self.weight, (0, 0, 0, 1))).to(dtype)
        if sum_finder(self.weight) is not None:
            return _LookUp.apply(local, self.weight, self.local_padding_idx, dtype)
        return F.embedding(local, self.weight, self.local_padding_idx, sparse=self.sparse).to(dtype)

    @torch.no_grad()
    def _renormalize(self, local: Tensor, foreign: Tensor, max_norm: float) -> None:
        """Shrink the rows that were looked up. Foreign ids stand in as row 0, which must not count."""
        looked_up = (local > 0) | ((local == 0) & ~foreign).any()
        rows = self.weight[local]
        norms = torch.linalg.vector_norm(rows, self.norm_type, dim=-1)
        factors = torch.where(looked_up & (norms > max_norm), max_norm / (norms + 1e-7), 1)
        self.weight[local] = (rows * factors.unsqueeze(-1)).to(rows.dtype)

    def extra_repr(self) -> str:
        options = {"padding_idx": self.padding_idx, "max_norm": self.max_norm}
        given = "".join(f", {name}={value}" for name, value in options.items() if value is not None)
        return f"{self.num_embeddings}, {self.embedding_dim}{given}, {self.shards['weight']}"
