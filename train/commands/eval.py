"""`megapos eval`: a model's loss, perplexity and bits a byte on a corpus."""

from __future__ import annotations

import argparse
import json
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from megapos.data.config import FORMATS, SPECIAL_TOKEN_RULES, TOKEN_DTYPES, DataConfig

from ..tools.inference import choose_tokenizer, model_parser, positive, run_model

if TYPE_CHECKING:
    from megapos.data.dataset import Validation
    from megapos.data.tokenizer import Tokenizer
    from megapos.models.pretrained import Source
    from megapos.models.transformer import Transformer

PUBLISHED_CONTEXT, BATCH_TOKENS = 1024, 4096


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
    add("--batch", type=positive, metavar="N", help=f"windows at a time (default: {BATCH_TOKENS} tokens)")
    add("--json", action="store_true", help="print one JSON object")
    args = parser.parse_intermixed_args(argv)
    args.corpus += args.data

    from megapos.models.pretrained import open_source

    source = open_source(args.source)
    shape = source.architecture
    args.context = args.context or (
        shape.context if source.run_config else min(shape.context, PUBLISHED_CONTEXT)
    )
    if args.context > shape.max_positions:
        raise ValueError(f"--context {args.context} is too long; use {shape.max_positions} or less")
    config = _data_config(source, args)
    tokenizer = _tokenizer(source, args, config)
    _open_validation(source, args, config, tokenizer)  # to refuse wrong data before the model is loaded
    _report(*run_model(_measure, source, args, source, config, tokenizer), as_json=args.json)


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
    if source.architecture.kind == "bert":  # its mask is the tokenizer's, unless it was trained with none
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

    shape = source.architecture
    options: dict[str, Any] = {
        "context": args.context,
        "masked": shape.kind == "bert",
        "vocab_size": shape.vocab_size,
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
    model: Transformer,
    args: argparse.Namespace,
    source: Source,
    config: DataConfig,
    tokenizer: Tokenizer | None,
) -> tuple[float, int, int]:
    """The summed loss in nats, the number of targets, and the bytes that they spell, or 0 if not known."""
    import torch

    from megapos.data.batch import IGNORE

    data = _open_validation(source, args, config, tokenizer)
    rows, device = args.batch or max(BATCH_TOKENS // args.context, 1), next(model.parameters()).device
    total, count, size = 0.0, 0, 0
    for first in range(0, data.samples, rows):
        batch = data.batch(first, min(rows, data.samples - first))
        with torch.no_grad():
            total += float(model.loss(batch.map(lambda tensor: tensor.to(device))).total)
        targets = batch.targets[batch.targets != IGNORE].tolist()
        count += len(targets)
        size += tokenizer.byte_count(targets) if tokenizer else 0
    return total, count, size


def _report(total: float, targets: int, size: int, *, as_json: bool) -> None:
    if not targets:
        raise ValueError("the corpus has no token to predict; give it more text")
    if not math.isfinite(loss := total / targets):
        raise ValueError(f"the loss is {loss}; use --precision fp32, or a checkpoint from before it diverged")
    result = {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss)}
    line = f"loss {loss:.4f}  perplexity {result['perplexity']:.2f}"
    if size:
        result["bits_per_byte"] = total / math.log(2) / size
        line += f"  bits a byte {result['bits_per_byte']:.4f}"
    print(json.dumps(result | {"tokens": targets}) if as_json else f"{line}  ({targets:,} tokens)")
