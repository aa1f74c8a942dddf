"""`megapos prepare`: tokenize a corpus into Megatron's indexed format."""

import argparse
from pathlib import Path

from megapos.data.config import FORMATS, SPECIAL_TOKEN_RULES, TextOptions
from megapos.data.formats import BIN, IDX, META, is_token_file, require_records
from megapos.data.prepare import prepare
from megapos.data.sources import distinct, find_files
from megapos.data.tokenizer import load_tokenizer


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="megapos prepare", description="Tokenize a corpus into Megatron's indexed format."
    )
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="text, JSON, CSV, TSV or Parquet; folders or globs")
    add("--output", required=True, metavar="PREFIX", help=f"writes PREFIX{BIN}, PREFIX{IDX} and PREFIX{META}")
    add("--tokenizer", default="bytes", metavar="NAME", help="bytes (the default), a hub name or a folder")
    add("--text-key", metavar="KEY", help="the JSON key or the column (default: text)")
    add("--format", choices=FORMATS, help="of all the inputs (default: by each file's name)")
    add("--end-of-text", metavar="TOKEN", help="ends each document (default: the tokenizer's own)")
    add(
        "--special-tokens",
        choices=SPECIAL_TOKEN_RULES,
        default="parse",
        help="what a special token is where the text spells one (default: parse, which makes it that token)",
    )
    add("--no-start-token", action="store_true", help="leave out the tokenizer's start token, such as <s>")
    args = parser.parse_args(argv)

    prefix = args.output.removesuffix(BIN)
    if not prefix or prefix.endswith("/"):
        raise ValueError(f"--output {args.output!r} must end in a name for the files, as in {prefix}corpus")
    names = [f"{name}/" if name and Path(name).is_dir() else name for name in args.inputs]  # never a prefix
    paths = distinct(path for name in names for path in find_files(name))
    for path in paths:
        if is_token_file(path):
            raise ValueError(f"{path} is tokenized already; train on it with data.train={path}")
    if args.text_key is not None:
        require_records(paths, f"--text-key {args.text_key}", args.format)
    key = "text" if args.text_key is None else args.text_key
    options = TextOptions(key, args.format, args.special_tokens, start_token=not args.no_start_token)
    tokenizer = load_tokenizer(args.tokenizer, args.end_of_text)
    written = prepare(paths, Path(prefix + BIN).expanduser(), tokenizer, options)
    print(
        f"wrote {prefix}{BIN} (tokens: {written.tokens:,}; documents: {written.documents:,}; "
        f"empty documents skipped: {written.skipped_documents:,}; "
        f"spelled special tokens: {written.spelled_special_tokens:,})\n"
        f"train on it with: megapos train data.train={prefix}"
    )
