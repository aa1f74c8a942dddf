"""What a model is given for one micro-batch."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

IGNORE = -100


@dataclass(frozen=True)
class Batch:
    """Consecutive samples of a run, one in each row.

    Those of `task=classify` lie end to end in a single row instead, of whatever length they add up to.
    `document_ids` numbers them from 0, and `targets` is `[samples]`: a label's index, or a float.

    Attributes:
        tokens: `[samples, context]` int64 inputs.
        targets: `[samples, context]` int64, already shifted; `IGNORE` where there is nothing to predict.
        document_ids: `[samples, context]`, equal within a document; None lets attention cross documents.
        selected: the flat positions that have a target, so that the head can skip the rest; None for all.
        first_sample: the index of the first row in the whole run. Dropout is keyed on it.
        attention_mask: `[samples, context]`, True for a token and False for the padding after it; None if
            the rows are packed. It is for a model's own pooling or statistics. Attention does not need it:
            a causal model never sees later padding, and for any other it is a document of its own.
        token_type_ids: `[samples, context]`, BERT's segments; None for all 0.
        extras: further tensors by name, such as weights or labels, each with a row for each sample.
    """

    tokens: Tensor
    targets: Tensor
    document_ids: Tensor | None = None
    selected: Tensor | None = None
    first_sample: int = 0
    attention_mask: Tensor | None = None
    token_type_ids: Tensor | None = None
    extras: dict[str, Tensor] = field(default_factory=dict)

    def map(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        """The same batch with `move` applied to each tensor."""
        moved: dict = {name: move(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **moved, extras={name: move(value) for name, value in self.extras.items()})
