"""`megapos export`: write a run as a folder that transformers loads, or else one that megapos does."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from ..tools.inference import DTYPES, choose_tokenizer
from ..tools.named_classes import add_class_arguments, check_named_classes, import_named_classes

if TYPE_CHECKING:
    from megapos.data.tokenizer import Tokenizer
    from megapos.models.equivalence import Comparison
    from megapos.models.pretrained import Source


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="megapos export",
        description="Write a run, with its tokenizer, as a Hugging Face folder. A model of your own that "
        "transformers would compute differently is written in megapos's format instead.",
    )
    add = parser.add_argument
    add("run", metavar="RUN", help="a run folder (its newest good checkpoint), or one checkpoint")
    add("out", metavar="OUT", help="a new or empty folder")
    add("--precision", choices=DTYPES, help="of the written weights (default: as they are stored)")
    add("--tokenizer", metavar="NAME", help="bytes, a hub name or a folder (default: the model's own)")
    add_class_arguments(parser)
    add("--own-format", action="store_true", help="write all the weights in megapos's format in any case")
    add(
        "--adapter",
        action="store_true",
        help="write a LoRA run's adapters for peft, in place of merging them",
    )
    args = parser.parse_args(argv)

    import torch

    from megapos.models.huggingface.writer import export
    from megapos.models.own_format import export_own_format
    from megapos.models.pretrained import open_source

    source = open_source(args.run)
    if not args.own_format:  # which copies the weights, and so needs no class
        check_named_classes(source, args, ["export", *argv])
    source.check_healthy()
    # A Hugging Face model's tokenizer goes with its other files, unchanged.
    writes_tokenizer = args.tokenizer or (source.tokenizer and (source.is_from_a_run or args.own_format))
    tokenizer = choose_tokenizer(source, args) if writes_tokenizer else None
    dtype = getattr(torch, DTYPES[args.precision]) if args.precision else None
    missing = "" if tokenizer or source.tokenizer else "; no tokenizer is known, so name one with --tokenizer"

    comparison = _compare(source, args, tokenizer)
    if args.adapter:
        _export_adapter(source, args, comparison, tokenizer, dtype)
        return
    if args.own_format or (comparison and comparison.difference):
        export_own_format(source, args.out, tokenizer=tokenizer, dtype=dtype)
        print(f"wrote {source.name} to {args.out} in megapos's format{missing}")
        print("transformers cannot load it. megapos.load_pretrained and the commands can, given its classes.")
    else:
        tensors, origin = comparison.tensors if comparison else source.tensors(), source.find_origin()
        family = export(
            source.architecture, tensors, args.out, tokenizer=tokenizer, dtype=dtype, origin=origin
        )
        print(f"wrote {source.name} to {args.out} as a {family.class_for(source.architecture)}{missing}")
    if comparison:
        print(_verdict(source, comparison))


def _export_adapter(
    source: Source,
    args: argparse.Namespace,
    comparison: Comparison | None,
    tokenizer: Tokenizer | None,
    dtype: Any,
) -> None:
    from megapos.models.huggingface.adapter import export_adapter
    from megapos.models.run_source import RunSource

    if not isinstance(source, RunSource) or source.adapter_scale is None:
        raise ValueError(
            f"{source.name} has no adapters, as it was not trained with lora.rank; drop --adapter"
        )
    if args.own_format or (comparison and comparison.difference):
        raise ValueError("peft can adapt only what transformers computes; drop --adapter or --own-format")
    base, origin = source.checkpoint.manifest.base, source.find_origin()
    if (
        base is None
        or origin is None
        or base["name"] not in (origin.name, f"{origin.name}@{origin.revision}")
    ):
        raise ValueError(
            f"peft needs a base in Hugging Face's format, and {source.name} did not start from one; drop "
            "--adapter, or export the base first and tune that"
        )
    trained, scale = source.checkpoint.tensors("model"), source.adapter_scale
    export_adapter(source.architecture, trained, scale, origin, args.out, tokenizer=tokenizer, dtype=dtype)
    print(f"wrote the adapters of {source.name} to {args.out}, for peft to load on {origin.name}")


def _compare(source: Source, args: argparse.Namespace, tokenizer: Tokenizer | None) -> Comparison | None:
    """The user's model against the stock one, or None if there is nothing to decide."""
    from megapos.models.equivalence import compare_with_stock
    from megapos.models.pretrained import load_pretrained

    if args.own_format or not (args.model_class or args.part):
        return None
    if not source.own_classes:
        raise ValueError(f"{source.name} was trained with no class of your own; export it without naming one")
    model = load_pretrained(source, **import_named_classes(args))
    special_ids = {*tokenizer.special_ids, tokenizer.end_of_text_id} if tokenizer else ()
    return compare_with_stock(model, source.architecture, special_ids)


def _verdict(source: Source, comparison: Comparison) -> str:
    stock = source.architecture.kind.upper()
    if comparison.difference:
        return f"With {source.own_classes}, it is not a plain {stock}: {comparison.difference}."
    left_out = ", ".join(["your code", *comparison.left_out])
    return f"With {source.own_classes}, it gave the logits of a plain {stock}. Left out: {left_out}."
