"""How one of transformers' model types maps to an `Architecture` and to our parameter names."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch

from megapos.layers.architecture import Architecture
from megapos.models.bert import BERT
from megapos.models.gpt import GPT
from megapos.parallel.shard import Shard, named_shards

Config = dict[str, Any]
"""The content of a `config.json`."""

FIELD_TYPES: dict[str, Any] = {entry.name: entry.type for entry in fields(Architecture)}
# Far above any published model's. A number beyond them is damage, on which building the model would stall.
LIMITS = {"vocab_size": 2**24, "max_positions": 2**24, "heads": 2**14, "kv_heads": 2**14, "head_dim": 2**14}
LIMITS |= {"position_base": 10**18}
OTHER_LIMIT = 2**20


@dataclass(frozen=True)
class Family:
    """A declaration that is read one way for import and the other way for export.

    Attributes:
        model_type, model_class: transformers' names for the family and for its language model.
        settings: for each config key, our field and the value that transformers takes if the key is absent.
        training: config keys that only training reads, and our fields. Export writes them; import does not.
        activation_key, activations: the config key that names the activation, and our name for each value.
            Export takes the first that fits.
        implied: our fields that have one value in the whole family.
        required: config keys that megapos does not vary, with the values that mean what it computes.
        aliases: other names of config keys. As in transformers, the alias wins where a config has both.
        written: what export adds, because transformers' default is not what megapos computes.
        window: how many positions some layer of a config looks back at most, or None for all of them.
        prefix: starts the names of the body's tensors, unless the body was saved without its head.
        modules: their name for each of our modules outside the blocks.
        block, block_modules: the name of their blocks, and of the modules in one. Where we fuse several,
            their names are joined by spaces.
        ties: under `tie_word_embeddings`, the tensors that only repeat another.
        transposed: the blocks' matrices are stored as `[in, out]`.
        optional: our modules that a checkpoint may lack.
    """

    model_type: str
    model_class: str
    settings: dict[str, tuple[str, Any]]
    training: dict[str, str]
    activation_key: str
    activations: dict[str, str]
    implied: dict[str, Any]
    required: dict[str, list[Any]]
    prefix: str
    modules: dict[str, str]
    block: str
    block_modules: dict[str, str]
    ties: dict[str, str]
    aliases: dict[str, str] = field(default_factory=dict)
    written: Config = field(default_factory=dict)
    window: Callable[[Config], Any] | None = None
    transposed: bool = False
    optional: tuple[str, ...] = ()

    def read_config(self, config: Config) -> Architecture:
        """The architecture that `config` describes. Raises if megapos would compute anything else."""
        for key, supported in self.required.items():
            if key in config and config[key] not in supported:
                raise ValueError(
                    f"{_show(key, config[key])} is not supported, only {json.dumps(supported[0])}"
                )
        activation = config.get(self.activation_key, next(iter(self.activations)))
        if activation not in list(self.activations):
            choices = ", ".join(self.activations)
            raise ValueError(f"{_show(self.activation_key, activation)} is not supported, only {choices}")
        values = {**self.implied, "activation": self.activations[activation]}
        spellings = {key: alias for alias, key in self.aliases.items() if alias in config}
        for key, (name, default) in self.settings.items():
            key = spellings.get(key, key)
            value = _typed(key, config.get(key, default), name)
            if values.setdefault(name, value) != value:
                twin = next(other for other, (same, _) in self.settings.items() if same == name)
                raise ValueError(f"{_show(key, value)} is not supported unless {twin} is the same")
        window = self.window(config) if self.window else None
        if window is not None and not (type(window) is int and window >= values["max_positions"]):
            raise ValueError(
                f"{_show('sliding_window', window)} is not supported, only a window that covers all "
                f"{values['max_positions']} positions"
            )
        return Architecture(**values, context=values["max_positions"]).completed()

    def write_config(self, shape: Architecture) -> Config:
        """The config of an architecture that has no `obstacles`."""
        return {
            "model_type": self.model_type,
            "architectures": [self.model_class],
            **{key: getattr(shape, name) for key, (name, _) in self.settings.items()},
            **{key: getattr(shape, name) for key, name in self.training.items()},
            self.activation_key: next(
                key for key, ours in self.activations.items() if ours == shape.activation
            ),
            **self.written,
        }

    def obstacles(self, shape: Architecture) -> list[str]:
        """The settings of `shape` that this family cannot express."""
        plain = {"kv_heads": shape.heads, "head_dim": shape.hidden / shape.heads, "token_types": 0}
        plain |= {"post_norm": False, "qk_norm": False, "bias": True, "tied": True}
        free = {name for name, _ in self.settings.values()}
        allowed = {name: [value] for name, value in (plain | self.implied).items() if name not in free}
        allowed["activation"] = list(self.activations.values())
        found = [name for name, values in allowed.items() if getattr(shape, name) not in values]
        if "token_types" in free and not shape.token_types:
            found.append("token_types")
        if self.model_type == "llama" and shape.hidden % shape.heads:  # only its config class insists on this
            found.append("heads")
        return [f"model.{name}={str(getattr(shape, name)).lower()}" for name in found]

    def their_names(self, name: str) -> list[str]:
        """The tensors that make up one of our parameters, in the order of their rows."""
        module, _, leaf = name.rpartition(".")
        if not module.startswith("blocks."):
            return [f"{self.modules[module]}.{leaf}"]
        _, index, inner = module.split(".", 2)
        return [f"{self.block}.{index}.{part}.{leaf}" for part in self.block_modules[inner].split()]

    def is_transposed(self, name: str) -> bool:
        return self.transposed and name.startswith("blocks.") and name.endswith(".weight")

    def part_shapes(self, name: str, shard: Shard) -> dict[str, tuple[int, ...]]:
        """The stored shape of each of `their_names`."""
        names, (rows, *columns) = self.their_names(name), shard.shape
        shapes = [(part, *columns) for part in (shard.parts if len(names) > 1 else [rows])]
        return {
            theirs: shape[::-1] if self.is_transposed(name) else shape
            for theirs, shape in zip(names, shapes, strict=True)
        }


def parameter_shards(shape: Architecture) -> dict[str, Shard]:
    """The description of each parameter of an architecture. A tied one has only its first name."""
    if shape.position != "learned":  # their table is no parameter, and is computed even on the meta device
        shape = replace(shape, context=1, max_positions=1)
    with torch.device("meta"):
        model = (GPT if shape.kind == "gpt" else BERT)(shape)
    shards = named_shards(model)
    return {name: shards[name] for name, _ in model.named_parameters()}


def _show(key: str, value: Any) -> str:
    return f"{key}={json.dumps(value)}"


def _typed(key: str, value: Any, name: str) -> Any:
    """A config's value as our field `name` holds it. Where they derive a size from null, we do from 0."""
    if value is None and name in ("kv_heads", "head_dim", "mlp_hidden"):
        return 0
    kind = FIELD_TYPES[name]
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError(f"{_show(key, value)} must be true or false")
        return value
    if type(value) not in (int, kind) or not value > 0:
        raise ValueError(f"{_show(key, value)} must be a positive {'integer' if kind is int else 'number'}")
    if value > (limit := LIMITS.get(name, OTHER_LIMIT)):
        raise ValueError(f"{_show(key, value)} is too large; the limit is {limit}")
    return float(value) if kind is float else value
