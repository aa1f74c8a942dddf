"""What GPT and BERT have in common: embeddings, blocks and a head, in a sequence that a pipeline can cut."""

from contextlib import nullcontext
from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megapos.data.batch import IGNORE, Batch
from megapos.layers.architecture import Architecture
from megapos.layers.attention import LayerCache, Sequences
from megapos.layers.block import Block, hidden_norm
from megapos.layers.dropout import next_pass, seeded_dropout, seeds_at, seeds_of, token_seeds
from megapos.layers.head import VocabParallelHead
from megapos.layers.init import init_method_normal, seeded
from megapos.layers.kernels import filler_rows
from megapos.layers.named_draws import draws_by_name
from megapos.layers.parts import PART_NAMES, Parts, all_tokens, build_part, own_tokens
from megapos.layers.rotary import RotaryEmbedding
from megapos.models.contract import loss_from_logits
from megapos.models.embeddings import Embeddings
from megapos.models.inputs import Inputs
from megapos.models.loss import Loss, collecting
from megapos.parallel.collectives import from_first_rank
from megapos.parallel.grid import Group, group_rank, group_size
from megapos.parallel.shard import GroupModule


class Transformer(GroupModule):
    """The body of `GPT`, `BERT` and `Classifier`. Inputs and outputs are batch-first and replicated.

    Args:
        sequence_parallel: between the linear layers, keep only a slice of the tokens on each rank.
        recompute: keep only each block's input, and run the block again in the backward pass. This is
            activation checkpointing.
        parts: your own classes for `attention`, `mlp` or `norm`; see `megapos.layers.parts`.
    """

    kind: ClassVar[str]
    output_modules: ClassVar[tuple[str, ...]] = ("norm", "head")

    @draws_by_name
    def __init__(
        self,
        architecture: Architecture,
        *,
        group: Group = None,
        sequence_parallel: bool = False,
        recompute: bool = False,
        parts: Parts | None = None,
    ) -> None:
        super().__init__(group)
        self._check_architecture(architecture)
        if unknown := set(parts or ()).difference(PART_NAMES):
            raise ValueError(f"there is no part {unknown.pop()!r}; the parts are {', '.join(PART_NAMES)}")
        architecture = self.architecture = architecture.completed()
        architecture.check_tensor_size(group_size(group))
        self.sequence_group = group if sequence_parallel else None
        self.recompute, self.own_parts = recompute, frozenset(parts or ())
        self.is_first_stage = self.is_last_stage = True

        self.embeddings = Embeddings(architecture, group)
        self.rotary = self.window_rotary = None
        if architecture.position == "rotary":
            self.rotary = RotaryEmbedding(architecture)
            self.window_rotary = RotaryEmbedding(architecture, architecture.window_position_base)
        self.blocks = nn.ModuleDict(
            {
                str(i): Block(architecture, group, sequence_parallel, parts, i)
                for i in range(architecture.layers)
            }
        )
        self.norm: nn.Module
        if architecture.post_norm:
            self.norm = nn.Identity()
        elif parts and "norm" in parts:
            self.norm = build_part(parts, "norm", "norm", architecture, group, architecture.layers)
        else:
            self.norm = hidden_norm(architecture, self.sequence_group)
        self._add_head()

    def _check_architecture(self, architecture: Architecture) -> None:
        name = type(self).__name__
        if architecture.kind != self.kind:
            raise ValueError(f"{name} needs kind={self.kind!r}, not {architecture.kind!r}")
        if architecture.labels:
            raise ValueError(f"{name} predicts tokens, and not labels; build on megapos.Classifier instead")

    def _add_head(self) -> None:
        architecture = self.architecture
        self.head = VocabParallelHead(
            architecture.vocab_size,
            architecture.hidden,
            bias=architecture.has_head_bias,
            group=self.group,
            tied_to=self.embeddings.tokens if architecture.tied else None,
            init_method=init_method_normal(0.0 if architecture.zero_init else architecture.init_std),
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

    def loss(self, batch: Batch) -> Loss:
        """The cross entropy of a batch's targets, with what modules gave to `add_to_loss`.

        The head computes it without ever holding the full logits. A `forward` that is overridden or has
        hooks is called instead, for its logits.
        """
        with collecting() as additions:
            loss = self._loss_from_forward(batch) if self.has_own_forward else self.run_stage(batch, None)
        assert isinstance(loss, Loss), "only the whole model has a loss"
        return additions.added_to(loss)

    def _loss_from_forward(self, batch: Batch) -> Tensor | Loss:
        return loss_from_logits(self, batch)

    @property
    def has_own_forward(self) -> bool:
        stock = next(base for base in type(self).__mro__ if base.__module__.startswith("megapos.models."))
        is_overridden = getattr(self.forward, "__func__", None) is not cast(Transformer, stock).forward
        return is_overridden or bool(self._forward_hooks or self._forward_pre_hooks)

    def run_stage(self, batch: Batch, stream: Tensor | None) -> Tensor | Loss:
        """A pipeline stage's part of `loss`, or with no pipeline all of it.

        A stage before the last returns the next one's `stream`.
        """
        given: dict[str, Any] = {"document_ids": batch.document_ids, "stream": stream}
        given["token_type_ids"] = batch.token_type_ids
        hidden = self.hidden_states(batch.tokens, **{k: v for k, v in given.items() if v is not None})
        if not self.is_last_stage:
            return hidden
        hidden, target = hidden.flatten(0, 1), batch.targets.flatten()
        if batch.selected is not None:
            hidden, target = hidden.index_select(0, batch.selected), target[batch.selected]
        return Loss(self.predict(hidden, target, "sum"), (target != IGNORE).sum())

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
        end_to_end: bool = False,
        only: Tensor | None = None,
        stream: Tensor | None = None,
    ) -> Tensor:
        """The last layer's output, `[batch, length, hidden]`, for `[batch, length]` ids.

        Args:
            attention_mask: 1 for a real token and 0 for padding, on either side. It covers the cache too.
            document_ids: attention and positions restart where this changes.
            cache: from `new_cache()`. It is extended, so the next call needs only the new tokens.
            seed, first_sample: dropout depends on the seed and on the number of each sample alone. Without
                a seed they are the trainer's, or else one is drawn on the group's first rank.
            end_to_end: the samples are not the rows, but the documents of one row, numbered from 0.
            only: the flat indices of the tokens that are needed. The result is then `[1, those, hidden]`.
            stream: the previous pipeline stage's output.
        """
        architecture, cached = self.architecture, cache[0].length if cache else 0
        inputs = Inputs(architecture, input_ids, attention_mask, document_ids, cached, self.training)
        (batch, length), positions = input_ids.shape, inputs.positions()
        windows = {architecture.window_of(int(name)) for name in self.blocks}
        sequences = {window: self._sequences(inputs, positions, window) for window in sorted(windows)}

        seed, first_sample = self._dropout_key(seed, first_sample)
        seeds = None
        if self.training and architecture.dropout and seed is not None:
            if end_to_end and document_ids is not None:
                seeds = seeds_of(seed, first_sample + document_ids, positions)
            else:
                seeds = token_seeds(seed, first_sample, batch, length, input_ids.device)
            seeds = own_tokens(seeds, self.sequence_group)
        # Dropout's places are the embeddings, as -1, and the two branches of each block.
        placed = seeds_at(seeds, [-1, *(2 * int(name) + branch for name in self.blocks for branch in (0, 1))])

        if stream is None:
            embedded = self.embeddings(input_ids, positions, token_type_ids).flatten(0, 1)
            stream = seeded_dropout(
                own_tokens(embedded, self.sequence_group), placed[-1], architecture.dropout
            )
        are_plain = len(self.blocks) > 0 and all(getattr(b, "is_plain", False) for b in self.blocks.values())
        # Compiled blocks share their graphs, and a last one that differs would double their number.
        are_compiled = any("forward" in vars(block) for block in self.blocks.values())
        selects_early = only is not None and are_plain and self.is_last_stage and not are_compiled
        if filler := filler_rows(stream) if end_to_end and are_plain else 0:
            stream = F.pad(stream, (0, 0, 0, filler))
            placed = {place: x if x is None else F.pad(x, (0, filler)) for place, x in placed.items()}
        for number, (name, block) in enumerate(self.blocks.items(), 1):
            index = int(name)
            dropout_seeds = placed[2 * index], placed[2 * index + 1]
            arguments = stream, sequences[architecture.window_of(index)], dropout_seeds
            selection: dict[str, Any] = {"only": only} if selects_early and number == len(self.blocks) else {}
            # The attention kernel draws from the device's generator, which should differ between ranks. But a
            # user's module may draw too, for replicated activations, and those must stay equal.
            draw = (
                input_ids.device,
                seed,
                first_sample,
                index,
                group_rank(self.group) if getattr(block, "is_stock", False) else 0,
            )
            with seeded(*draw) if self.training and architecture.attention_dropout else nullcontext():
                if self.recompute and cache is None and torch.is_grad_enabled():
                    stream = checkpoint(block, *arguments, use_reentrant=False, **selection)
                else:
                    stream = block(*arguments, cache[index] if cache else None, **selection)
        if selects_early:
            return self.norm(stream).unsqueeze(0)
        stream = stream[:-filler] if filler else stream
        if not self.is_last_stage:
            return stream
        rows = Sequences(batch, length, inputs.causal)
        if "norm" in self.own_parts:
            hidden = self.norm(all_tokens(stream, rows, self.sequence_group))
        else:
            hidden = all_tokens(self.norm(stream), rows, self.sequence_group)
        return hidden if only is None else hidden.flatten(0, 1).index_select(0, only).unsqueeze(0)

    def _sequences(self, inputs: Inputs, positions: Tensor, window: int) -> Sequences:
        rotary = self.window_rotary if window else self.rotary
        return inputs.sequences(window, None if rotary is None else rotary(positions))

    def _dropout_key(self, seed: int | None, first_sample: int) -> tuple[int | None, int]:
        """The two arguments as they are, unless dropout needs a seed and has none."""
        has_dropout = self.training and (self.architecture.dropout or self.architecture.attention_dropout)
        if seed is not None or not has_dropout:
            return seed, first_sample
        return next_pass() or (self._random_seed(), first_sample)

    def _random_seed(self) -> int:
        return int(from_first_rank(torch.randint(2**62, (), device="cpu"), self.group))

    def new_cache(self) -> list[LayerCache]:
        if self.own_parts:
            raise ValueError("a model with parts of your own has no cache, since a part may mix tokens")
        return [LayerCache() for _ in range(self.architecture.layers)]

    def keep_stage(self, layers: range, first: bool, last: bool) -> None:
        """Drop whatever belongs to another pipeline stage. What a subclass has added stays on every stage."""
        if self.has_own_forward:
            raise ValueError(
                f"a pipeline cannot call the forward of {type(self).__name__}, or its hooks; "
                "use parallel.pipeline=1"
            )
        self.is_first_stage, self.is_last_stage = first, last
        self.blocks = nn.ModuleDict({str(index): self.blocks[str(index)] for index in layers})
        if not first:
            del self.embeddings
        if not last:
            for name in self.output_modules:
                delattr(self, name)
