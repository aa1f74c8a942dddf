"""An embedding table split by rows."""

from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.types import Device

from megapos.layers.accumulation import sum_finder
from megapos.layers.checks import require_indices
from megapos.layers.init import DEFAULT_INIT, InitMethod, draw_shard
from megapos.layers.lookup_exchange import look_up_at_owners
from megapos.parallel.collectives import reduce_from_group
from megapos.parallel.grid import Group, group_size
from megapos.parallel.shard import GroupModule, Shard


class _LookUp(torch.autograd.Function):
    """`F.embedding` that adds its few rows of gradient to a trainer's sum, with no table of zeros between."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_idx: int | None, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.find_sum, ctx.table_shape, ctx.padding_idx = sum_finder(weight), weight.shape, padding_idx
        return F.embedding(ids, weight).to(dtype).detach()  # autograd forbids changing a view in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None, None]:
        ids, rows = ctx.saved_tensors[0].flatten(), grad.reshape(-1, ctx.table_shape[1])
        if ctx.padding_idx is not None:
            rows = rows.masked_fill((ids == ctx.padding_idx).unsqueeze(1), 0)
        if (total := ctx.find_sum()) is None:
            return None, rows.new_zeros(ctx.table_shape).index_add(0, ids, rows), None, None
        total.index_add_(0, ids, rows.to(total.dtype))
        return None, None, None, None


class VocabParallelEmbedding(GroupModule):
    """`nn.Embedding` with its rows split over `group`.

    Each rank looks up the ids that it owns and gives zeros for the rest; one all-reduce adds them up. Ids
    are replicated, int32 or int64, of any shape. The result, `[..., embedding_dim]`, is replicated.
    `padding_idx` and `max_norm` act on the global row, and `initial_weight` is the full table. With `sparse`
    the weight's gradient is a sparse tensor of just the rows that were looked up.

    With `replicated_ids=False` each rank passes its own ids, any number of them, and gets their rows. Ids and
    rows travel by all-to-all, and the weight's gradient is the sum over all ranks' lookups. Every rank must
    run both the forward and the backward pass, even with no ids.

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
        sparse: bool = False,
        group: Group = None,
        replicated_ids: bool = True,
        initial_weight: Tensor | None = None,
        freeze: bool = False,
        init_method: InitMethod = DEFAULT_INIT,
        device: Device = None,
        dtype: torch.dtype | None = None,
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
        self.sparse, self.replicated_ids = sparse, replicated_ids
        self.output_dtype: torch.dtype | None = None  # None is the weight's
        (self.rows,) = shard.ranges(shard.rank)
        self.local_padding_idx = None
        if self.padding_idx is not None and self.padding_idx in self.rows:
            self.local_padding_idx = self.padding_idx - self.rows.start
        if initial_weight is None:
            self.weight = self.new_shard("weight", shard, device, dtype)
            self.reset_parameters()
        else:
            device = initial_weight.device if device is None else device
            self.weight = self.new_shard("weight", shard, device, dtype or initial_weight.dtype)
            shard.copy_rows(self.weight.detach(), initial_weight.detach(), first_row=0)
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
        sparse: bool = False,
        group: Group = None,
        replicated_ids: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Keep a copy of this rank's rows of the full table `weight`, by default in its dtype and device."""
        if weight.dim() != 2:
            raise ValueError(f"weight must be 2-D, [rows, width], but has shape {tuple(weight.shape)}")
        rows, width = weight.shape
        return cls(
            rows,
            width,
            padding_idx,
            max_norm,
            norm_type,
            sparse=sparse,
            group=group,
            replicated_ids=replicated_ids,
            initial_weight=weight,
            freeze=freeze,
            device=device,
            dtype=dtype,
        )

    def reset_parameters(self) -> None:
        draw_shard(self.weight, self.shards["weight"], self.init_method)
        if self.local_padding_idx is not None:
            self.weight.detach()[self.local_padding_idx] = 0

    def forward(self, ids: Tensor) -> Tensor:
        exchanges_ids = not self.replicated_ids and group_size(self.group) > 1
        if not exchanges_ids and not self.sparse:
            return self._masked_forward(ids)
        run = self._exchanging_forward if exchanges_ids else self._sparse_forward
        # The sizes of their tensors depend on the ids' values, so these two cannot be part of a graph.
        return torch.compiler.disable(run)(ids) if torch.compiler.is_compiling() else run(ids)

    def _check_data_parallel(self) -> None:
        """Refuse a `DistributedDataParallel` around this forward pass that would mishandle the table."""
        wrapper = DistributedDataParallel._get_active_ddp_module()
        if wrapper is None or not any(parameter is self.weight for parameter in wrapper._module_parameters):
            return
        ours = set() if self.group is None else set(dist.get_process_group_ranks(self.group))
        if len(ours.intersection(dist.get_process_group_ranks(wrapper.process_group))) > 1:
            raise ValueError(
                "DistributedDataParallel over the ranks that shard this embedding takes its shards for "
                "copies, and overwrites them; wrap only the rest of the model"
            )
        if self.sparse and self.weight.requires_grad:
            raise ValueError(
                "DistributedDataParallel takes sparse gradients only from torch's own embeddings; use "
                "sparse=False, or shard the table over those ranks with replicated_ids=False, unwrapped"
            )

    def _exchanging_forward(self, ids: Tensor) -> Tensor:
        self._check_data_parallel()
        return look_up_at_owners(ids, self.shards["weight"], self._own_rows)

    def _sparse_forward(self, ids: Tensor) -> Tensor:
        """Other ranks' ids are left out. As row 0 they would enter the gradient, and SparseAdam move it."""
        self._check_data_parallel()
        require_indices(ids, self.num_embeddings, "token id")
        flat, shape = ids.flatten(), (*ids.shape, self.embedding_dim)
        if group_size(self.group) == 1:
            return self._own_rows(flat).view(shape)
        (places,) = ((flat >= self.rows.start) & (flat < self.rows.stop)).nonzero(as_tuple=True)
        rows = self._own_rows(flat[places])
        partial = rows.new_zeros(len(flat), self.embedding_dim).index_copy(0, places, rows)
        return reduce_from_group(partial.view(shape), self.group)

    def _masked_forward(self, ids: Tensor) -> Tensor:
        """Other ranks' ids are looked up as row 0 and then zeroed, so that no size depends on the ids."""
        require_indices(ids, self.num_embeddings, "token id")
        if len(self.rows) == self.num_embeddings and self.max_norm is None:
            return reduce_from_group(self._look_up(ids), self.group)
        local = ids - self.rows.start
        foreign = (local < 0) | (local >= len(self.rows))
        local = local.masked_fill(foreign, 0)
        if self.max_norm is not None and len(self.rows):
            self._renormalize(local.flatten(), foreign.flatten(), self.max_norm)
        return reduce_from_group(self._look_up(local).masked_fill(foreign.unsqueeze(-1), 0), self.group)

    def _own_rows(self, ids: Tensor) -> Tensor:
        """For a vector of ids that all belong to this rank."""
        local = ids - self.rows.start
        if self.max_norm is not None:
            torch.embedding_renorm_(self.weight.detach(), local, self.max_norm, self.norm_type)
        return self._look_up(local)

    def _look_up(self, local: Tensor) -> Tensor:
        dtype = self.output_dtype or self.weight.dtype
        if not len(self.rows) and local.numel():  # a rank with no rows has no row 0 for other ranks' ids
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
        if self.sparse:
            given += ", sparse=True"
        if not self.replicated_ids:
            given += ", replicated_ids=False"
        return f"{self.num_embeddings}, {self.embedding_dim}{given}, {self.shards['weight']}"
