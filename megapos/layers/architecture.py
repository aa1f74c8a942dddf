"""The settings that describe a model. It imports no torch, because the config schema is built on it."""

import math
from dataclasses import dataclass, fields, replace
from typing import Self

CHOICES = {
    "kind": ("gpt", "bert"),
    "position": ("sinusoid", "learned", "rotary"),
    "norm": ("layer", "rms"),
    "activation": ("gelu", "gelu_tanh", "swiglu", "relu2"),
}


@dataclass
class Architecture:
    """The shape of a GPT or a BERT. The defaults are a tiny GPT."""

    kind: str = "gpt"
    """`gpt` predicts the next token; `bert` predicts masked tokens from both sides."""
    vocab_size: int = 0
    """The number of token ids. In a run's config, 0 takes the tokenizer's."""
    context: int = 64
    """The length of a training sample."""
    max_positions: int = 0
    """The longest input that the model takes. 0 means `context`."""
    layers: int = 3
    """The number of blocks."""
    hidden: int = 96
    """The width of the residual stream."""
    heads: int = 6
    """The number of query heads."""
    kv_heads: int = 0
    """The number of key and value heads, for grouped-query attention. 0 means `heads`."""
    head_dim: int = 0
    """The width of a head. 0 means `hidden / heads`."""
    mlp_hidden: int = 0
    """The MLP's inner width. 0 means 4 x `hidden`; for SwiGLU, 8/3 x `hidden` up to a multiple of 64."""
    position: str = "sinusoid"
    """`sinusoid`, `learned` or `rotary`."""
    position_base: float = 10000.0
    """The base of the sinusoid or rotary wavelengths."""
    sinusoid_amplitude: float = 0.0
    """0 means 2.5 x `embedding_std`. At 1 the sinusoids would swamp token embeddings of std 0.02."""
    norm: str = "layer"
    """`layer` or `rms`."""
    norm_eps: float = 1e-5
    """Added to the variance in every norm."""
    post_norm: bool = False
    """Normalise the embeddings and each residual sum, as BERT does, instead of each branch's input."""
    qk_norm: bool = False
    """RMS-normalise each head's queries and keys."""
    activation: str = "gelu"
    """`gelu` (exact), `gelu_tanh` (OpenAI's), `swiglu` or `relu2` (squared ReLU)."""
    bias: bool = True
    """Give linear layers and LayerNorms a bias."""
    tied: bool = True
    """The head shares the token embedding's weight."""
    token_types: int = 0
    """The number of BERT's segment embeddings."""
    dropout: float = 0.0
    """Dropout on the embeddings and on each residual branch."""
    attention_dropout: float = 0.0
    """Dropout on attention weights. It is the one setting whose effect depends on the layout."""
    init_std: float = 0.02
    """The std of the initial matrices. Residual projections get it divided by sqrt(2 x layers)."""
    embedding_std: float = 0.0
    """The std of the initial token embeddings. 0 means `init_std`."""
    zero_init: bool = False
    """Start the residual projections, and an untied head, at zero."""

    def completed(self) -> Self:
        """A checked copy in which each 0 that stands for a derived value is filled in."""
        for field in fields(Architecture):
            name, value = field.name, getattr(self, field.name)
            if name in CHOICES and value not in CHOICES[name]:
                raise ValueError(f"model.{name}={value} is unknown; use one of {', '.join(CHOICES[name])}")
            if field.type in (int, float) and not (value > 0 or value == field.default == 0):
                raise ValueError(f"model.{name}={value} must be positive")
            if name.endswith("dropout") and value >= 1:
                raise ValueError(f"model.{name}={value} must be below 1")
        if not self.vocab_size:
            raise ValueError("model.vocab_size is not set")
        if not self.head_dim:
            require_divisor("model.heads", self.heads, "model.hidden", self.hidden)
        gated_width = -(-8 * self.hidden // (3 * 64)) * 64
        full = replace(
            self,
            max_positions=self.max_positions or self.context,
            kv_heads=self.kv_heads or self.heads,
            head_dim=self.head_dim or self.hidden // self.heads,
            mlp_hidden=self.mlp_hidden or (gated_width if self.activation == "swiglu" else 4 * self.hidden),
            sinusoid_amplitude=self.sinusoid_amplitude
            or round(2.5 * (self.embedding_std or self.init_std), 9),
            embedding_std=self.embedding_std or self.init_std,
        )
        require_divisor("model.kv_heads", full.kv_heads, "model.heads", full.heads)
        if full.context > full.max_positions:
            raise ValueError(
                f"model.context={full.context} is beyond the model's {full.max_positions} positions; "
                f"use {full.max_positions} or less"
            )
        if full.position == "rotary" and full.head_dim % 2:
            raise ValueError(f"model.position=rotary needs an even model.head_dim, not {full.head_dim}")
        return full

    @property
    def is_causal(self) -> bool:
        """Whether each position predicts the next token from those before it, rather than a masked one."""
        return self.kind == "gpt"

    def check_tensor_size(self, size: int) -> None:
        """Attention is split by whole heads."""
        if self.kv_heads not in (0, self.heads):
            require_divisor("parallel.tensor", size, "model.kv_heads", self.kv_heads)
        require_divisor("parallel.tensor", size, "model.heads", self.heads)


def divisors(number: int) -> list[int]:
    small = [candidate for candidate in range(1, math.isqrt(number) + 1) if number % candidate == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def require_divisor(name: str, value: int, total_name: str, total: int) -> None:
    """
    >>> require_divisor("parallel.tensor", 3, "model.heads", 8)
    Traceback (most recent call last):
    ValueError: parallel.tensor=3 does not divide model.heads=8; use 1, 2, 4 or 8
    """
    if total % value:
        *others, last = map(str, divisors(total))
        choices = f"{', '.join(others)} or {last}" if others else last
        raise ValueError(f"{name}={value} does not divide {total_name}={total}; use {choices}")
