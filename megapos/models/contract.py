"""The contract between a model and what trains or measures it. GPT and BERT meet it as any class does.

A model is a torch module, built as `cls(architecture, group=group, **args)`. It has one of

    loss(batch) -> Loss            its own loss
    forward(tokens) -> logits      for the cross entropy of `batch.targets`

and it may have

    keep_stage, run_stage          to be cut into a pipeline; see `Pipelined`
    untrained_parameters()         those that no loss reaches, and that weight decay must not erase
    output_modules                 names of the children after the hidden layers, which Muon leaves to AdamW
"""

import inspect
from typing import Any, Protocol

import torch.nn.functional as F
from torch import Tensor, nn

from megapos.data.batch import IGNORE, Batch
from megapos.layers.cross_entropy import at_least_fp32
from megapos.models.loss import Loss, collecting


class Pipelined(Protocol):
    """What a model needs for `parallel.pipeline`. Every stage is given the batch."""

    def keep_stage(self, layers: range, first: bool, last: bool) -> None:
        """Delete what this stage does not use. What stays keeps its name."""

    def run_stage(self, batch: Batch, stream: Tensor | None) -> Tensor | Loss:
        """From the previous stage's output, or None, to the next stage's input, or the loss."""


def pipeline_obstacle(model_class: Any) -> str | None:
    """Why a class cannot be cut into stages, or None if it can.

    A pipeline calls `run_stage` alone. It would skip a method that a subclass has overridden since.
    """
    if not (hasattr(model_class, "keep_stage") and hasattr(model_class, "run_stage")):
        return "it has no keep_stage and run_stage, as GPT and BERT have"
    author = next(base for base in model_class.__mro__ if "run_stage" in vars(base))
    for name in ("loss", "forward", "hidden_states"):
        if getattr(model_class, name, None) is not getattr(author, name, None):
            return f"it overrides {name}, which needs the whole model, and each stage holds only a part"
    return None


def loss_of(model: nn.Module, batch: Batch) -> Loss:
    """Any model's loss on a batch, with what its modules gave to `add_to_loss`."""
    own_loss = getattr(model, "loss", None)
    with collecting() as additions:
        loss = (
            own_loss(batch)
            if own_loss is not None and _takes_a_batch(own_loss)
            else loss_from_logits(model, batch)
        )
    if not isinstance(loss, Loss):
        raise ValueError(
            f"{type(model).__name__}.loss returned a {type(loss).__name__}; return "
            "megapos.Loss(total, count), with the loss summed over the batch and the number of its terms"
        )
    return additions.added_to(loss)


def _takes_a_batch(loss: Any) -> bool:
    """A model's `loss` may also be a criterion, its last value, or `loss(logits, targets)`."""
    if not inspect.ismethod(loss):
        return False
    arguments = inspect.signature(loss).parameters.values()
    return sum(one.default is one.empty and one.kind == one.POSITIONAL_OR_KEYWORD for one in arguments) <= 1


def loss_from_logits(model: nn.Module, batch: Batch) -> Loss:
    """The cross entropy of what `model(batch.tokens)` returns."""
    name, options = type(model).__name__, {}
    if batch.document_ids is not None:
        if not takes_keyword(model.forward, "document_ids"):
            is_packed = batch.attention_mask is None
            way_out = "set data.isolate_documents=false" if is_packed else "give items that need no padding"
            raise ValueError(
                f"{name}.forward takes no document_ids, so it cannot keep documents apart; add that "
                f"argument, or {way_out}"
            )
        options["document_ids"] = batch.document_ids
    if batch.token_type_ids is not None and takes_keyword(model.forward, "token_type_ids"):
        options["token_type_ids"] = batch.token_type_ids
    logits = model(batch.tokens, **options)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != batch.targets.shape:
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise ValueError(
            f"{name}.forward returned {found}, not logits for targets of shape {tuple(batch.targets.shape)}; "
            "return those, or give the class a method loss(batch)"
        )
    exact = logits.flatten(0, -2).to(at_least_fp32(logits.dtype))
    total = F.cross_entropy(exact, batch.targets.flatten(), ignore_index=IGNORE, reduction="sum")
    return Loss(total, (batch.targets != IGNORE).sum())


def takes_keyword(function: Any, name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())
