"""Sums gradients in fp32: over micro-batches, over the data ranks, and over the copies of a parameter.

A bucket is sent while the backward pass goes on, as soon as its parameters have their gradients and all
buckets before it are sent. The order is fixed, and the end of the pass sends whatever is left, with zeros for
parameters that were not used. So all ranks send the same messages, whichever parameters each one used.

Under ZeRO 0 and 1 only a step's last backward pass sends. Under 2 and 3 every pass does, and a rank then
keeps just its share. docs/engine.md says why DeepSpeed's own reduction is not used.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.profiler import record_function

from megapos.layers.accumulation import add_to

from ..settings.config import Config
from .buckets import Bucket, Piece


class Gradients:
    """Takes each gradient from autograd as it arrives. Every backward pass must lie between `begin_pass`
    and `end_pass`, and `finish` ends a step.

    Attributes:
        sends_when_ready: off where the caller says when each bucket goes, by calling `send`.
        partial: the replicated parameters of whose gradient each tensor rank computes only a part.
    """

    def __init__(self, buckets: Sequence[Bucket], parameters: Mapping[Piece, nn.Parameter], config: Config):
        self.buckets = [bucket for bucket in reversed(buckets) if bucket.kind.trains]
        self.sends_when_ready = True
        self.partial: set[Piece] = set()
        self._keeps_share, self._micro_batches = config.parallel.zero_level >= 2, config.micro_batches
        self._passes = 0
        self._task: int | None = None  # autograd's number for the backward pass that is running
        self._awaited: dict[Bucket, set[Piece]] = {}  # the buckets that this pass has yet to send, in order
        self._sent: set[Bucket] = set()
        self._travelling: list[tuple[Bucket, dist.Work | None]] = []
        self._nodes = []  # autograd forgets a node's hooks once nothing refers to the node
        for piece in (piece for bucket in self.buckets for piece in bucket.pieces):
            parameter = parameters[piece]
            parameter.gradient_sum = partial(self._sum_of, piece)  # type: ignore[attr-defined]
            # The node runs after the parameter's last use, also if the layers added to the sum themselves.
            self._nodes.append(torch.autograd.graph.get_gradient_edge(parameter).node)
            self._nodes[-1].register_hook(partial(self._arrive, piece, parameter))

    def close(self) -> None:
        """The hooks refer back to this object through autograd, in a cycle that Python cannot collect."""
        self._nodes.clear()

    def begin_pass(self) -> None:
        self._passes += 1
        self._task = torch._C._current_graph_task_id()
        if self._keeps_share or self._passes == self._micro_batches:
            self._awaited = {bucket: set(bucket.pieces) for bucket in self.buckets}

    def send(self, buckets: Iterable[Bucket]) -> None:
        for bucket in (bucket for bucket in buckets if bucket in self._awaited):
            is_same_block = all(other.kind.block == bucket.kind.block for other, _ in self._travelling)
            if self._keeps_share and (bucket.kind.block is None or not is_same_block):
                self._receive()  # one block's gradient travels while the next is computed, and no more
            del self._awaited[bucket]
            self._sent.add(bucket)
            self._travelling.append((bucket, bucket.start_sum()))

    def end_pass(self) -> None:
        with record_function("reduction"):
            self.send(list(self._awaited))
            self._receive()
        self._sent.clear()
        self._task = None

    def finish(self) -> dict[Bucket, Tensor]:
        """Hand over the step's gradient: of each bucket, the part that this rank keeps."""
        sums = {}
        for bucket in self.buckets:
            assert bucket.summed is not None, "a step ended before its last backward pass"
            sums[bucket], bucket.summed = bucket.summed, None
            # A whole gradient must enter the sum over the tensor ranks once, so the others give zeros.
            if bucket.kind.on_every_tensor_rank and bucket.grid.tensor.rank() > 0:
                whole = [p.in_kept(sums[bucket]) for p in bucket.pieces if p not in self.partial]
                if whole:
                    torch._foreach_zero_(whole)
            for group in bucket.copy_groups:
                dist.all_reduce(sums[bucket], group=group)
        self._passes = 0
        return sums

    def _sum_of(self, piece: Piece) -> Tensor | None:
        if self._task is None:  # the model is taking a gradient of its own
            return None
        if piece.bucket in self._sent:
            raise ValueError(
                f"{piece.description.name} got more gradient after its sum had been sent to the other ranks; "
                "if the model uses torch.utils.checkpoint, give it use_reentrant=False"
            )
        return piece.in_whole(piece.bucket.open_gradient())

    def _arrive(self, piece: Piece, parameter: nn.Parameter, *_: object) -> None:
        if parameter.grad is not None and (total := self._sum_of(piece)) is not None:
            add_to(total, parameter.grad)
            parameter.grad = None
        # Reentrant checkpointing runs inner backward passes, of which several may reach one parameter.
        if piece.bucket in self._awaited and torch._C._current_graph_task_id() == self._task:
            self._awaited[piece.bucket].discard(piece)
            while self.sends_when_ready and self._awaited:
                bucket, missing = next(iter(self._awaited.items()))
                if missing:
                    break
                self.send([bucket])

    def _receive(self) -> None:
        """On a GPU this makes the stream wait, not the host."""
        for bucket, work in self._travelling:
            if work is not None:
                work.wait()
            bucket.keep_sum()
        self._travelling.clear()
