"""What GPT and BERT have in common: embeddings, blocks and a head, in a sequence that a pipeline can cut."""

from contextlib import nullcontext
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from torch.utils.checkpoint import checkpoint

from megapos.data.batch import Batch
from megapos.layers.architecture import Architecture
from megapos.layers.attention import LayerCache, Sequences, document_block_mask, rotation_factors
from megapos.layers.block import Block, hidden_norm
from megapos.layers.dropout import keyed_dropout, keys_at, token_keys
from megapos.layers.embedding import VocabParallelEmbedding
from megapos.layers.head import VocabParallelHead
from megapos.layers.init import init_method_normal, seeded
from megapos.layers.masks import extended_attention_mask, position_ids
from megapos.layers.sinusoid import SinePositionalEmbedding
from megapos.parallel.collectives import from_first_rank, gather_from_group, split_over_group
from megapos.parallel.grid import Group, group_rank, group_size
from megapos.parallel.shard import GroupModule


class Embeddings(nn.Module):
    """The sum of the token, position and token-type embeddings. Only the tokens' table is sharded."""

    def __init__(self, shape: Architecture, group: Group) -> None:
        super().__init__()
        init = init_method_normal(shape.init_std)
        self.tokens = VocabParallelEmbedding(
            shape.vocab_size, shape.hidden, group=group, init_method=init_method_normal(shape.embedding_std)
        )
        self.positions: nn.Module | None = None
        if shape.position == "learned":
            self.positions = VocabParallelEmbedding(shape.max_positions, shape.hidden, init_method=init)
        elif shape.position == "sinusoid":
            self.positions = SinePositionalEmbedding(
                shape.max_positions,
                shape.hidden,
                group=group,
                base=shape.position_base,
                amplitude=shape.sinusoid_amplitude,
            )
        self.types = None
        if shape.token_types:
            self.types = VocabParallelEmbedding(shape.token_types, shape.hidden, init_method=init)
        self.norm = hidden_norm(shape) if shape.post_norm else nn.Identity()

    def forward(self, input_ids: Tensor, positions: Tensor, token_type_ids: Tensor | None) -> Tensor:
        x = self.tokens(input_ids)
        if self.positions is not None:
            x = x + self.positions(positions)
        if self.types is not None:
            x = x + self.types(input_ids.new_zeros(1) if token_type_ids is None else token_type_ids)
        elif token_type_ids is not None:
            raise ValueError("token_type_ids were given, but the model has token_types=0")
        return self.norm(x)


class Transformer(GroupModule):
    """The body of `GPT` and `BERT`. Inputs and outputs are batch-first and replicated over `group`.

    Args:
        sequence_parallel: between the linear layers, keep only a slice of the tokens on each rank.
        recompute: keep only each block's input, and run the block again in the backward pass.
    """

    kind: ClassVar[str]
    last_stage_only: ClassVar[tuple[str, ...]] = ("norm", "head")

    def __init__(
        self,
        architecture: Architecture,
        *,
        group: Group = None,
        sequence_parallel: bool = False,
        recompute: bool = False,
    ) -> None:
        super().__init__(group)
        if architecture.kind != self.kind:
            raise ValueError(f"{type(self).__name__} needs kind={self.kind!r}, not {architecture.kind!r}")
        shape = self.architecture = architecture.completed()
        shape.check_tensor_size(group_size(group))
        self.sequence_group = group if sequence_parallel else None
        self.recompute = recompute
        self.is_first_stage = self.is_last_stage = True

        self.embeddings = Embeddings(shape, group)
        self.rotary = None
        if shape.position == "rotary":
            self.rotary = SinePositionalEmbedding(
                shape.max_positions, shape.head_dim, group=group, base=shape.position_base
            )
        self.blocks = nn.ModuleDict(
            {str(i): Block(shape, group, sequence_parallel) for i in range(shape.layers)}
        )
        self.norm = nn.Identity() if shape.post_norm else hidden_norm(shape, self.sequence_group)
        self.head = VocabParallelHead(
            shape.vocab_size,
            shape.hidden,
            bias=shape.bias and self.kind == "bert",
            group=group,
            tied_to=self.embeddings.tokens if shape.tied else None,
            init_method=init_method_normal(0.0 if shape.zero_init else shape.init_std),
        )

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        target: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """The full logits, `[batch, length, vocab_size]`, or the mean loss if there is a `target`.

        `target[b, t]` is what position t should predict, or -100. The options are those of `hidden_states`.
        """
        return self.predict(self.hidden_states(input_ids, attention_mask, **options), target)

    def predict(self, hidden: Tensor, target: Tensor | None = None, reduction: str = "mean") -> Tensor:
        """The logits of hidden states, or their loss."""
        return self.head(hidden, target, reduction=reduction)

    def batch_loss(self, batch: Batch, seed: int = 0, stream: Tensor | None = None) -> Tensor:
        """The loss summed over a batch's targets. A stage before the last returns the next one's `stream`."""
        hidden = self.hidden_states(
            batch.tokens,
            document_ids=batch.document_ids,
            seed=seed,
            first_sample=batch.first_sample,
            stream=stream,
        )
        if not self.is_last_stage:
            return hidden
        hidden, target = hidden.flatten(0, 1), batch.targets.flatten()
        if batch.selected is not None:
            hidden, target = hidden.index_select(0, batch.selected), target[batch.selected]
        return self.predict(hidden, target, "sum")

    def hidden_states(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        token_type_ids: Tensor | None = None,
        document_ids: Tensor | None = None,
        cache: list[LayerCache] | None = None,
        seed: int | None = None,
        first_sample: int = 0,
        stream: Tensor | None = None,
    ) -> Tensor:
        """The last layer's output, `[batch, length, hidden]`, for `[batch, length]` ids.

        Args:
            attention_mask: 1 for a real token and 0 for padding, on either side. It covers the cache too.
            document_ids: attention and positions restart where this changes.
            cache: from `new_cache()`. It is extended, so the next call needs only the new tokens.
            seed, first_sample: dropout depends on the seed and on the number of each sample alone. Without
                a seed, one is drawn from torch's generator on the group's first rank.
            stream: the previous pipeline stage's output.
        """
        shape, cached = self.architecture, cache[0].length if cache else 0
        if input_ids.dim() != 2 or not input_ids.numel():
            raise ValueError(f"input_ids must be [batch, length], but has shape {tuple(input_ids.shape)}")
        batch, length = input_ids.shape
        if attention_mask is None and document_ids is None:
            if cached + length > shape.max_positions:
                raise ValueError(f"{cached + length} tokens are beyond the {shape.max_positions} positions")
            positions = torch.arange(cached, cached + length, device=input_ids.device).unsqueeze(0)
        else:
            positions = position_ids(input_ids, mask=attention_mask, document_ids=document_ids, offset=cached)
        sequences = Sequences(
            batch,
            length,
            causal=self.kind == "gpt" and length > 1,
            mask=self._mask(input_ids, attention_mask, document_ids, cached),
            rotation=None if self.rotary is None else rotation_factors(self.rotary(positions)),
        )

        keys = None
        if self.training and (shape.dropout or shape.attention_dropout) and seed is None:
            seed = int(from_first_rank(torch.randint(2**62, (), device="cpu"), self.group))
        if self.training and shape.dropout and seed is not None:
            keys = self._own_tokens(token_keys(seed, first_sample, batch, length, input_ids.device))
        # Dropout's places are the embeddings, as -1, and the two branches of each block.
        placed = keys_at(keys, [-1, *(2 * int(name) + branch for name in self.blocks for branch in (0, 1))])

        if stream is None:
            stream = self._own_tokens(self.embeddings(input_ids, positions, token_type_ids).flatten(0, 1))
            stream = keyed_dropout(stream, placed[-1], shape.dropout)
        for name, block in self.blocks.items():
            index = int(name)
            arguments = stream, sequences, (placed[2 * index], placed[2 * index + 1])
            # The attention kernel draws from the device's generator, which must differ between ranks.
            draw = input_ids.device, seed, first_sample, index, group_rank(self.group)
            with seeded(*draw) if self.training and shape.attention_dropout else nullcontext():
                if self.recompute and cache is None and torch.is_grad_enabled():
                    stream = checkpoint(block, *arguments, use_reentrant=False)
                else:
                    stream = block(*arguments, cache[index] if cache else None)
        if not self.is_last_stage:
            return stream
        stream = gather_from_group(self.norm(stream), self.sequence_group, 0)
        return stream[: batch * length].view(batch, length, -1)

    def _own_tokens(self, flat: Tensor) -> Tensor:
        """Under sequence parallelism, this rank's equal share of the rows."""
        if padding := -len(flat) % group_size(self.sequence_group):
            flat = F.pad(flat, (0, 0) * (flat.dim() - 1) + (0, padding))
        return split_over_group(flat, self.sequence_group, 0)

    def _mask(
        self, input_ids: Tensor, padding: Tensor | None, document_ids: Tensor | None, cached: int
    ) -> Tensor | BlockMask | None:
        causal, length = self.kind == "gpt", input_ids.shape[1]
        if padding is None and document_ids is None:
            if not cached or length == 1:
                return None
            padding = input_ids.new_ones((1, cached + length), dtype=torch.bool)
        elif padding is None and document_ids is not None and not cached and self._can_flex(input_ids):
            return document_block_mask(document_ids, causal)
        elif padding is not None and padding.shape[-1] != cached + length:
            raise ValueError(f"attention_mask must cover {cached} cached and {length} new tokens")
        return extended_attention_mask(padding, causal=causal, query_length=length, document_ids=document_ids)

    def _can_flex(self, input_ids: Tensor) -> bool:
        """FlexAttention has no backward pass on the CPU, no dropout and no heads narrower than 16."""
        dropout = self.training and self.architecture.attention_dropout
        return input_ids.is_cuda and not dropout and self.architecture.head_dim >= 16

    def new_cache(self) -> list[LayerCache]:
        return [LayerCache() for _ in range(self.architecture.layers)]

    def keep_stage(self, layers: range, first: bool, last: bool) -> None:
        """Drop whatever belongs to another pipeline stage. What stays keeps its name."""
        self.is_first_stage, self.is_last_stage = first, last
        self.blocks = nn.ModuleDict({str(index): self.blocks[str(index)] for index in layers})
        for name in (() if first else ("embeddings",)) + (() if last else self.last_stage_only):
            delattr(self, name)
