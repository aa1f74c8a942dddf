"""`megapos prepare`: tokenize a corpus into Megatron's indexed format."""

import argparse
from pathlib import Path

from megapos.data.indexed import BIN, IDX, META
from megapos.data.prepare import prepare
from megapos.data.sources import find_files
from megapos.data.tokenizer import load_tokenizer


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="megapos prepare", description="Tokenize a corpus into Megatron's indexed format."
    )
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="text, JSON Lines or Parquet files, folders or globs")
    add("--output", required=True, metavar="PREFIX", help=f"writes PREFIX{BIN}, PREFIX{IDX} and PREFIX{META}")
    add("--tokenizer", default="bytes", metavar="NAME", help="bytes (the default), a hub name or a folder")
    add("--text-key", default="text", metavar="KEY", help="the JSON key or Parquet column (default: text)")
    add("--end-of-text", metavar="TOKEN", help="ends each document (default: the tokenizer's own)")
    args = parser.parse_args(argv)

    prefix = args.output.removesuffix(BIN)
    if not prefix or prefix.endswith("/"):
        raise ValueError(f"--output {args.output!r} must end in a name for the files, as in {prefix}corpus")
    names = [f"{name}/" if name and Path(name).is_dir() else name for name in args.inputs]  # never a prefix
    paths = list(dict.fromkeys(path for name in names for path in find_files(name)))
    for path in paths:
        if path.suffix == BIN:
            raise ValueError(f"{path} is tokenized already; train on it with data.train={path}")
    tokenizer = load_tokenizer(args.tokenizer, args.end_of_text)
    written = prepare(paths, Path(prefix + BIN).expanduser(), tokenizer, args.text_key)
    print(
        f"wrote {prefix}{BIN} (tokens: {written.tokens:,}; documents: {written.documents:,}; "
        f"empty documents skipped: {written.skipped_documents:,})\n"
        f"train on it with: megapos train data.train={prefix}"
    )
