"""Whether a user's model computes what the plain GPT or BERT does with the same weights."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megapos.layers.architecture import Architecture
from megapos.models.generation import logits_of
from megapos.models.kinds import stock_class
from megapos.models.transformer import Transformer
from megapos.parallel.state import load_full_state_dict

PROBE_TOKENS = 2048  # or one sample, if that is longer
TOLERANCE = 1e-5  # of the largest logit; it allows for the same sums in another order


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_with_stock`.

    Attributes:
        difference: how the two models differ, or None if they do not.
        tensors: the model's weights for which the stock model has a place.
        left_out: the names of its other weights.
    """

    difference: str | None
    tensors: dict[str, Tensor]
    left_out: list[str]


@torch.no_grad()
def compare_with_stock(
    model: nn.Module, architecture: Architecture, special_ids: Collection[int] = ()
) -> Comparison:
    """Compare the logits of a whole model, in eval mode and in fp32 on the CPU, with the stock model's."""
    with torch.device("meta"):
        stock = stock_class(architecture)(architecture).eval()
    state, places = model.state_dict(), stock.state_dict()
    tensors = {name: tensor for name, tensor in state.items() if name in places}
    left_out = [name for name in state if name not in places]
    for name, place in places.items():
        if name not in tensors or tensors[name].shape != place.shape:
            return Comparison(f"it has no {name} of shape {tuple(place.shape)}", tensors, left_out)
    load_full_state_dict(stock.to_empty(device="cpu"), tensors)
    return Comparison(_logit_difference(model, stock, _probes(architecture, special_ids)), tensors, left_out)


def _probes(architecture: Architecture, special_ids: Collection[int]) -> list[Tensor]:
    """Samples of the training length with as many different ids as fit, and one that is half as long."""
    generator, context = torch.Generator().manual_seed(0), architecture.context
    count = max(PROBE_TOKENS // context, 1) * context
    special = torch.tensor([i for i in sorted(special_ids) if i < architecture.vocab_size], dtype=torch.long)
    ids = torch.cat([special[: count // 2], torch.randperm(architecture.vocab_size, generator=generator)])
    samples = ids[torch.randperm(count, generator=generator) % len(ids)].view(-1, context)
    return [samples, samples[:1, context // 2 :]]


def _logit_difference(model: nn.Module, stock: Transformer, probes: list[Tensor]) -> str | None:
    for tokens in probes:
        try:
            own = model(tokens) if stock.architecture.labels else logits_of(model, tokens)
        except Exception as error:  # a model with its own loss may have any kind of `forward`
            return f"it gives no logits for ids ({error})"
        expected = stock(tokens)
        if own.shape != expected.shape:
            return f"it gives {own.shape[-1]} logits a token, not {expected.shape[-1]}"
        if not (largest := (own - expected).abs_().max()) <= TOLERANCE * expected.abs().max():
            return f"its logits differ by up to {largest:.2g}"
    return None
