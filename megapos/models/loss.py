"""What a model gives for a micro-batch: sums, which add up to the same however a batch is split."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

Number = Tensor | float


@dataclass
class Loss:
    """Sums over one micro-batch. The trainer divides each by the `count` of the whole step, on all ranks.

    Attributes:
        total: the loss, summed. It is logged as `loss` and `val_loss`.
        count: how many terms the sum has, such as the number of targets.
        auxiliary: a further sum that is trained on. It is logged apart, as `auxiliary`.
        metrics: sums that are only logged, under their names.

    >>> Loss(torch.tensor(6.0), 3, metrics={"accuracy": 2}).sums()
    {'loss': tensor(6.), 'accuracy': 2}
    """

    total: Tensor
    count: Number
    auxiliary: Tensor | None = None
    metrics: dict[str, Number] = field(default_factory=dict)

    def sums(self) -> dict[str, Number]:
        """Everything but the count, under the names that it is logged by."""
        if taken := {"loss", "auxiliary", "count"}.intersection(self.metrics):
            raise ValueError(f"a metric cannot be named {taken.pop()}, which is a field of Loss; rename it")
        auxiliary = {} if self.auxiliary is None else {"auxiliary": self.auxiliary}
        return {"loss": self.total, **auxiliary, **self.metrics}


@dataclass
class Additions:
    """What modules have given to `add_to_loss` during a forward pass."""

    auxiliary: Tensor | None = None
    metrics: dict[str, Number] = field(default_factory=dict)

    def add(self, auxiliary: Tensor | None, metrics: Mapping[str, Number]) -> None:
        if auxiliary is not None:
            self.auxiliary = auxiliary if self.auxiliary is None else self.auxiliary + auxiliary
        for name, value in metrics.items():
            self.metrics[name] = self.metrics[name] + value if name in self.metrics else value

    def added_to(self, loss: Loss) -> Loss:
        both = Additions(loss.auxiliary, dict(loss.metrics))
        both.add(self.auxiliary, self.metrics)
        return replace(loss, auxiliary=both.auxiliary, metrics=both.metrics)


_additions: ContextVar[Additions | None] = ContextVar("additions", default=None)


@contextmanager
def collecting() -> Iterator[Additions]:
    """Collect what modules add to the loss inside this block.

    The outermost such block gets it all, so that a `loss` which wraps another cannot drop any.
    """
    additions = Additions()
    token = _additions.set(_additions.get() or additions)
    try:
        yield additions
    finally:
        _additions.reset(token)


def add_to_loss(auxiliary: Tensor | None = None, metrics: Mapping[str, Number] | None = None) -> None:
    """From any module's `forward`, add to the `auxiliary` and the `metrics` of the loss being computed.

    Each value is a sum over the micro-batch, and is replicated over the tensor ranks. It works in a pipeline
    too, where no one method sees the whole model. While no loss is being computed, as in generation or when
    a block runs again for the backward pass, it does nothing.
    """
    if torch.compiler.is_compiling():
        torch.compiler.disable(add_to_loss)(auxiliary, metrics)
    elif (additions := _additions.get()) is not None:
        additions.add(auxiliary, metrics or {})


class Totals:
    """Adds up losses on a device, in float64, so that the host need not wait for each.

    Attributes:
        sums: `count`, and whichever of `Loss.sums` have been added.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.sums: dict[str, Tensor] = {"loss": self._zero(), "count": self._zero()}

    def _zero(self) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self._device)

    def add(self, loss: Loss) -> None:
        for name, value in {**loss.sums(), "count": loss.count}.items():
            if not isinstance(value, int | float | Tensor) or getattr(value, "shape", ()) not in ((), (1,)):
                raise ValueError(
                    f"the {name} of a Loss must be one number, summed over the batch; got {value!r}"
                )
            if name not in self.sums:
                self.sums[name] = self._zero()
            self.sums[name] += value.detach().reshape(()) if isinstance(value, Tensor) else value

    def read(self) -> dict[str, float]:
        return dict(zip(self.sums, torch.stack(list(self.sums.values())).tolist(), strict=True))


def means(sums: Mapping[str, float]) -> dict[str, float]:
    """Each sum divided by the count.

    >>> means({"loss": 6.0, "accuracy": 3.0, "count": 4.0})
    {'loss': 1.5, 'accuracy': 0.75}
    """
    return {name: value / (sums["count"] or 1) for name, value in sums.items() if name != "count"}
