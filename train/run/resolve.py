"""Fills in what a config leaves to the model's source, the data and the machine, and checks that it fits."""

import copy
import importlib.util
import shlex
from collections.abc import Collection
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import torch

from megapos.data.dataset import knows_tokenizer, tokenizer_for
from megapos.data.tokenizer import load_tokenizer
from megapos.layers.architecture import TRAINING_SETTINGS, Architecture, divisors, require_divisor
from megapos.layers.parts import PART_NAMES
from megapos.models.extension import CHANGEABLE, extended
from megapos.tasks.registry import task_for

from ..engine.model import layout_obstacle
from ..engine.survey import survey_model
from ..settings import costs, hardware
from ..settings.config import DERIVED, Config, ModelConfig, ParallelConfig
from ..settings.importing import check_arguments, import_class
from .opening import data_request
from .planner import Planner

if TYPE_CHECKING:
    from megapos.models.pretrained import Source

CPU_MICRO_BATCH_TOKENS = 4096
LABEL_SETTINGS = ("model.labels", "data.pair_key", "data.label_key", "data.label_type")
# Operations for each CPU core or GPU in a run above which compiling saves more time than it takes.
COMPILE_FLOPS = {"cpu": 1.5e14, "cuda": 3e16}


def resolve(config: Config, stated: Collection[str] = (), launched: int = 0) -> Config:
    """A copy with no `auto` and no 0 that stands for something else.

    Args:
        stated: the keys that the user wrote.
        launched: how many ranks an outside launcher has started, if one has.
    """
    config = copy.deepcopy(config)
    config.check()
    resolve_model(config, stated)
    return resolve_training(config, launched)


def resolve_training(config: Config, launched: int = 0) -> Config:
    """The second half of `resolve`, for a config whose model is complete."""
    config = copy.deepcopy(config)
    check_targets(config)
    if config.log.wandb is not None and importlib.util.find_spec("wandb") is None:
        raise ValueError("log.wandb needs the wandb package; install megapos with its `wandb` extra")
    if config.optim.lr is None:
        config.optim.lr = usual_learning_rate(config)
    train, parallel = config.train, config.parallel
    check_stated_layout(config)
    # A rank of an outside launcher may see only its own GPU.
    train.device = hardware.choose_device(train.device, 1 if launched else parallel.ranks)
    if train.precision == "auto":
        train.precision = hardware.fast_precision(train.device)
    if config.optim.no_decay or config.model.freeze or config.lora.rank:
        survey_model(config)  # to refuse a pattern that matches no parameter
    if train.device == "cuda":
        config = _plan_for_gpus(config, launched)
    else:
        _fill_cpu_layout(config, launched)
    _resolve_compile(config)
    return config


def resolve_model(config: Config, stated: Collection[str] = ()) -> None:
    """Complete `config.model`, from any source, and take the task's values for what is unset."""
    defaults = Config().settings()
    given = {
        key: value for key, value in config.settings().items() if key in stated or value != defaults[key]
    }
    if config.model.init_from is not None:
        _adopt_source(config, stated)
    config.model.vocab_size = config.model.vocab_size or tokenizer_for(config.data).vocab_size
    task = task_for(config.task, config.model)
    if not task.learns_labels:
        if unused := [key for key in LABEL_SETTINGS if given.get(key, defaults[key]) != defaults[key]]:
            raise ValueError(f"{unused[0]} would go unused in task={config.task}; set task=classify")
        config.model.labels = []  # those of `model.init_from`
    usual = task.usual_settings(lambda: data_request(config), given)
    vars(config).update(vars(config.changed({key: usual[key] for key in usual.keys() - given.keys()})))
    config.model = config.model.completed()


def usual_learning_rate(config: Config) -> float:
    """Near the learning rates of GPT-3's smaller models, and a tenth of that to fine-tune all weights."""
    from_scratch = min(6e-3, 0.5 / config.model.hidden)
    tunes_all_weights = config.model.init_from and not config.lora.rank
    return round(from_scratch / 10 if tunes_all_weights else from_scratch, 7)


def _adopt_source(config: Config, stated: Collection[str]) -> None:
    """Take its architecture and its tokenizer, and name the very revision or checkpoint that was opened."""
    from megapos.models.pretrained import open_source

    name = str(config.model.init_from)
    source = open_source(name)
    _adopt_classes(config.model, source)
    source.check_healthy()
    chosen = {
        key: getattr(config.model, key)
        for key, default in asdict(Architecture()).items()
        if getattr(config.model, key) != default
        or (f"model.{key}" in stated and f"model.{key}" not in DERIVED)
    }
    ours, theirs = config.data.tokenizer, source.tokenizer
    if ours and theirs and (new := load_tokenizer(ours)).identity != (old := load_tokenizer(theirs)).identity:
        if not new.extends(old):
            raise ValueError(
                f"data.tokenizer={ours} is not that of model.init_from={name}, with or without added tokens; "
                "leave it unset"
            )
        chosen.setdefault("vocab_size", max(source.architecture.vocab_size, new.vocab_size))
    changes = {key: value for key, value in chosen.items() if key in (*CHANGEABLE, "context")}
    for key, value in asdict(extended(source.architecture, changes)).items():
        if key in TRAINING_SETTINGS and key != "context":
            continue
        if key not in changes and chosen.get(key, value) != value:
            raise ValueError(
                f"model.{key}={chosen[key]} contradicts model.init_from={name}, which has {value}; "
                "leave it unset"
            )
        setattr(config.model, key, value)
    config.data.tokenizer = ours or theirs
    if theirs is None and knows_tokenizer(config.data):  # a checkpoint may have been copied without it
        source.check_tokenizer(tokenizer_for(config.data))
    config.model.init_from = source.name


def _adopt_classes(model: ModelConfig, source: "Source") -> None:
    """The user must name a class for each of the source's. The same class gets its recorded arguments."""
    recorded = source.own_classes
    if missing := recorded.missing(model._target_, model.parts):
        overrides = [f"model._target_={missing.model.target}"] if missing.model else []
        overrides += [f"+model.parts.{name}._target_={part.target}" for name, part in missing.parts.items()]
        raise ValueError(
            f"{source.name} was trained with {missing}, and would compute something else without; set "
            f"{shlex.join(overrides)}, or name other classes there"
        )
    if recorded.model and recorded.model.has_name(str(model._target_)):
        model.args = recorded.model.args | model.args
    for name, part in recorded.parts.items():
        if part.args and part.has_name(model.parts[name]["_target_"]):
            model.parts[name]["args"] = part.args | model.parts[name].get("args", {})


def check_targets(config: Config) -> None:
    """Refuse a class that cannot be imported, that does not fit its `args`, or that replaces no part."""
    model, optim = config.model, config.optim
    if unknown := model.parts.keys() - set(PART_NAMES):
        raise ValueError(f"there is no part {min(unknown)!r}; the parts are {', '.join(PART_NAMES)}")
    arguments = {"model": model.args, "optim": optim.args}
    arguments |= {f"model.parts.{name}": part.get("args", {}) for name, part in model.parts.items()}
    for key, target in config.targets().items():
        if key in arguments:
            check_arguments(key, target, arguments[key])
        else:
            import_class(f"{key}._target_=", target)


def check_stated_layout(config: Config) -> None:
    """Refuse what is wrong whatever is chosen for the rest."""
    parallel, model, train = config.parallel, config.model, config.train
    config.check_layout()
    if obstacle := layout_obstacle(config):
        raise ValueError(obstacle)
    model.check_tensor_size(parallel.tensor or 1)
    if parallel.pipeline > model.layers:
        raise ValueError(
            f"parallel.pipeline={parallel.pipeline} is more than model.layers={model.layers}; lower it"
        )
    require_divisor("parallel.data", parallel.data or 1, "train.global_batch", train.global_batch)
    share = train.global_batch // (parallel.data or 1)
    require_divisor("train.micro_batch", train.micro_batch or 1, "train.global_batch / parallel.data", share)


def _check_launched(parallel: ParallelConfig, launched: int) -> None:
    if launched and parallel.ranks != launched:
        raise ValueError(
            f"the launcher started {launched} ranks, but parallel.tensor={parallel.tensor} x parallel.data="
            f"{parallel.data} x parallel.pipeline={parallel.pipeline} makes {parallel.ranks}; change either"
        )


def _plan_for_gpus(config: Config, launched: int) -> Config:
    """A launcher's ranks must all be used. Of this machine's GPUs, as many as possible are."""
    parallel = config.parallel
    if parallel.tensor and parallel.data:
        parallel.pipeline = parallel.pipeline or 1
        _check_launched(parallel, launched)
    counts = range(launched, launched + 1) if launched else range(torch.cuda.device_count(), 0, -1)
    return Planner(config, torch.cuda.get_device_properties(0).total_memory).choose(counts).config


def _fill_cpu_layout(config: Config, launched: int) -> None:
    """Without a launcher the CPU takes any number of ranks."""
    parallel, model, train = config.parallel, config.model, config.train
    parallel.pipeline, parallel.zero = parallel.pipeline or 1, parallel.zero or 0
    parallel.sequence, train.recompute = bool(parallel.sequence), bool(train.recompute)
    if not parallel.tensor:
        two_divides = launched % (2 * parallel.ranks) == 0 and model.kv_heads % 2 == 0
        parallel.tensor = 2 if two_divides and survey_model(config).suits_tensor_ranks else 1
    parallel.data = parallel.data or max(1, launched // parallel.ranks)
    _check_launched(parallel, launched)
    check_stated_layout(config)
    if not train.micro_batch:
        share, most = train.global_batch // parallel.data, CPU_MICRO_BATCH_TOKENS // model.context
        if parallel.pipeline > 1:  # a pipeline idles less the more micro-batches it has
            most = min(most, share // (4 * parallel.pipeline))
        train.micro_batch = max(size for size in divisors(share) if size <= max(most, 1))


def _resolve_compile(config: Config) -> None:
    train = config.train
    if train.compile is True and not hardware.can_compile(train.device):
        raise ValueError(
            "train.compile=true needs gcc, g++, Python's headers and, on CPU, an install path with no space; "
            "use train.compile=auto"
        )
    if train.compile == "auto":
        workers = hardware.core_count() if train.device == "cpu" else config.parallel.ranks
        flops = costs.token_flops(config) * config.step_tokens * train.steps / workers
        train.compile = flops > COMPILE_FLOPS[train.device] and hardware.can_compile(train.device)


def one_process(config: Config) -> Config:
    """The same experiment with no parallelism of any kind."""
    parallel = replace(config.parallel, tensor=1, data=1, pipeline=1, sequence=False, zero=0)
    return replace(config, parallel=parallel, train=replace(config.train, recompute=False, compile=False))
