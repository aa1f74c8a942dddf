"""How one of transformers' model types maps to an `Architecture` and to our parameter names."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import torch

from megapos.layers.architecture import TRAINING_SETTINGS, Architecture
from megapos.models.huggingface.labels import CLASS_SUFFIX, read_labels, write_labels
from megapos.models.kinds import stock_class
from megapos.parallel.shard import Shard, named_shards

ConfigJson = dict[str, Any]
"""The content of a `config.json`."""
Values = dict[str, Any]
"""Some fields of an `Architecture`."""

FIELD_TYPES: dict[str, Any] = {entry.name: entry.type for entry in fields(Architecture)}
# Far above any published model's. A number beyond them is damage, on which building the model would stall.
LIMITS = {"vocab_size": 2**24, "max_positions": 2**24, "heads": 2**14, "kv_heads": 2**14, "head_dim": 2**14}
LIMITS |= {"layers": 2**14, "window": 2**24, "rotary_original_positions": 2**24, "position_base": 10**18}
OTHER_LIMIT = 2**20

# Transformers' names of activations, with ours.
GELU = dict.fromkeys(["gelu", "gelu_python"], "gelu")
TANH_GELU = dict.fromkeys(
    ["gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"], "gelu_tanh"
)
OFF = [False, None]


@dataclass(frozen=True)
class Translation:
    """Between several config keys and several of our fields, where they do not match one to one.

    Attributes:
        fields: those of ours that it can express.
        keys: every key that it reads. An export that writes them anew drops the source's.
        read: from a config, and the fields that have been read so far.
    """

    fields: tuple[str, ...]
    keys: tuple[str, ...]
    read: Callable[[ConfigJson, Values], Values]
    write: Callable[[Architecture], ConfigJson]


@dataclass(frozen=True)
class Family:
    """A declaration that is read one way for import and the other way for export.

    Attributes:
        model_type: transformers' name for the family.
        class_prefix, language_model: the first starts the names of its classes, as in `LlamaModel` and
            `LlamaForSequenceClassification`. The second ends that of its language model.
        base_model_prefix: the attribute in which a class with a head holds the body.
        settings: for each config key, our field and the value that transformers takes if the key is absent.
        rotary, translations: the rotary positions, and other settings that take more than a new name.
        training: config keys that only training reads, and our fields. Export writes them; import does not.
        activation_key, activations: the config key that names the activation, and our name for each value.
            Export takes the first that fits.
        implied: our fields that have one value in the whole family. Those that nothing names have their
            defaults.
        required: config keys that megapos does not vary, with the values that mean what it computes.
        accepts: for some of our fields, a further condition that export must meet.
        aliases: other names of config keys. As in transformers, the alias wins where a config has both.
        modules: their name within the body for each of our modules outside the blocks.
        head_modules: the same for those outside the body. None means that they have no such module.
        block, block_modules: the name of their blocks, and of the modules in one. Where we fuse several,
            their names are joined by spaces.
        ties: under `tie_word_embeddings`, the tensors that only repeat a parameter, with our name for it.
        spellings: parts of tensors' names that some files have, with what stands for them here.
        transposed: the blocks' matrices are stored as `[in, out]`.
        qkv_by_head: the fused rows are each head's query, key and value in turn. Ours are all the queries,
            then all the keys, then all the values.
        optional: our modules that a checkpoint may lack.
    """

    model_type: str
    class_prefix: str
    language_model: str
    base_model_prefix: str
    settings: dict[str, tuple[str, Any]]
    training: dict[str, str]
    activation_key: str
    activations: dict[str, str]
    implied: Values
    required: dict[str, list[Any]]
    modules: dict[str, str]
    head_modules: dict[str, str | None]
    block: str
    block_modules: dict[str, str]
    ties: dict[str, str]
    rotary: Translation | None = None
    translations: tuple[Translation, ...] = ()
    accepts: dict[str, Callable[[Architecture], bool]] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)
    transposed: bool = False
    qkv_by_head: bool = False
    optional: tuple[str, ...] = ()

    @property
    def model_class(self) -> str:
        """Transformers' class for the language model."""
        return self.class_prefix + self.language_model

    def class_for(self, architecture: Architecture) -> str:
        """Transformers' class for the language model, or for the classifier if there are labels."""
        return self.class_prefix + CLASS_SUFFIX if architecture.labels else self.model_class

    @property
    def all_translations(self) -> tuple[Translation, ...]:
        return (self.rotary, *self.translations) if self.rotary else self.translations

    def read_config(self, config: ConfigJson) -> Architecture:
        """The architecture that `config` describes. Raises if megapos would compute anything else."""
        for key, supported in self.required.items():
            if key in config and config[key] not in supported:
                raise ValueError(
                    f"{show(key, config[key])} is not supported, only {json.dumps(supported[0])}"
                )
        activation = config.get(self.activation_key, next(iter(self.activations)))
        if activation not in list(self.activations):
            choices = ", ".join(self.activations)
            raise ValueError(f"{show(self.activation_key, activation)} is not supported, only {choices}")
        values = {**self.implied, "activation": self.activations[activation]}
        used_aliases = {key: alias for alias, key in self.aliases.items() if alias in config}
        for key, (name, default) in self.settings.items():
            key = used_aliases.get(key, key)
            value = typed(key, config.get(key, default), name)
            if values.setdefault(name, value) != value:
                first_key = next(other for other, (same, _) in self.settings.items() if same == name)
                raise ValueError(f"{show(key, value)} is not supported unless {first_key} is the same")
        for translation in self.all_translations:
            values |= translation.read(config, values)
        return Architecture(**values, context=values["max_positions"], labels=read_labels(config)).completed()

    def write_config(self, architecture: Architecture) -> ConfigJson:
        """The config of an architecture that has no `obstacles`."""
        activation = next(key for key, ours in self.activations.items() if ours == architecture.activation)
        config = {
            "model_type": self.model_type,
            "architectures": [self.class_for(architecture)],
            **{key: getattr(architecture, name) for key, (name, _) in self.settings.items()},
            **{key: getattr(architecture, name) for key, name in self.training.items()},
            self.activation_key: activation,
            **write_labels(architecture.labels),
        }
        for translation in self.all_translations:
            config |= translation.write(architecture)
        return config

    def obstacles(self, architecture: Architecture) -> list[str]:
        """The settings of a completed architecture that this family cannot express."""
        free = {name for name, _ in self.settings.values()}
        free.update(*(translation.fields for translation in self.all_translations))
        free.update(TRAINING_SETTINGS, ["labels"])
        free.update(["position_base", "sinusoid_amplitude"])  # a table has no use for these
        derived = {"kv_heads": architecture.heads, "head_dim": architecture.hidden / architecture.heads}
        fixed = asdict(Architecture()) | derived | self.implied
        allowed = {name: [value] for name, value in fixed.items() if name not in free}
        allowed["activation"] = list(self.activations.values())
        found = [name for name, values in allowed.items() if getattr(architecture, name) not in values]
        found += [name for name, accepts in self.accepts.items() if not accepts(architecture)]
        return [f"model.{name}={json.dumps(getattr(architecture, name))}".replace('"', "") for name in found]

    def their_names(self, name: str) -> list[str]:
        """The tensors that make up one of our parameters, in the order of their rows. There may be none."""
        module, _, leaf = name.rpartition(".")
        if module in self.head_modules:
            return [f"{self.head_modules[module]}.{leaf}"] if self.head_modules[module] else []
        if module in self.modules:
            return [f"{self.base_model_prefix}.{self.modules[module]}.{leaf}"]
        _, index, inner = module.split(".", 2)
        block = f"{self.base_model_prefix}.{self.block}.{index}"
        return [f"{block}.{part}.{leaf}" for part in self.block_modules[inner].split()]

    def is_transposed(self, name: str) -> bool:
        return self.transposed and name.startswith("blocks.") and name.endswith(".weight")

    def is_by_head(self, name: str) -> bool:
        return self.qkv_by_head and ".attention.qkv." in name

    def part_shapes(self, name: str, shard: Shard) -> dict[str, tuple[int, ...]]:
        """The stored shape of each of `their_names`."""
        names, (rows, *columns) = self.their_names(name), shard.shape
        shapes = [(part, *columns) for part in (shard.parts if len(names) > 1 else [rows])]
        return {
            theirs: shape[::-1] if self.is_transposed(name) else shape
            for theirs, shape in zip(names, shapes, strict=True)
        }


def parameter_shards(architecture: Architecture) -> dict[str, Shard]:
    """The description of each parameter of an architecture. A tied one has only its first name."""
    # The table of sinusoids is no parameter, and is filled even on the meta device.
    if architecture.position == "sinusoid":
        architecture = replace(architecture, context=1, max_positions=1)
    with torch.device("meta"):
        model = stock_class(architecture)(architecture)
    shards = named_shards(model)
    return {name: shards[name] for name, _ in model.named_parameters()}


def show(key: str, value: Any) -> str:
    """A setting as an error quotes it."""
    return f"{key}={json.dumps(value)}"


def typed(key: str, value: Any, name: str) -> Any:
    """A config's value as our field `name` holds it. Where they derive a size from null, we do from 0."""
    if value is None and name in ("kv_heads", "head_dim", "mlp_hidden"):
        return 0
    kind = FIELD_TYPES[name]
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError(f"{show(key, value)} must be true or false")
        return value
    if type(value) not in (int, kind) or not value > 0:
        raise ValueError(f"{show(key, value)} must be a positive {'integer' if kind is int else 'number'}")
    if value > (limit := LIMITS.get(name, OTHER_LIMIT)):
        raise ValueError(f"{show(key, value)} is too large; the limit is {limit}")
    return float(value) if kind is float else value
