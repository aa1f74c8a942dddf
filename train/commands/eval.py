"""`megapos eval`: a model's loss, perplexity and bits a byte on a corpus."""

from __future__ import annotations

import argparse
import json
import math
from dataclasses import replace
from typing import TYPE_CHECKING

from ..tools.inference import choose_tokenizer, model_parser, positive, run_model

if TYPE_CHECKING:
    from megapos.data.config import DataConfig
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
    add("--text-key", metavar="KEY", help="the JSON key or Parquet column (default: the run's, or text)")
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
    tokenizer = choose_tokenizer(source, args)
    total, targets, size = run_model(_measure, source, args, tokenizer, _data_config(source, args, tokenizer))
    loss, bits = total / targets, total / math.log(2) / size
    perplexity = math.inf if loss > 700 else math.exp(loss)
    if args.json:
        print(json.dumps({"loss": loss, "perplexity": perplexity, "bits_per_byte": bits, "tokens": targets}))
    else:
        print(f"loss {loss:.4f}  perplexity {perplexity:.2f}  bits a byte {bits:.4f}  ({targets:,} tokens)")


def _data_config(source: Source, args: argparse.Namespace, tokenizer: Tokenizer) -> DataConfig:
    """The run's `data.` settings, or else the defaults, with the arguments on top."""
    from megapos.data.config import DataConfig

    config = DataConfig(**source.run_config.get("data", {"tokenizer": tokenizer.name}))
    if args.corpus:
        config = replace(config, val=args.corpus, val_samples=None)
    return replace(
        config, text_key=args.text_key or config.text_key, val_samples=args.samples or config.val_samples
    )


def _measure(
    model: Transformer, args: argparse.Namespace, tokenizer: Tokenizer, config: DataConfig
) -> tuple[float, int, int]:
    """The summed loss in nats, the number of targets, and the number of bytes that they spell."""
    import torch

    from megapos.data.batch import IGNORE
    from megapos.data.dataset import Dataset, Validation

    context, masked, vocab_size = args.context, model.kind == "bert", model.architecture.vocab_size
    if config.val is None:
        data = Dataset(
            config, tokenizer, context=context, masked=masked, seed=0, vocab_size=vocab_size
        ).validation
    else:
        data = Validation.open(config, tokenizer, context=context, masked=masked, vocab_size=vocab_size)
    rows, device = args.batch or max(BATCH_TOKENS // context, 1), next(model.parameters()).device
    total, count, size = 0.0, 0, 0
    for first in range(0, data.samples, rows):
        batch = data.batch(first, min(rows, data.samples - first))
        with torch.no_grad():
            total += float(model.batch_loss(batch.map(lambda tensor: tensor.to(device))))
        targets = batch.targets[batch.targets != IGNORE].tolist()
        count += len(targets)
        size += _byte_count(tokenizer, targets)
    if not count:
        raise ValueError("the corpus has no token to predict; give it more text")
    return total, count, size


def _byte_count(tokenizer: Tokenizer, ids: list[int]) -> int:
    """The end of a document counts as one byte, and so does a piece of a character."""
    text = tokenizer.decode(ids).replace(tokenizer.end_of_text, "\n")
    return len(text.replace("\N{REPLACEMENT CHARACTER}", "?").encode())
