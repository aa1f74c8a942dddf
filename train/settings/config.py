"""The typed schema behind the Hydra tree. It imports no torch, so that `--help` answers at once."""

import copy
import math
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any, cast

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, OmegaConf

from megapos.data.config import DataConfig
from megapos.layers.architecture import Architecture
from megapos.optim.schedule import SCHEDULES

from .entries import check_entry, named_callbacks


@dataclass
class ModelConfig(Architecture):
    init_from: str | None = None
    """Start from the weights of a hub name, a Hugging Face folder or a run. It sets the architecture.

    A run records the very revision or checkpoint that it opened.
    """
    _target_: str | None = None
    """Your own model class, called as `cls(architecture, group=group, **args)`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for `_target_`."""
    parts: dict[str, Any] = field(default_factory=dict)
    """Your own `attention`, `mlp` or `norm` in every block, each given by its `_target_` and any `args`."""
    freeze: list[str] = field(default_factory=list)
    """Patterns of the names of parameters that do not train, such as `embeddings.*`."""


@dataclass
class LoraConfig:
    rank: int = 0
    """The rank of the low-rank adapters, which train in place of the model's weights. 0 is off."""
    alpha: float | None = None
    """The adapters are scaled by `alpha / rank`. None is twice the rank."""
    targets: list[str] = field(default_factory=list)
    """The layers to adapt, such as `attention.*` or `q_proj`. By default, all linear ones but the head."""
    train: list[str] = field(default_factory=list)
    """Patterns of the names of further parameters that train, such as `*norm*`."""


@dataclass
class OptimConfig:
    name: str = "adamw"
    """`adamw`, or `muon` for the hidden matrices with AdamW for the rest."""
    lr: float | None = None
    """The peak learning rate. None is 0.5 / `model.hidden`, at most 0.006; a tenth of that to fine-tune."""
    weight_decay: float = 0.1
    """Decoupled weight decay. It applies to matrices alone."""
    no_decay: list[str] = field(default_factory=list)
    """Patterns of further parameter names that do not decay."""
    clip: float = 1.0
    """The largest gradient norm. 0 turns clipping off."""
    warmup: int = 50
    """The number of steps over which the learning rate rises."""
    schedule: str = "cosine"
    """How the learning rate falls: `cosine`, `linear` or `constant`."""
    decay_share: float = 1.0
    """The share of the steps after warm-up, at their end, over which the learning rate falls.

    Below 1, the schedule is warmup-stable-decay.
    """
    floor: float = 0.1
    """The final learning rate as a share of the peak."""
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    """AdamW's decay rates for its two moments."""
    eps: float = 1e-8
    """AdamW's epsilon."""
    momentum: float = 0.95
    """Muon's momentum."""
    adamw_lr_scale: float = 1.0
    """AdamW's learning rate as a multiple of `lr`. Beside Muon it needs a smaller one."""
    embedding_lr_scale: float = 1.0
    """An untied token embedding's learning rate as a multiple of AdamW's."""
    _target_: str | None = None
    """Your own optimizer class, called as `cls(groups, lr=lr, **args)` in place of AdamW."""
    args: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for `_target_`."""

    @property
    def peak_lr(self) -> float:
        assert self.lr is not None, "the config is not resolved"
        return self.lr


@dataclass
class ParallelConfig:
    """What is left at 0 or None is chosen: on GPUs by the planner, as the fastest layout that fits."""

    tensor: int = 0
    """Ranks that split each layer. On CPU, 0 means 2 if the heads and the ranks are even, or else 1."""
    data: int = 0
    """Ranks that split each batch. On CPU, 0 means the remaining launched ranks, or 1."""
    pipeline: int = 0
    """Stages that split the sequence of layers. On CPU, 0 means 1."""
    sequence: bool | None = None
    """Sequence parallelism: between linear layers, split the tokens over the tensor ranks."""
    zero: int | None = None
    """The ZeRO level. Data ranks split: 0 nothing, 1 the optimizer, 2 gradients too, 3 weights too."""

    @property
    def zero_level(self) -> int:
        return self.zero or 0

    @property
    def ranks(self) -> int:
        """What is still to be chosen counts as 1."""
        return (self.tensor or 1) * (self.data or 1) * (self.pipeline or 1)


@dataclass
class TrainConfig:
    steps: int = 800
    """The length of the run and of its schedule."""
    stop_at: int | None = None
    """Stop after this step, on the schedule of the whole run."""
    global_batch: int = 24
    """Samples in a step, over all ranks."""
    micro_batch: int = 0
    """Samples in one forward pass of a rank. Gradient accumulation makes up `global_batch`.

    0 picks a size that fits. It never changes the result.
    """
    seed: int = 0
    """Decides the initial weights, the order of samples, the masks and the dropout."""
    device: str = "auto"
    """`auto`, `cpu` or `cuda`."""
    precision: str = "auto"
    """`fp32`, `bf16`, `fp16`, or `auto` for bf16 where the hardware is fast at it. Masters are fp32."""
    compile: bool | str = "auto"
    """Compile the blocks: true, false, or `auto` for runs long enough to repay it."""
    recompute: bool | None = None
    """Activation checkpointing: run each block again in the backward pass. None lets the planner choose."""
    log_every: int = 10
    """Steps between lines of metrics. Only then does the host wait for the device."""
    eval_every: int = 400
    """Steps between validations. 0 validates at the end alone."""
    max_skipped: int = 50
    """The run fails after this many steps in a row with a non-finite loss or gradient."""
    sample_tokens: int = 200
    """The length of the text that a small GPT writes at the end."""


@dataclass
class CheckpointConfig:
    every: int = 400
    """Steps between checkpoints. 0 saves at the end alone."""
    keep: int = 2
    """How many of the newest checkpoints stay. The newest healthy one always does. 0 keeps all."""


@dataclass
class LaunchConfig:
    timeout: float = 1800.0
    """Seconds without progress after which a rank counts as stalled."""
    restarts: int = 0
    """How many times a failed job starts again from its last checkpoint."""
    shared_memory: bool = True
    """CPU ranks that megapos starts on Linux talk through shared memory. False leaves it all to gloo."""


@dataclass
class LogConfig:
    tensorboard: bool = True
    """Write TensorBoard events to `tensorboard/` in the run folder."""
    wandb: str | None = None
    """The Weights & Biases project to log to. It needs the `wandb` extra."""
    profile: int = 0
    """Write a torch profiler trace of this many steps to `profile/`, after three to warm up."""


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    launch: LaunchConfig = field(default_factory=LaunchConfig)
    log: LogConfig = field(default_factory=LogConfig)
    task: str = "pretrain"
    """What is learned. `pretrain` is the next token for a GPT, and masked tokens for a BERT.

    `chat` teaches a GPT to answer, and `classify` teaches either to label texts.
    """
    callbacks: Any = None
    """Your own classes that follow the run, as a list or by name, each with its `_target_` and any `args`."""
    run_dir: str | None = None
    """The run's folder. None makes a new one under `runs/`; one that holds a run is resumed."""

    @classmethod
    def parse(cls, settings: Any) -> "Config":
        """Check the keys and types of a mapping or a `DictConfig`."""
        if OmegaConf.is_config(settings):
            settings = OmegaConf.to_container(_without_unneeded_corpus(settings), throw_on_missing=True)
        typed = OmegaConf.merge(OmegaConf.structured(cls), _with_whole_numbers(settings))
        return cast(Config, OmegaConf.to_object(typed))

    def settings(self) -> dict[str, Any]:
        """A copy of each setting but `run_dir`, under a key such as `train.steps`, `model.args` or `task`."""
        return settings_in(asdict(self))

    def changed(self, settings: Mapping[str, Any]) -> "Config":
        """A copy with other values for some of its `settings`."""
        config = copy.deepcopy(self)
        for key, value in settings.items():
            section, _, name = key.rpartition(".")
            setattr(getattr(config, section) if section else config, name, copy.deepcopy(value))
        return config

    def targets(self) -> dict[str, str]:
        """Every class of the user's that the run imports, under a key such as `data` or `callbacks.stop`."""
        named = {section: getattr(self, section)._target_ for section in SECTIONS_WITH_CLASS}
        for key, entry in self._class_entries().items():
            check_entry(key, entry)
            named[key] = entry["_target_"]
        return {key: target for key, target in named.items() if target is not None}

    def _class_entries(self) -> dict[str, Any]:
        parts = {f"model.parts.{name}": entry for name, entry in self.model.parts.items()}
        return parts | {f"callbacks.{name}": entry for name, entry in named_callbacks(self.callbacks).items()}

    @property
    def last_step(self) -> int:
        return min(self.train.steps, self.train.stop_at or self.train.steps)

    @property
    def micro_batches(self) -> int:
        """Forward passes of a rank in a step."""
        return self.train.global_batch // (self.parallel.data * self.train.micro_batch)

    @property
    def step_tokens(self) -> int:
        return self.train.global_batch * self.model.context

    def check(self) -> None:
        """Refuse values that are wrong whatever the model, the data and the machine."""
        self.data.check()
        if not self.lora.rank and self.lora != LoraConfig():
            raise ValueError("the `lora.` settings would go unused with lora.rank=0; give a rank, such as 16")
        for key, entry in self._class_entries().items():
            if self.run_dir is None:
                check_entry(key, entry)
            elif entry is not None:  # it may go on top of the folder's entry, which null removes
                check_entry(key, entry, needs_target=False)
        for key, value in flatten(asdict(self)).items():
            if key in _CHOICES and value is not None and value not in _CHOICES[key]:
                choices = ", ".join(str(choice).lower() for choice in _CHOICES[key])
                raise ValueError(f"{key}={value} is unknown; use one of {choices}")
            if type(value) in (int, float) and key.count(".") == 1 and not key.startswith("data."):
                positive = key in _POSITIVE
                if not (value > 0 if positive else value >= 0) or math.isinf(value):
                    raise ValueError(f"{key}={value} must be {'above 0' if positive else '0 or more'}")
                if key in _SHARES and value > 1:
                    raise ValueError(f"{key}={value} must be between 0 and 1")
        if len(self.optim.betas) != 2 or not all(0 <= beta < 1 for beta in self.optim.betas):
            raise ValueError(f"optim.betas={self.optim.betas} must be two numbers from 0 to below 1")

    def check_layout(self) -> None:
        """Refuse layout settings that contradict each other."""
        if self.parallel.pipeline > 1 and self.parallel.zero == 3:
            raise ValueError(
                "parallel.zero=3 cannot run with parallel.pipeline above 1, where a stage has several "
                "micro-batches under way at once; use parallel.zero=1 or 2"
            )


SECTIONS = tuple(section.name for section in fields(Config) if is_dataclass(section.type))
# Every stored config has these. One that is older than a section gets its defaults.
FIRST_SECTIONS = ("model", "data", "optim", "parallel", "train", "checkpoint", "launch", "log")
TOP_LEVEL = ("task", "callbacks")  # the settings that are in no section
SECTIONS_WITH_CLASS = ("model", "data", "optim")  # these have a `_target_` and `args`
# These decide how the ranks share the work, and never the result.
LAYOUT = (*(f"parallel.{key.name}" for key in fields(ParallelConfig)), "train.micro_batch", "train.recompute")
# At 0, these follow from the other settings.
DERIVED = (
    *("model.vocab_size", "model.max_positions", "model.kv_heads", "model.head_dim", "model.mlp_hidden"),
    *("model.embedding_std", "model.sinusoid_amplitude"),
)

_CHOICES: dict[str, tuple] = {
    "optim.name": ("adamw", "muon"),
    "optim.schedule": SCHEDULES,
    "parallel.zero": (0, 1, 2, 3),
    "train.device": ("auto", "cpu", "cuda"),
    "train.precision": ("auto", "fp32", "bf16", "fp16"),
    "train.compile": ("auto", True, False),
}
_SHARES = {"optim.decay_share", "optim.floor", "optim.momentum"}
_POSITIVE = {"launch.timeout", "optim.eps", "lora.alpha"} | {
    f"train.{name}" for name in ("steps", "stop_at", "global_batch", "log_every", "max_skipped")
}


def stands_for_itself(key: str, value: Any) -> bool:
    """False for a value that asks megapos to choose one."""
    return value not in (None, "auto") and not (key in (*DERIVED, *LAYOUT) and not value)


def settings_in(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `Config.settings` that a config of nested dicts has."""
    found = {f"{name}.{key}": value for name in SECTIONS for key, value in tree.get(name, {}).items()}
    return found | {key: tree[key] for key in TOP_LEVEL if key in tree}


def _without_unneeded_corpus(settings: Any) -> Any:
    """Some recipes demand a `data.train`, and a dataset of the user's takes its place."""
    data: Any = settings.get("data") if OmegaConf.is_dict(settings) else None
    if OmegaConf.is_dict(data) and OmegaConf.is_missing(data, "train") and OmegaConf.select(data, "_target_"):
        return OmegaConf.merge(settings, {"data": {"train": None}})
    return settings


def _with_whole_numbers(settings: dict[str, Any]) -> dict[str, Any]:
    """Hydra and YAML read `1e7` as a float, which the schema would refuse for a count."""
    settings, defaults = copy.deepcopy(settings), Config()
    for name in SECTIONS:
        if not isinstance(section := settings.get(name), dict):
            continue
        for key in fields(getattr(defaults, name)):
            value = section.get(key.name)
            is_exact = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
            if is_exact and key.type in (int, int | None):
                section[key.name] = int(section[key.name])
    return settings


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted keys, as overrides spell them."""
    flat = {}
    for key, value in tree.items():
        flat.update(
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
        )
    return flat


def load_target(name: str) -> Any:
    """The class that a `_target_` names. The current folder counts, as it does under `python -m`."""
    if "" not in sys.path:
        sys.path.append("")
    return pkgutil.resolve_name(name)


# Hydra gets the keys and their defaults, and `Config.parse` checks the types. The `data` group decides
# whether there is a default corpus or the user must name one.
SCHEMA_NAME = "megapos_schema"
ConfigStore.instance().store(name=SCHEMA_NAME, node=asdict(Config(data=DataConfig(train=MISSING))))
