"""The projection from hidden states to a sharded vocabulary."""

from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from megapos.layers.cross_entropy import CrossEntropy
from megapos.layers.embedding import VocabParallelEmbedding
from megapos.layers.fused_loss import fused_loss
from megapos.layers.init import DEFAULT_INIT, InitMethod, draw_shard
from megapos.layers.linear import to_compute_dtype
from megapos.parallel.collectives import copy_to_group
from megapos.parallel.grid import Group, group_size
from megapos.parallel.shard import GroupModule, Shard


def _check_placement(table: Tensor, device: Device, dtype: torch.dtype | None) -> None:
    """The meta device suits any table, since `skip_init` builds the head there first."""
    wanted = torch.empty(0, device=table.device if device is None else device, dtype=dtype or table.dtype)
    if wanted.dtype != table.dtype or not (wanted.is_meta or wanted.device == table.device):
        raise ValueError(
            f"a head of {wanted.dtype} on {wanted.device} cannot be tied to an embedding of {table.dtype} on "
            f"{table.device}; leave out the head's device and dtype"
        )


class VocabParallelHead(GroupModule):
    """A language-model head with its rows split over `group`, and its loss.

    `head(hidden)` all-gathers the full logits, `[..., vocab_size]`. `head(hidden, target)` returns their
    cross entropy in fp32 and never holds more than a chunk of this rank's logits. `hidden`, `target` and
    the result are replicated. The backward pass all-reduces the gradient of `hidden`.

    `tied_to` shares an embedding's weight, and so its group, device and dtype. The two stay one parameter
    through copies, casts, meta-device builds and reloads. `compiled` runs the loss's pass over the logits
    through `torch.compile`.

    >>> embedding = VocabParallelEmbedding(7, 4)
    >>> head = VocabParallelHead(7, 4, tied_to=embedding)
    >>> head(torch.zeros(2, 4), torch.tensor([3, -100])).detach()
    tensor(1.9459)
    """

    tied_to: VocabParallelEmbedding | None
    weight: nn.Parameter

    def __init__(
        self,
        vocab_size: int,
        hidden_size: int,
        bias: bool = False,
        *,
        group: Group = None,
        tied_to: VocabParallelEmbedding | None = None,
        init_method: InitMethod = DEFAULT_INIT,
        compiled: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(tied_to.group if group is None and tied_to is not None else group)
        self.vocab_size, self.hidden_size = vocab_size, hidden_size
        self.init_method, self.compiled = init_method, compiled
        self.__dict__["tied_to"] = tied_to  # not a submodule: it belongs to the model that owns both
        shard = Shard((vocab_size, hidden_size), self.group)
        if tied_to is None:
            self.weight = self.new_shard("weight", shard, device, dtype)
        else:
            theirs = tied_to.shards["weight"]
            if (theirs.shape, theirs.rank, theirs.size) != (shard.shape, shard.rank, shard.size):
                raise ValueError(
                    f"a head of {shard.shape} on {group_size(self.group)} ranks cannot be tied to an "
                    f"embedding of {theirs.shape} on {theirs.size}; give both the same sizes and group"
                )
            _check_placement(tied_to.weight, device, dtype)
            self.shards["weight"] = shard
            self._tie()
            for module in (self, tied_to):  # `assign=True` replaces each one's parameter
                module.register_load_state_dict_post_hook(self._tie)
        device, dtype = self.weight.device if device is None else device, self.weight.dtype
        self.bias = self.new_shard("bias", Shard((vocab_size,), self.group), device, dtype) if bias else None
        self.reset_parameters()

    def _tie(self, *_: object) -> None:
        if self.tied_to is not None:
            self.weight = self.tied_to.weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Leaving the meta device makes a new parameter. Whichever module goes second converts it in place.
        self._tie()
        super()._apply(fn, recurse)
        if self.tied_to is not None:
            self.tied_to.weight = self.weight
        return self

    def to_empty(self, *, device: Device, recurse: bool = True) -> Self:
        """A tied weight that has values keeps them, or `skip_init` of the head would wipe the embedding."""
        if self.tied_to is None or self.tied_to.weight.is_meta:
            return super().to_empty(device=device, recurse=recurse)
        table = self.tied_to.weight
        return self._apply(lambda t: t.to(device) if t is table else torch.empty_like(t, device=device))

    def reset_parameters(self) -> None:
        if self.tied_to is None:
            draw_shard(self.weight, self.shards["weight"], self.init_method)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self,
        hidden: Tensor,
        target: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> Tensor:
        hidden = copy_to_group(to_compute_dtype(hidden), self.group)
        if target is None:
            return self.shards["weight"].gather(F.linear(hidden, self.weight, self.bias), -1)
        loss = CrossEntropy(self.vocab_size, self.group, ignore_index, label_smoothing, reduction)
        loss.check(hidden, target)
        # Tracing would unroll the chunks and give each a buffer of its own.
        run = torch.compiler.disable(fused_loss) if torch.compiler.is_compiling() else fused_loss
        return run(hidden, self.weight, self.bias, target, loss, self.compiled)

    def extra_repr(self) -> str:
        return (
            f"{self.vocab_size}, {self.hidden_size}, bias={self.bias is not None}, "
            f"tied={self.tied_to is not None}, {self.shards['weight']}"
        )
