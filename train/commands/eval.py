"""`megapos eval`: a model's loss, perplexity and bits a byte on a corpus."""

from __future__ import annotations

import argparse
import json
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from megapos.data.config import FORMATS, SPECIAL_TOKEN_RULES, TOKEN_DTYPES, DataConfig

from ..launch.liveness import note_progress
from ..tools.inference import choose_tokenizer, model_parser, positive, run_model
from ..tools.named_classes import check_named_classes

if TYPE_CHECKING:
    from torch import nn

    from megapos.data.batch import Batch
    from megapos.data.dataset import Validation
    from megapos.data.tokenizer import Tokenizer
    from megapos.models.pretrained import Source

PUBLISHED_CONTEXT, BATCH_TOKENS = 1024, 4096
LARGEST_EXPONENT = 700  # a float holds little more than e to this power


@dataclass(frozen=True)
class Measurement:
    """What one pass over the data found.

    Attributes:
        sums: `count`, and the sums of the loss and of the model's other metrics.
        is_cross_entropy: the loss is that of all the targets, so that a perplexity follows from it.
        byte_count: of the text that the targets spell, or 0 if that is not known.
    """

    sums: dict[str, float]
    is_cross_entropy: bool
    byte_count: int


def main(argv: list[str]) -> None:
    parser = model_parser(
        "eval",
        "Measure a model's loss, perplexity and bits a byte. Without a corpus, a run is measured on its own "
        "validation split, and any other model on the default corpus's.",
    )
    add = parser.add_argument
    add("corpus", nargs="*", metavar="DATA", help="text or token files, folders or globs, measured whole")
    add("--data", nargs="+", default=[], metavar="DATA", help="the same, as an option")
    add("--text-key", metavar="KEY", help="the JSON key or the column (default: the run's, or text)")
    add("--format", choices=FORMATS, help="of all the raw files (default: by each file's name)")
    add(
        "--token-dtype", choices=TOKEN_DTYPES, help="of a .bin with no header (default: the run's, or uint16)"
    )
    add("--special-tokens", choices=SPECIAL_TOKEN_RULES, help="as in prepare (default: the run's, or parse)")
    add("--context", type=positive, metavar="N", help="the window (default: the run's, or up to 1024)")
    add("--samples", type=positive, metavar="N", help="measure only N windows, spread evenly")
    add(
        "--batch",
        type=positive,
        metavar="N",
        help=f"windows at a time (default: up to {BATCH_TOKENS} tokens)",
    )
    add("--json", action="store_true", help="print one JSON object")
    args = parser.parse_intermixed_args(argv)
    args.corpus += args.data

    from megapos.models.pretrained import open_source

    source = open_source(args.source)
    check_named_classes(source, args, ["eval", *argv])
    architecture = source.architecture
    longest = architecture.context if source.is_from_a_run else PUBLISHED_CONTEXT
    args.context = args.context or min(architecture.context, longest)
    if args.context > architecture.max_positions:
        raise ValueError(f"--context {args.context} is too long; use {architecture.max_positions} or less")
    config = _data_config(source, args)
    tokenizer = _tokenizer(source, args, config)
    _open_validation(source, args, config, tokenizer)  # to refuse wrong data before the model is loaded
    _report(run_model(_measure, source, args, source, config, tokenizer), as_json=args.json)


def _data_config(source: Source, args: argparse.Namespace) -> DataConfig:
    """The run's `data.` settings, or else the defaults, with the arguments on top."""
    from megapos.data.opening import refuse_unused_settings, train_sources, val_sources
    from megapos.models.run_source import RunSource

    from ..storage.paths import located

    config = DataConfig()
    if isinstance(source, RunSource):
        config, directory = source.data_config, source.checkpoint.manifest.directory
        paths = {key: located(getattr(config, key), directory) for key in ("train", "val", "cache_dir")}
        config = replace(config, **paths)
    if args.corpus:
        config = replace(config, val=args.corpus, val_samples=None, format=None)
    keys = "text_key", "format", "token_dtype", "special_tokens"
    stated = {key: getattr(args, key) for key in keys if getattr(args, key)}
    config = replace(config, **stated, val_samples=args.samples or config.val_samples)
    sources = val_sources(config) or train_sources(config)
    refuse_unused_settings(sources, DataConfig(**stated, cache_dir=config.cache_dir))
    return config


def _tokenizer(source: Source, args: argparse.Namespace, config: DataConfig) -> Tokenizer | None:
    """None if the model has none, and the data is token files that need none."""
    from megapos.data.opening import tokenizer_is_known, train_sources, val_sources
    from megapos.models.run_source import RunSource

    needed = tokenizer_is_known(val_sources(config) or train_sources(config), config)
    if not source.architecture.is_causal:  # its mask is the tokenizer's, unless it was trained with none
        needed |= not isinstance(source, RunSource) or source.tokenizer_identity is not None
    return choose_tokenizer(source, args) if needed or args.tokenizer or source.tokenizer else None


def _open_validation(
    source: Source, args: argparse.Namespace, config: DataConfig, tokenizer: Tokenizer | None
) -> Validation:
    """The windows to measure. A run's own split must hold the tokens that the run validated on."""
    from megapos.data.dataset import Dataset, Validation
    from megapos.data.resume import data_differences, validation_differences
    from megapos.data.tokenizer import load_tokenizer
    from megapos.models.run_source import RunSource

    options: dict[str, Any] = {
        "context": args.context,
        "masked": not source.architecture.is_causal,
        "vocab_size": source.architecture.vocab_size,
    }
    if tokenizer and config.val is not None:  # these files are opened alone, and may record no tokenizer
        config = replace(config, tokenizer=tokenizer.name)
    tokenizer = tokenizer or load_tokenizer("bytes")  # it only fills the argument
    if config.val is None:
        data = Dataset(config, tokenizer, seed=0, **options)
        validation = data.validation
    else:
        validation = Validation.open(config, tokenizer, **options)
    if isinstance(source, RunSource) and not args.corpus:
        recorded = source.checkpoint.manifest.data
        if config.val is None:
            differences = data_differences(recorded, data)
        else:
            differences = validation_differences(recorded, validation)
        if differences:
            raise ValueError(
                f"the data of {args.source} has changed: {'; '.join(differences)}. Restore it, or name the "
                f"data to measure, as in: megapos eval {args.source} DATA"
            )
    return validation


def _measure(
    model: nn.Module,
    args: argparse.Namespace,
    source: Source,
    config: DataConfig,
    tokenizer: Tokenizer | None,
) -> Measurement:
    """With the trainer's batches, seeds and sums, so that a run's own split gives its `val_loss`."""
    import torch

    from megapos.data.batch import IGNORE
    from megapos.layers.init import seeded
    from megapos.models.contract import loss_of
    from megapos.models.loss import Totals

    from ..run.validation import validation_rounds

    data, device = _open_validation(source, args, config, tokenizer), next(model.parameters()).device
    batch_size = args.batch or _usual_batch_size(source, args.context)
    totals, target_count, byte_count = Totals(device), 0, 0
    with torch.no_grad():
        for _, batches in validation_rounds(data.batch, data.samples, batch_size, None, device):
            for batch, _ in batches:
                note_progress()
                with seeded(device, source.seed, batch.first_sample):
                    totals.add(loss_of(model, batch))
                targets = batch.targets[batch.targets != IGNORE].tolist()
                target_count += len(targets)
                byte_count += tokenizer.byte_count(targets) if tokenizer else 0
        sums = totals.read()
        first = data.batch(0, min(batch_size, data.samples)).map(lambda tensor: tensor.to(device))
        is_cross_entropy = sums["count"] == target_count and _is_cross_entropy(model, first)
    return Measurement(sums, is_cross_entropy, byte_count)


def _usual_batch_size(source: Source, context: int) -> int:
    """The run's own micro-batch, unless that was sized for a larger device."""
    most = max(BATCH_TOKENS // context, 1)
    return min(most, source.micro_batch or most)


def _is_cross_entropy(model: nn.Module, batch: Batch) -> bool:
    """Whether the model's loss on this batch is the cross entropy of its logits."""
    from megapos.layers.init import seeded
    from megapos.models.contract import loss_from_logits, loss_of
    from megapos.models.stock_code import has_stock_loss

    if has_stock_loss(model):
        return True
    with seeded(batch.tokens.device):
        own = loss_of(model, batch)
    try:
        with seeded(batch.tokens.device):
            plain = loss_from_logits(model, batch)
    except Exception:  # a model with its own loss may have any kind of `forward`, or none
        return False
    return math.isclose(own.total, plain.total, rel_tol=1e-5)


def _report(measured: Measurement, *, as_json: bool) -> None:
    from megapos.models.loss import means

    count, metrics = measured.sums["count"], means(measured.sums)
    if not count:
        raise ValueError("the corpus has no token to predict; give it more text")
    if not math.isfinite(loss := metrics.pop("loss")):
        raise ValueError(f"the loss is {loss}; use --precision fp32, or a checkpoint from before it diverged")
    result: dict[str, float] = {"loss": loss}
    shown = [f"loss {loss:.4f}"]
    if measured.is_cross_entropy:
        result["perplexity"] = math.inf if loss > LARGEST_EXPONENT else math.exp(loss)
        shown.append(f"perplexity {result['perplexity']:.2f}")
    if measured.is_cross_entropy and measured.byte_count:
        result["bits_per_byte"] = measured.sums["loss"] / math.log(2) / measured.byte_count
        shown.append(f"bits a byte {result['bits_per_byte']:.4f}")
    result["tokens"] = int(count) if count.is_integer() else count
    for name, value in metrics.items():
        result[f"val_{name}" if name in result else name] = value
        shown.append(f"{name} {value:.4f}")
    unit = "tokens" if measured.is_cross_entropy else "terms of the model's own loss"
    print(json.dumps(result) if as_json else f"{'  '.join(shown)}  ({result['tokens']:,} {unit})")
