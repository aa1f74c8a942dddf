"""ZeRO-3: gathers a block's weights just before it runs, and frees them again afterwards.

The blocks take turns in their own order, forward and then backward, and the next one's weights travel while
this one computes. A rank that skips a block still takes that turn, so all ranks send the same messages.

All other weights are *resident*: they are whole for the length of a micro-batch. So are those of a block that
cannot take turns, because it runs twice or out of order, or because its weights are used outside it. A trial
pass on weights of zero, which needs no gathering, finds those blocks before the first step.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .buckets import Bucket, Piece
from .gradients import Gradients
from .hooks import on_backward

# What may be asked of a parameter whose values are not there. `__get__` reads attributes such as `shape`.
HARMLESS = {"__get__", "__set__", "size", "dim", "numel", "element_size", "is_floating_point", "__len__"}
VIEWS = [getattr(Tensor, name).__get__ for name in ("data", "T", "mT", "H", "mH", "real")]


@functools.cache
def _absent(cls: type[nn.Parameter]) -> type[nn.Parameter]:
    """The class that a parameter has while it has no memory, since reading it would crash the process."""

    def intercept(absent: type, function: Any, types: Any, arguments: tuple = (), options: Any = None) -> Any:
        if function.__name__ not in HARMLESS or function in VIEWS:
            for leaf in tree_leaves((arguments, options)):
                if isinstance(leaf, absent):
                    leaf.on_absent_use()  # type: ignore[attr-defined]
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **(options or {}))

    return type(f"Absent{cls.__name__}", (cls,), {"__torch_function__": classmethod(intercept)})


class _Turn:
    """Buckets that are gathered and freed together."""

    def __init__(self, name: str, buckets: list[Bucket], parameters: Mapping[Piece, nn.Parameter]) -> None:
        self.name, self.buckets = name, buckets
        self._classes = {parameters[p]: type(parameters[p]) for bucket in buckets for p in bucket.pieces}
        self._travelling: list[dist.Work] = []

    def start(self) -> None:
        self._travelling = [bucket.start_gather() for bucket in self.buckets]

    def wait(self) -> None:
        while self._travelling:
            self._travelling.pop().wait()
        for parameter, cls in self._classes.items():
            parameter.__class__ = cls

    def fill_with_zeros(self) -> None:
        for bucket in self.buckets:
            bucket.allocate()
            bucket.weights.zero_()
        self.wait()

    def release(self) -> None:
        self.wait()
        for bucket in self.buckets:
            bucket.release()
        for parameter, cls in self._classes.items():
            parameter.__class__ = _absent(cls)


class Gatherer:
    """Call `try_out` first. Then wrap each forward pass in `forward_pass`, and frame each backward pass."""

    def __init__(
        self,
        blocks: Mapping[str, nn.Module],
        buckets: Sequence[Bucket],
        parameters: Mapping[Piece, nn.Parameter],
        gradients: Gradients,
    ) -> None:
        def turn(name: str, block: int | None) -> _Turn:
            return _Turn(name, [bucket for bucket in buckets if bucket.kind.block == block], parameters)

        self._gradients = gradients
        self._resident = [turn("the model", None)]
        self._turns: list[_Turn] = []
        self._now = -1  # the index of the turn that is running
        self._going_back = False
        self._irregular: set[str] | None = None  # blocks that cannot take turns, while the trial pass runs
        for index, (name, block) in enumerate(blocks.items()):
            if (own := turn(name, index)).buckets:
                self._turns.append(own)
                block.register_forward_pre_hook(functools.partial(self._enter, own), prepend=True)
                block.register_forward_hook(functools.partial(self._leave, own))
        for own in self._resident + self._turns:
            for piece in (piece for bucket in own.buckets for piece in bucket.pieces):
                handle = functools.partial(self._use_out_of_turn, own, piece.description.name)
                parameters[piece].on_absent_use = handle  # type: ignore[attr-defined]
            own.release()

    def try_out(self, forward: Callable[[], object]) -> None:
        """Make resident the blocks that do not take turns, on any rank, when `forward` runs the model."""
        self._irregular, self._now = set(), -1
        self._resident[0].fill_with_zeros()
        forward()
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, self._irregular)
        irregular = set().union(*everyones)
        self._release(self._resident + self._turns)
        self._resident += [turn for turn in self._turns if turn.name in irregular]
        self._turns = [turn for turn in self._turns if turn.name not in irregular]
        # Gathers and sums must alternate in the same way on all ranks, so the turns say when to send.
        self._gradients.sends_when_ready = not self._turns
        self._irregular = None

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        self._now, self._going_back = -1, False
        for turn in self._resident + self._turns[:1]:
            turn.start()
        for turn in self._resident:
            turn.wait()
        yield
        self._go_forward_to(len(self._turns) - 1)
        if not torch.is_grad_enabled():
            self._release(self._resident + self._turns[-1:])

    def begin_backward(self) -> None:
        """The last block's weights are still there."""
        self._going_back = True
        if len(self._turns) > 1:
            self._turns[-2].start()

    def end_backward(self) -> None:
        self._go_back_to(-1)
        self._release(self._resident)

    def _go_forward_to(self, index: int) -> None:
        while self._now < index:
            if self._now >= 0:
                self._turns[self._now].release()
            self._now += 1
            if self._now + 1 < len(self._turns):
                self._turns[self._now + 1].start()

    def _go_back_to(self, index: int) -> None:
        while self._now > index:
            finished = self._turns[self._now]
            finished.release()
            self._now -= 1
            if self._now > 0:
                self._turns[self._now - 1].start()
            self._gradients.send(finished.buckets)

    @torch.compiler.disable
    def _enter(self, turn: _Turn, *_: object) -> None:
        """Before a block's forward pass, its recomputation or its backward pass."""
        if turn in self._resident:
            return
        index = self._turns.index(turn)
        if self._irregular is not None:
            self._enter_in_trial(turn, index, self._irregular)
            return
        if self._going_back:
            self._go_back_to(index)
        else:
            self._go_forward_to(index)
        if index != self._now:
            raise _refusal(f"{turn.name} ran out of its turn")
        turn.wait()

    def _enter_in_trial(self, turn: _Turn, index: int, irregular: set[str]) -> None:
        if index < self._now:
            irregular.add(turn.name)
        self._release(other for other in self._turns if other is not turn and other.name not in irregular)
        self._now = max(self._now, index)
        turn.fill_with_zeros()

    @torch.compiler.disable
    def _leave(self, turn: _Turn, block: nn.Module, inputs: Any, output: Any) -> Any:
        if self._irregular is not None:
            # The backward pass must meet the block at its outputs, and they must outlive its weights.
            outputs = [leaf.untyped_storage() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
            if not outputs or any(bucket.weights.untyped_storage() in outputs for bucket in turn.buckets):
                self._irregular.add(turn.name)
        if self._going_back or not torch.is_grad_enabled():
            return output
        enter = functools.partial(self._enter, turn)
        return tree_map_only(Tensor, lambda t: on_backward(t, enter) if t.requires_grad else t, output)

    def _use_out_of_turn(self, turn: _Turn, parameter: str) -> None:
        if self._irregular is None:
            raise _refusal(f"{parameter} was used while {turn.name} was not running")
        self._irregular.add(turn.name)
        turn.fill_with_zeros()

    def _release(self, turns: Iterable[_Turn]) -> None:
        for turn in turns:
            turn.release()


def _refusal(event: str) -> ValueError:
    return ValueError(
        f"{event}, which did not happen in the first forward pass. parallel.zero=3 gathers weights in a "
        "fixed order, and cannot train this model; use parallel.zero=2"
    )
