"""`megapos eval`: measure a model on some data, in the way that its task says."""

from __future__ import annotations

import argparse
import json
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from megapos.data.config import FORMATS, SPECIAL_TOKEN_RULES, TOKEN_DTYPES, DataConfig

from ..launch.liveness import note_progress
from ..tools.inference import choose_tokenizer, model_parser, positive, run_model
from ..tools.named_classes import check_named_classes
from ..tools.predictions import check_new_file, write_predictions

if TYPE_CHECKING:
    from torch import nn

    from megapos.data.batch import Batch
    from megapos.data.tokenizer import Tokenizer
    from megapos.models.pretrained import Source
    from megapos.tasks.evaluation import Evaluation, Findings
    from megapos.tasks.task import Task

PUBLISHED_CONTEXT, BATCH_TOKENS = 1024, 4096
LABEL_OPTIONS = ("pair_key", "label_key", "predictions")


def _parser() -> argparse.ArgumentParser:
    parser = model_parser(
        "eval",
        "Measure a language model's loss, perplexity and bits a byte, or a classifier's accuracy and F1. "
        "Without data, a run is measured on its own validation split, and any other model on the default "
        "corpus's.",
    )
    add = parser.add_argument
    add("corpus", nargs="*", metavar="DATA", help="text or token files, folders or globs, measured whole")
    add("--data", nargs="+", default=[], metavar="DATA", help="the same, as an option")
    add("--text-key", metavar="KEY", help="the JSON key or the column (default: the run's, or text)")
    add("--pair-key", metavar="KEY", help="that of a classifier's second text (default: the run's)")
    add("--label-key", metavar="KEY", help="that of its label, or '' for none (default: the run's, or label)")
    add("--predictions", metavar="FILE", help="write a classifier's labels to a new .jsonl, .csv or .tsv")
    add("--data-class", metavar="MODULE.CLASS", help="your own dataset, if the run had data._target_")
    add("--format", choices=FORMATS, help="of all the raw files (default: by each file's name)")
    add(
        "--token-dtype", choices=TOKEN_DTYPES, help="of a .bin with no header (default: the run's, or uint16)"
    )
    add("--special-tokens", choices=SPECIAL_TOKEN_RULES, help="as in prepare (default: the run's, or parse)")
    add("--context", type=positive, metavar="N", help="the window (default: the run's, or up to 1024)")
    add("--samples", type=positive, metavar="N", help="measure only N samples, spread evenly")
    add(
        "--batch",
        type=positive,
        metavar="N",
        help=f"samples at a time (default: up to {BATCH_TOKENS} tokens)",
    )
    add("--json", action="store_true", help="print one JSON object")
    return parser


def main(argv: list[str]) -> None:
    args = _parser().parse_intermixed_args(argv)
    args.corpus += args.data

    from megapos.models.pretrained import open_source

    source = open_source(args.source)
    check_named_classes(source, args, ["eval", *argv])
    unused = [name for name in LABEL_OPTIONS if getattr(args, name) is not None]
    if unused and not _task(source).learns_labels:
        raise ValueError(f"--{unused[0].replace('_', '-')} is for a classifier, which {args.source} is not")
    if args.predictions is not None:
        check_new_file(args.predictions)
    architecture = source.architecture
    longest = architecture.context if source.is_from_a_run else PUBLISHED_CONTEXT
    if architecture.labels and source.origin and not source.is_from_a_run:
        longest = source.origin.text_limit or longest  # where transformers' pipeline cuts too
    args.context = args.context or min(architecture.context, longest)
    if args.context > architecture.max_positions:
        raise ValueError(f"--context {args.context} is too long; use {architecture.max_positions} or less")
    config = _data_config(source, args)
    _check_data_class(config, args, argv)
    tokenizer = _tokenizer(source, args, config)
    # Wrong data is refused before the model is loaded.
    for note in _open_evaluation(source, args, config, tokenizer).notes:
        print(note, file=sys.stderr)

    findings = run_model(_measure, source, args, source, config, tokenizer)
    if args.predictions is not None:
        write_predictions(args.predictions, findings.predictions)
    print(json.dumps(findings.values) if args.json else findings.text)


def _task(source: Source) -> Task:
    from megapos.tasks.registry import task_for, usual_task_name

    return task_for(
        source.run_config.get("task") or usual_task_name(source.architecture), source.architecture
    )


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
        config = replace(config, val=args.corpus, val_samples=None, val_fraction=None, format=None)
        config = replace(config, _target_=None, args={}, val_args={})
    keys = "text_key", "pair_key", "label_key", "format", "token_dtype", "special_tokens"
    stated = {key: getattr(args, key) for key in keys if getattr(args, key) is not None}
    config = replace(config, **stated, val_samples=args.samples or config.val_samples)
    if config._target_ is None:
        sources = val_sources(config) or train_sources(config)
        refuse_unused_settings(sources, DataConfig(**stated, cache_dir=config.cache_dir))
    return config


def _check_data_class(config: DataConfig, args: argparse.Namespace, argv: list[str]) -> None:
    if args.data_class and config._target_ is None:
        raise ValueError("--data-class is for the own split of a run that had data._target_; leave it out")
    if config._target_ is not None and not args.data_class:
        command = shlex.join(["megapos", "eval", *argv, "--data-class", config._target_])
        advice = ", with the name of its script in place of __main__" if "__main__" in config._target_ else ""
        raise ValueError(
            f"{args.source} was validated on the dataset {config._target_}, and megapos imports nothing that "
            f"a file names. Name files to measure, or if you trust that code, run this{advice}:\n  {command}"
        )


def _tokenizer(source: Source, args: argparse.Namespace, config: DataConfig) -> Tokenizer | None:
    """None if the model has none, and the data is ids that need none."""
    from megapos.data.opening import tokenizer_is_known, train_sources, val_sources
    from megapos.models.run_source import RunSource

    needed = not config._target_ and tokenizer_is_known(val_sources(config) or train_sources(config), config)
    if _task(source).masks_tokens:  # its mask is the tokenizer's, unless it was trained with none
        needed |= not isinstance(source, RunSource) or source.tokenizer_identity is not None
    return choose_tokenizer(source, args) if needed or args.tokenizer or source.tokenizer else None


def _open_evaluation(
    source: Source, args: argparse.Namespace, config: DataConfig, tokenizer: Tokenizer | None
) -> Evaluation:
    """A run's own split must hold what the run validated on."""
    from megapos.data.tokenizer import load_tokenizer
    from megapos.models.run_source import RunSource
    from megapos.tasks.task import EvaluationRequest

    from ..settings.importing import import_class

    request = EvaluationRequest(
        config,
        tokenizer or load_tokenizer("bytes"),
        replace(source.architecture, context=args.context),
        source.seed,
        import_class("--data-class ", args.data_class) if args.data_class else None,
        recorded=source.checkpoint.manifest.data
        if isinstance(source, RunSource) and not args.corpus
        else None,
        knows_tokenizer=tokenizer is not None,
        wants_predictions=args.predictions is not None,
    )
    evaluation = _task(source).open_evaluation(request)
    if evaluation.differences:
        raise ValueError(
            f"the data of {args.source} has changed: {'; '.join(evaluation.differences)}. Restore it, or "
            f"name the data to measure, as in: megapos eval {args.source} DATA"
        )
    return evaluation


def _measure(
    model: nn.Module,
    args: argparse.Namespace,
    source: Source,
    config: DataConfig,
    tokenizer: Tokenizer | None,
) -> Findings:
    """With the trainer's batches, so that a run's own split gives its `val_loss`."""
    import torch

    from ..run.validation import validation_rounds

    evaluation, device = _open_evaluation(source, args, config, tokenizer), next(model.parameters()).device
    size = args.batch or _usual_batch_size(source, args.context)

    def batches() -> Iterator[Batch]:
        in_thread = args.data_class is None  # a user's dataset may draw from the global generators
        for _, one_round in validation_rounds(
            evaluation.batch, evaluation.samples, size, None, device, in_thread
        ):
            for batch, _ in one_round:
                note_progress()
                yield batch

    with torch.no_grad():
        return evaluation.measure(model, batches(), source.seed)


def _usual_batch_size(source: Source, context: int) -> int:
    """The run's own micro-batch, unless that was sized for a larger device."""
    most = max(BATCH_TOKENS // context, 1)
    return min(most, source.micro_batch or most)
