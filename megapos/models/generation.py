"""Continuing a prompt, and filling in masks, with a GPT, a BERT or any module that maps ids to logits."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from megapos.data.tokenizer import Tokenizer
from megapos.layers.architecture import Architecture
from megapos.layers.init import derive_seed, seeded
from megapos.models.stock_code import has_stock_forward
from megapos.models.transformer import Transformer
from megapos.parallel.collectives import from_first_rank
from megapos.parallel.grid import Group
from megapos.parallel.shard import GroupModule


class Continuation(Iterator[int]):
    """The tokens that follow a prompt, each made when it is asked for.

    Attributes:
        stop_reason: None until the end. Then "stop_id", or "length" if `max_new_tokens` ran out.
        stopped_by: the stop id that ended the text, or None.
    """

    def __init__(self, tokens: Iterator[int], stop_ids: Collection[int]) -> None:
        self._tokens, self._stop_ids = tokens, stop_ids
        self.stop_reason: str | None = None
        self.stopped_by: int | None = None

    def __next__(self) -> int:
        if self.stop_reason is None:
            token = next(self._tokens, None)
            if token is None:
                self.stop_reason = "length"
            elif token in self._stop_ids:
                self.stop_reason, self.stopped_by = "stop_id", token
            else:
                return token
        raise StopIteration


def generate(
    model: nn.Module,
    prompt_ids: Sequence[int] | Tensor,
    max_new_tokens: int,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    stop_id: int | Sequence[int] | None = None,
    use_cache: bool = True,
    vocab_size: int | None = None,
) -> Continuation:
    """Yield the tokens that follow one prompt. All ranks of the model's group iterate, and get the same.

    When the text outgrows the model's positions, the older half of the window is dropped and the rest is
    read again. So a token costs two positions on average, and the cache does not change the result.

    A model with code of the user's in its forward pass gets no cache: its `forward` reads the whole window
    for each token. One with no attribute `architecture` is taken to have no limit on its positions.

    Args:
        temperature: divides the logits. 0 always takes the likeliest token.
        top_k, top_p: keep the k likeliest tokens, and of those the fewest whose probabilities reach p.
        stop_id: one id or several, such as a `Source`'s `stop_ids`. Each ends the text, and is not yielded.
        vocab_size: draw only ids below this, for a model that has more ids than its tokenizer.

    >>> from megapos import GPT, Architecture
    >>> tokens = generate(GPT(Architecture(vocab_size=11, layers=1)), [1, 2], 5, top_k=3)
    >>> len(list(tokens)), tokens.stop_reason
    (5, 'length')
    """
    architecture = _architecture(model)
    refuse_classifier(architecture)
    if architecture and not architecture.is_causal:
        raise ValueError(f"generate needs a GPT; a {type(model).__name__} fills in masks, with fill_masks")
    if max_new_tokens < 0:
        raise ValueError(f"max_new_tokens={max_new_tokens} must be 0 or more")
    if not temperature >= 0:
        raise ValueError(f"temperature={temperature} must be positive, or 0 for the likeliest token")
    if top_k is not None and top_k < 1:
        raise ValueError(f"top_k={top_k} must be 1 or more; leave it out to keep every token")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"top_p={top_p} must lie above 0 and at most 1; leave it out to keep every token")
    generator = torch.Generator().manual_seed(derive_seed(seed))
    draw = partial(_draw, temperature=temperature, top_k=top_k, top_p=top_p, generator=generator)
    prompt = _one_sequence(model, prompt_ids)
    use_cache = use_cache and has_stock_forward(model)
    tokens = _continue(
        model, prompt, max_new_tokens, lambda logits: draw(logits[:vocab_size]), use_cache, seed
    )
    stop_ids = [] if stop_id is None else torch.as_tensor(stop_id).flatten().tolist()
    return Continuation(tokens, stop_ids)


def _continue(
    model: nn.Module,
    prompt: list[int],
    count: int,
    draw: Callable[[Tensor], Tensor],
    use_cache: bool,
    seed: int,
) -> Iterator[int]:
    architecture, device, group = _architecture(model), next(model.parameters()).device, _tensor_group(model)
    limit = architecture.max_positions if architecture else len(prompt) + count
    new_reader = _cached_reader if use_cache else _plain_reader
    window, last_logits = prompt[-limit:], new_reader(model, device)
    for step in range(count):
        if len(window) > limit:
            newer_half = (limit + 1) // 2
            window, last_logits = window[-newer_half:], new_reader(model, device)
        # The seed makes a model's own random draws the same on all ranks. Neither context is held across
        # the yield, where the caller's code runs.
        with _evaluating(model), seeded(device, seed, step):
            token = int(from_first_rank(draw(last_logits(window).cpu()), group))
        window.append(token)
        yield token


def _plain_reader(model: nn.Module, device: torch.device) -> Callable[[list[int]], Tensor]:
    """A function from a window of ids to the logits of the token that follows it."""
    return lambda window: logits_of(model, torch.tensor([window], device=device))[0, -1]


def _cached_reader(model: nn.Module, device: torch.device) -> Callable[[list[int]], Tensor]:
    """The same for a window that only grows. Each call reads the ids that are new."""
    transformer = cast(Transformer, model)
    cache = transformer.new_cache()

    def last_logits(window: list[int]) -> Tensor:
        unread = torch.tensor([window[cache[0].length :]], device=device)
        return transformer.predict(transformer.hidden_states(unread, cache=cache)[0, -1:])[0]

    return last_logits


def _draw(
    logits: Tensor, *, temperature: float, top_k: int | None, top_p: float | None, generator: torch.Generator
) -> Tensor:
    """One id. It is drawn on the CPU, so that a seed means the same on every device."""
    if not logits.max().isfinite():
        raise ValueError(
            "the model's logits are not finite; use fp32, or a checkpoint from before it diverged"
        )
    if temperature == 0:
        return logits.argmax()
    weights = ((logits - logits.max()).double() / temperature).exp()
    if top_k is not None and top_k < len(weights):
        weights[logits < logits.topk(top_k).values[-1]] = 0
    if top_p is not None:
        # Sorting is slow, and the tokens below this bound cannot add up to 1 - top_p, so they are out anyway.
        ranked = weights[weights >= (1 - top_p) * weights.mean()].sort(descending=True).values
        last = torch.searchsorted(ranked[:-1].cumsum(0), top_p * weights.sum())
        weights[weights < ranked[last]] = 0
    # Unlike an inverse CDF, this race lets a rounding error in the logits change only a near tie.
    return (weights / torch.empty_like(weights).exponential_(generator=generator)).argmax()


def refuse_classifier(architecture: Architecture | None) -> None:
    if architecture and architecture.labels:
        raise ValueError("a classifier writes no text; for its labels, use megapos eval with --predictions")


def fill_masks(
    model: nn.Module,
    ids: Sequence[int] | Tensor,
    mask_id: int,
    *,
    top_k: int = 5,
    vocab_size: int | None = None,
) -> list[list[tuple[int, float]]]:
    """For each `mask_id` in one sequence, a BERT's `top_k` likeliest ids with their probabilities.

    Every rank of the model's group must call it. `vocab_size` is as in `generate`.

    >>> from megapos import BERT, Architecture
    >>> model = BERT(Architecture(kind="bert", vocab_size=11, layers=1))
    >>> [len(guesses) for guesses in fill_masks(model, [1, 10, 2, 10], mask_id=10, top_k=3)]
    [3, 3]
    """
    architecture = _architecture(model)
    refuse_classifier(architecture)
    if architecture and architecture.is_causal:
        raise ValueError(f"fill_masks needs a BERT; a {type(model).__name__} continues text, with generate")
    if top_k < 1:
        raise ValueError(f"top_k={top_k} must be 1 or more")
    device = next(model.parameters()).device
    tokens = torch.tensor([_one_sequence(model, ids)], device=device)
    with _evaluating(model), seeded(device, "fill_masks"):
        logits = logits_of(model, tokens)[tokens == mask_id][:, :vocab_size]
    chances, guesses = logits.float().softmax(-1).topk(min(top_k, logits.shape[1]))
    return [list(zip(*row, strict=True)) for row in zip(guesses.tolist(), chances.tolist(), strict=True)]


def stream_text(tokenizer: Tokenizer, prompt_ids: Sequence[int], new_ids: Iterable[int]) -> Iterator[str]:
    """The text that `new_ids` add to a prompt, as they come. A character is held back until it is whole.

    >>> from megapos.data.tokenizer import load_tokenizer
    >>> list(stream_text(load_tokenizer("bytes"), [110], [195, 169, 33]))
    ['é', '!']
    """
    return tokenizer.decode_stream(prompt_ids, new_ids)


def logits_of(model: nn.Module, tokens: Tensor) -> Tensor:
    """What the model's `forward` gives for `[batch, length]` ids, checked to be logits."""
    name = type(model).__name__
    if getattr(model.forward, "__func__", None) is nn.Module.forward:
        raise ValueError(f"{name} has no forward; give it one that maps [batch, length] ids to logits")
    logits = model(tokens)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != tokens.shape:
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise ValueError(
            f"{name}.forward returned {found}, not logits for ids of shape {tuple(tokens.shape)}"
        )
    return logits


def _architecture(model: nn.Module) -> Architecture | None:
    found = getattr(model, "architecture", None)
    return found if isinstance(found, Architecture) else None


def _tensor_group(model: nn.Module) -> Group:
    """The ranks that the model's layers are split over."""
    groups = (module.group for module in model.modules() if isinstance(module, GroupModule))
    return next((group for group in groups if group is not None), None)


def _one_sequence(model: nn.Module, ids: Sequence[int] | Tensor) -> list[int]:
    tokens, architecture = torch.as_tensor(ids), _architecture(model)
    if not tokens.numel() or tokens.shape not in ((tokens.numel(),), (1, tokens.numel())):
        raise ValueError(
            f"the prompt must be one sequence of 1 or more ids, not of shape {tuple(tokens.shape)}"
        )
    if architecture and len(outside := tokens[(tokens < 0) | (tokens >= architecture.vocab_size)]):
        raise ValueError(
            f"the prompt's id {int(outside[0])} is outside the model's vocabulary of "
            f"{architecture.vocab_size}"
        )
    return tokens.flatten().tolist()


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout or gradients, and back to training afterwards."""
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
