"""What can be learnt about a config's model before any rank starts, by building it with no memory."""

import math
from dataclasses import dataclass, replace
from typing import Any

from megapos.layers.named_draws import works_on_meta
from megapos.models.stock_code import has_stock_forward, has_stock_loss

from ..settings.config import Config, LoraConfig
from .description import Description, describe
from .model import construct


@dataclass(frozen=True)
class Survey:
    """A model's parameters, and what is known of its code.

    Attributes:
        output_modules: the children that only the last pipeline stage holds.
        holds_logits: its loss may hold all the logits of a micro-batch.
        has_known_passes: no code of the user's runs in its passes. Then its activations are known, and a
            pipeline, ZeRO-3, sequence parallelism and activation checkpointing are known to suit it.
        suits_tensor_ranks: nor does any run in its constructor, where it might take a shard for the whole.
        problem: why it could not be built. The stock model's parameters stand in for its own then.
    """

    descriptions: list[Description]
    output_modules: tuple[str, ...]
    holds_logits: bool = True
    has_known_passes: bool = False
    suits_tensor_ranks: bool = False
    problem: str | None = None

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(one.shard.shape) for one in self.descriptions)

    @property
    def trained_count(self) -> int:
        return sum(math.prod(one.shard.shape) for one in self.descriptions if one.trains)


class _OneRank:
    """Stands in for a tensor group, so that sharded parameters can be told from replicated ones."""

    def size(self) -> int:
        return 1

    def rank(self) -> int:
        return 0


def survey_model(config: Config) -> Survey:
    """The config's model and precision must be resolved. A wrong pattern of parameter names raises."""
    model, optim = replace(config.model, freeze=[]), replace(config.optim, no_decay=[])
    plain = replace(config, model=model, optim=optim, lora=LoraConfig())
    try:
        survey = _survey(plain)
    except Exception as error:
        # A constructor may need real values or real ranks. If it is simply wrong, the ranks will say so.
        problem = f"{type(error).__name__}: {error}".splitlines()[0]
        stock = _survey(replace(plain, model=replace(model, _target_=None, args={}, parts={})))
        return Survey(stock.descriptions, stock.output_modules, problem=problem)
    return _survey(config) if config != plain else survey


def _survey(config: Config) -> Survey:
    group: Any = _OneRank()
    model = construct(config, group, on_meta=True)
    has_base = config.lora.rank > 0 and config.model.init_from is not None
    descriptions = describe(model, config, base=dict(model.named_parameters()) if has_base else ())
    has_known_passes = has_stock_forward(model) and has_stock_loss(model)
    return Survey(
        [descriptions[name] for name, _ in model.named_parameters()],
        getattr(model, "output_modules", ()),
        holds_logits=not has_stock_loss(model),
        has_known_passes=has_known_passes,
        suits_tensor_ranks=has_known_passes and works_on_meta(type(model)),
    )
