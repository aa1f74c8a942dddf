"""The settings that describe a model. It imports no torch, because the config schema is built on it."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

CHOICES = {
    "kind": ("gpt", "bert"),
    "position": ("sinusoid", "learned", "rotary"),
    "rotary_scaling": ("none", "linear", "llama3", "yarn"),
    "norm": ("layer", "rms"),
    "activation": ("gelu", "gelu_tanh", "swiglu", "geglu", "relu2"),
}
# A setting may leave its default only where these others have one of these values.
NEEDS: dict[str, dict[str, tuple[Any, ...]]] = {
    "position_offset": {"kind": ("bert",), "position": ("learned",)},
    "rotary_share": {"position": ("rotary",)},
    "rotary_scaling": {"position": ("rotary",)},
    "rotary_factor": {"rotary_scaling": ("linear", "llama3", "yarn")},
    "rotary_original_positions": {"rotary_scaling": ("linear", "llama3", "yarn")},
    "rotary_slow_turns": {"rotary_scaling": ("llama3", "yarn")},
    "rotary_fast_turns": {"rotary_scaling": ("llama3", "yarn")},
    "rotary_amplitude": {"rotary_scaling": ("yarn",)},
    "window_position_base": {"position": ("rotary",)},
    "embedding_norm": {"post_norm": (False,)},
    "parallel_residual": {"post_norm": (False,)},
    "qkv_bias": {"bias": (False,)},
    "mean_pooling": {"kind": ("bert",)},
    "head_bias": {"kind": ("bert",), "bias": (False,)},
}
TRAINING_SETTINGS = ("context", "dropout", "attention_dropout", "init_std", "embedding_std", "zero_init")
"""These say how a model is trained, and not what its weights compute."""
USUAL_SLOW_TURNS = 1.0
USUAL_FAST_TURNS = {"llama3": 4.0, "yarn": 32.0}


@dataclass
class Architecture:
    """The sizes and the design of a GPT or a BERT. The defaults are a tiny GPT."""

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
    """The MLP's inner width. 0 means 4 x `hidden`; with a gate, 8/3 x `hidden` up to a multiple of 64."""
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
    """`gelu` (exact), `gelu_tanh` (OpenAI's), `relu2` (squared ReLU), or the gated `swiglu` or `geglu`."""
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
    qkv_bias: bool = False
    """Without `bias`, still give queries, keys and values one, as Qwen2 does."""
    head_bias: bool = False
    """Without `bias`, still give a BERT's logits one, as ModernBERT does."""
    parallel_residual: bool = False
    """Attention and the MLP both read the block's input, as in GPT-NeoX."""
    embedding_norm: bool = False
    """Normalise the embeddings, in place of the first attention's input, as ModernBERT does."""
    position_offset: int = 0
    """The learned table's rows before position 0. As in RoBERTa, the last is that of the padding id."""
    window: int = 0
    """In a local layer, a token sees only those fewer than this many places away. 0 means no such layers."""
    window_pattern: str = "L"
    """A letter for each layer, repeated as needed: `L` is local and `G` global. ModernBERT has `GLL`."""
    window_position_base: float = 0.0
    """The rotary base of the local layers. 0 means `position_base`."""
    rotary_share: float = 1.0
    """The share of each head's columns that rotary positions turn."""
    rotary_scaling: str = "none"
    """How rotary positions are stretched over a longer context: `none`, `linear`, `llama3` or `yarn`."""
    rotary_factor: float = 0.0
    """How far they are stretched. 0 means `max_positions / rotary_original_positions`."""
    rotary_original_positions: int = 0
    """The number of positions before they were stretched. 0 means `max_positions / rotary_factor`."""
    rotary_slow_turns: float = 0.0
    """A frequency with fewer turns within the original positions is stretched in full. 0 means 1."""
    rotary_fast_turns: float = 0.0
    """One with more turns is not stretched. 0 means 4 for `llama3` and 32 for `yarn`."""
    rotary_amplitude: float = 0.0
    """What YaRN multiplies queries and keys by. 0 means 1 + ln(`rotary_factor`) / 10."""
    labels: list[str] = field(default_factory=list)
    """A classifier's labels; a single one names a number to regress on. `task=classify` finds them."""
    mean_pooling: bool = False
    """A BERT that classifies reads the mean of a text's tokens, and not the first, as ModernBERT does."""

    @property
    def is_gated(self) -> bool:
        """Whether the MLP's first layer gives a gate besides its values."""
        return self.activation in ("swiglu", "geglu")

    @property
    def has_head_bias(self) -> bool:
        return self.kind == "bert" and (self.bias or self.head_bias)

    @property
    def rotary_width(self) -> int:
        """How many of a head's columns are turned."""
        return int(self.head_dim * self.rotary_share)

    @property
    def rotary_turns(self) -> tuple[float, float]:
        """The slow and the fast turns of `llama3` or `yarn`."""
        fast = self.rotary_fast_turns or USUAL_FAST_TURNS[self.rotary_scaling]
        return self.rotary_slow_turns or USUAL_SLOW_TURNS, fast

    def window_of(self, layer: int) -> int:
        """That layer's window, or 0 if it is global."""
        return self.window if self.window_pattern[layer % len(self.window_pattern)] == "L" else 0

    def completed(self) -> Self:
        """A checked copy in which each 0 that stands for a derived value is filled in."""
        self._check_each_setting()
        if not self.vocab_size:
            raise ValueError("model.vocab_size is not set")
        if not self.head_dim:
            require_divisor("model.heads", self.heads, "model.hidden", self.hidden)
        gated_width = 64 * math.ceil(8 * self.hidden / (3 * 64))
        full = replace(
            self,
            max_positions=self.max_positions or self.context,
            kv_heads=self.kv_heads or self.heads,
            head_dim=self.head_dim or self.hidden // self.heads,
            mlp_hidden=self.mlp_hidden or (gated_width if self.is_gated else 4 * self.hidden),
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
        return full._with_rotary_completed() if full.position == "rotary" else full

    def _check_each_setting(self) -> None:
        for setting in fields(Architecture):
            name, value = setting.name, getattr(self, setting.name)
            if name in CHOICES and value not in CHOICES[name]:
                raise ValueError(f"model.{name}={value} is unknown; use one of {', '.join(CHOICES[name])}")
            if setting.type in (int, float) and not (value > 0 or value == setting.default == 0):
                raise ValueError(f"model.{name}={value} must be positive")
            if name.endswith("dropout") and value >= 1:
                raise ValueError(f"model.{name}={value} must be below 1")
            for other, allowed in NEEDS.get(name, {}).items():
                if value != setting.default and getattr(self, other) not in allowed:
                    choices = " or ".join(map(str, allowed))
                    raise ValueError(f"model.{name}={value} needs model.{other}={choices}".lower())
        are_names = isinstance(self.labels, list) and all(isinstance(name, str) for name in self.labels)
        if not are_names or len(set(self.labels)) < len(self.labels):
            raise ValueError(f"model.labels={self.labels} must be a list of names that all differ")
        pattern = self.window_pattern
        if not pattern or not set(pattern) <= {"L", "G"}:
            raise ValueError(f"model.window_pattern={pattern} must be made of L (local) and G (global)")
        if not self.window and (pattern != "L" or self.window_position_base):
            raise ValueError("model.window_pattern and model.window_position_base need a model.window")

    def _with_rotary_completed(self) -> Self:
        if self.rotary_share == 1 and self.head_dim % 2:
            raise ValueError(f"model.position=rotary needs an even model.head_dim, not {self.head_dim}")
        if self.rotary_share > 1 or self.rotary_width % 2 or not self.rotary_width:
            raise ValueError(
                f"model.rotary_share={self.rotary_share} must choose an even number of a head's "
                f"{self.head_dim} columns, and at least 2"
            )
        scaling, factor, original = self.rotary_scaling, self.rotary_factor, self.rotary_original_positions
        if scaling == "none":
            return self
        if not factor and not original:
            raise ValueError(
                f"model.rotary_scaling={scaling} needs model.rotary_factor or model.rotary_original_positions"
            )
        if scaling != "linear" and self.rotary_turns[0] >= self.rotary_turns[1]:
            slow, fast = self.rotary_turns
            raise ValueError(f"model.rotary_slow_turns={slow} must be below model.rotary_fast_turns={fast}")
        if scaling == "yarn" and 1 in (self.position_base, self.window_position_base):
            raise ValueError("model.rotary_scaling=yarn needs a model.position_base above 1")
        return replace(
            self,
            rotary_factor=factor or self.max_positions / original,
            rotary_original_positions=original or math.ceil(self.max_positions / factor),
        )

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
