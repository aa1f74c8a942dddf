"""What `megapos eval` measures, and the report of a model that predicts tokens."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import nn

from megapos.data.batch import IGNORE, Batch
from megapos.data.tokenizer import Tokenizer
from megapos.layers.init import seeded
from megapos.models.contract import loss_from_logits, loss_of
from megapos.models.loss import Totals, means
from megapos.models.stock_code import has_stock_loss

LARGEST_EXPONENT = 700  # a float holds little more than e to this power


@dataclass(frozen=True)
class Findings:
    """`values` by name, the same as `text` for a reader, and a record for each sample if they were wanted."""

    values: dict[str, float]
    text: str
    predictions: list[dict[str, Any]] = field(default_factory=list)


class Evaluation(Protocol):
    """Samples to measure a model on, and how.

    Attributes:
        differences: how a run's own split differs from the one that it validated on, as phrases.
        notes: what the user should know of how the files were read.
    """

    samples: int
    differences: list[str]
    notes: list[str]

    @property
    def batch(self) -> Callable[[int, int], Batch]:
        """Gives consecutive samples, from the first one's number and their count."""

    def measure(self, model: nn.Module, batches: Iterable[Batch], seed: int) -> Findings:
        """`batches` has all the samples in order, on the model's device. `seed` is its run's."""


def finite_loss(loss: float) -> float:
    if not math.isfinite(loss):
        raise ValueError(f"the loss is {loss}; use --precision fp32, or a checkpoint from before it diverged")
    return loss


@dataclass
class TokenEvaluation:
    """An `Evaluation` of the loss, and if that is the targets' cross entropy, the perplexity and bits a byte.

    Attributes:
        tokenizer: None if the ids are not known to spell text.
    """

    batch: Callable[[int, int], Batch]
    samples: int
    differences: list[str]
    tokenizer: Tokenizer | None
    notes: list[str] = field(default_factory=list)

    def measure(self, model: nn.Module, batches: Iterable[Batch], seed: int) -> Findings:
        """With the trainer's seeds and sums, so that a run's own split gives its `val_loss`."""
        device = next(model.parameters()).device
        totals, target_count, byte_count, first = Totals(device), 0, 0, None
        for batch in batches:
            first = first or batch
            with seeded(device, seed, batch.first_sample):
                totals.add(loss_of(model, batch))
            targets = batch.targets[batch.targets != IGNORE].tolist()
            target_count += len(targets)
            byte_count += self.tokenizer.byte_count(targets) if self.tokenizer else 0
        sums = totals.read()
        if first is None or not sums["count"]:
            raise ValueError("the corpus has no token to predict; give it more text")
        return _findings(sums, sums["count"] == target_count and _is_cross_entropy(model, first), byte_count)


def _is_cross_entropy(model: nn.Module, batch: Batch) -> bool:
    """Whether the model's loss on this batch is the cross entropy of its logits."""
    if has_stock_loss(model):
        return True
    with seeded(batch.tokens.device):
        own = loss_of(model, batch)
    try:
        with seeded(batch.tokens.device):
            plain = loss_from_logits(model, batch)
    except Exception:  # a model with its own loss may have any kind of `forward`, or none
        return False
    return math.isclose(own.total, plain.total, rel_tol=1e-5)


def _findings(sums: dict[str, float], is_cross_entropy: bool, byte_count: int) -> Findings:
    count, metrics = sums["count"], means(sums)
    loss = finite_loss(metrics.pop("loss"))
    values: dict[str, float] = {"loss": loss}
    shown = [f"loss {loss:.4f}"]
    if is_cross_entropy:
        values["perplexity"] = math.inf if loss > LARGEST_EXPONENT else math.exp(loss)
        shown.append(f"perplexity {values['perplexity']:.2f}")
    if is_cross_entropy and byte_count:
        values["bits_per_byte"] = sums["loss"] / math.log(2) / byte_count
        shown.append(f"bits a byte {values['bits_per_byte']:.4f}")
    values["tokens"] = int(count) if count.is_integer() else count
    for name, value in metrics.items():
        values[f"val_{name}" if name in values else name] = value
        shown.append(f"{name} {value:.4f}")
    unit = "tokens" if is_cross_entropy else "terms of the model's own loss"
    return Findings(values, f"{'  '.join(shown)}  ({values['tokens']:,} {unit})")
