"""Fills in what a config leaves to the model's source, the data and the machine, and checks that it fits."""

import copy
import importlib.util
from collections.abc import Collection
from dataclasses import asdict, replace

import torch

from megapos.data.dataset import knows_tokenizer, tokenizer_for
from megapos.data.tokenizer import load_tokenizer
from megapos.layers.architecture import TRAINING_SETTINGS, Architecture, divisors, require_divisor
from megapos.layers.named_draws import works_on_meta
from megapos.models.extension import CHANGEABLE, extended
from megapos.optim.decay import weight_decay_groups

from ..engine.model import construct, layout_obstacle, model_class
from ..settings import costs, hardware
from ..settings.config import DERIVED, Config, ParallelConfig, load_target
from .planner import Planner

CPU_MICRO_BATCH_TOKENS = 4096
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
    _check_extras(config)
    if config.optim.lr is None:
        config.optim.lr = usual_learning_rate(config)
    train, parallel = config.train, config.parallel
    check_stated_layout(config)
    # A rank of an outside launcher may see only its own GPU.
    train.device = hardware.choose_device(train.device, 1 if launched else parallel.ranks)
    if train.precision == "auto":
        train.precision = hardware.fast_precision(train.device)
    if train.device == "cuda":
        config = _plan_for_gpus(config, launched)
    else:
        _fill_cpu_layout(config, launched)
    _resolve_compile(config)
    return config


def resolve_model(config: Config, stated: Collection[str] = ()) -> None:
    """Complete `config.model`, from its source if it has one."""
    if config.model.init_from is not None:
        _adopt_source(config, stated)
    config.model.vocab_size = config.model.vocab_size or tokenizer_for(config.data).vocab_size
    config.model = config.model.completed()


def usual_learning_rate(config: Config) -> float:
    """Near the rates of GPT-3's smaller models."""
    return round(min(6e-3, 0.5 / config.model.hidden) / (10 if config.model.init_from else 1), 7)


def _adopt_source(config: Config, stated: Collection[str]) -> None:
    """Take its architecture and its tokenizer, and name the very revision or checkpoint that was opened."""
    from megapos.models.pretrained import open_source

    name = str(config.model.init_from)
    source = open_source(name)
    source.check_class(config.model._target_)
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


def _check_extras(config: Config) -> None:
    targets = {"model": config.model._target_, "optim": config.optim._target_}
    targets |= {f"model.parts.{name}": part["_target_"] for name, part in config.model.parts.items()}
    for key, target in targets.items():
        try:
            if target is not None:
                load_target(target)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(
                f"{key}._target_={target} cannot be imported ({error}); "
                "install its package, or run from its folder"
            ) from error
    if (config.optim.no_decay or config.model.freeze or config.model.parts) and works_on_meta(
        model_class(config)
    ):
        weight_decay_groups(construct(config, None), 0.0, exclude=config.optim.no_decay)
    if config.log.wandb is not None and importlib.util.find_spec("wandb") is None:
        raise ValueError("log.wandb needs the wandb package; install megapos with its `wandb` extra")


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
        parallel.tensor = 2 if launched % (2 * parallel.ranks) == 0 and model.kv_heads % 2 == 0 else 1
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
