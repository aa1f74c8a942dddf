"""`megapos export`: write a run as a folder that transformers loads."""

import argparse

from ..tools.inference import DTYPES


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="megapos export", description="Write a run, with its tokenizer, as a Hugging Face folder."
    )
    add = parser.add_argument
    add("run", metavar="RUN", help="a run folder (its newest good checkpoint), or one checkpoint")
    add("out", metavar="OUT", help="a new or empty folder")
    add("--precision", choices=DTYPES, help="of the written weights (default: as they are stored)")
    args = parser.parse_args(argv)

    import torch

    from megapos.data.tokenizer import load_tokenizer
    from megapos.models.huggingface.writer import export
    from megapos.models.pretrained import open_source

    source = open_source(args.run)
    if source.own_class:
        raise ValueError(
            f"model._target_={source.own_class} has no counterpart in transformers; GPT and BERT do"
        )
    tokenizer = load_tokenizer(source.tokenizer) if source.tokenizer else None
    dtype = getattr(torch, DTYPES[args.precision]) if args.precision else None
    family = export(source.architecture, source.tensors(), args.out, tokenizer=tokenizer, dtype=dtype)
    missing = "" if tokenizer else "; it has no tokenizer, since none was found with the weights"
    print(f"wrote {source.name} to {args.out} as a {family.model_class}{missing}")
