"""`megapos export`: write a run as a folder that transformers loads."""

import argparse

from ..tools.inference import DTYPES, choose_tokenizer


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="megapos export", description="Write a run, with its tokenizer, as a Hugging Face folder."
    )
    add = parser.add_argument
    add("run", metavar="RUN", help="a run folder (its newest good checkpoint), or one checkpoint")
    add("out", metavar="OUT", help="a new or empty folder")
    add("--precision", choices=DTYPES, help="of the written weights (default: as they are stored)")
    add("--tokenizer", metavar="NAME", help="bytes, a hub name or a folder (default: the model's own)")
    args = parser.parse_args(argv)

    import torch

    from megapos.models.huggingface.writer import export
    from megapos.models.pretrained import open_source

    source = open_source(args.run)
    if source.own_class:
        raise ValueError(
            f"model._target_={source.own_class} has no counterpart in transformers; GPT and BERT do"
        )
    source.check_healthy()
    # A Hugging Face model's tokenizer goes with its other files, unchanged.
    own_tokenizer = source.tokenizer and source.run_config
    tokenizer = choose_tokenizer(source, args) if args.tokenizer or own_tokenizer else None
    dtype = getattr(torch, DTYPES[args.precision]) if args.precision else None
    family = export(
        source.architecture,
        source.tensors(),
        args.out,
        tokenizer=tokenizer,
        dtype=dtype,
        origin=source.find_origin(),
    )
    missing = "" if tokenizer or source.tokenizer else "; no tokenizer is known, so name one with --tokenizer"
    print(f"wrote {source.name} to {args.out} as a {family.model_class}{missing}")
