"""`megapos generate`: continue a prompt with a GPT, or fill in `[MASK]` with a BERT."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from megapos.data.tokenizer import Tokenizer
    from megapos.models.pretrained import Source
    from megapos.models.transformer import Transformer

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def main(argv: list[str]) -> None:
    parser = model_parser("generate", "Continue a prompt with a GPT, or fill in [MASK] with a BERT.")
    add = parser.add_argument
    add("--prompt", default="", metavar="TEXT", help="the text to continue (default: a new document)")
    add("--max-new-tokens", type=int, default=100, metavar="N", help="stop after this many (default: 100)")
    add("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens; for BERT, list K (5)")
    add("--top-p", type=float, metavar="P", help="draw from the fewest tokens whose probabilities reach P")
    add("--seed", type=int, default=0, metavar="N", help="the same seed gives the same text (default: 0)")
    args = parser.parse_args(argv)

    from megapos.models.generation import encode_prompt
    from megapos.models.pretrained import open_source

    source = open_source(args.source)
    tokenizer = choose_tokenizer(source, args)
    ids = encode_prompt(tokenizer, args.prompt) or [tokenizer.end_of_text_id]
    if source.architecture.kind == "gpt":
        run_model(_continue, source, args, tokenizer, ids)
    elif tokenizer.mask_id in ids:
        run_model(_fill, source, args, tokenizer, ids)
    else:
        raise ValueError(f"{args.source} is a BERT, so --prompt needs a mask, as in 'Paris is a [MASK].'")


def _continue(model: Transformer, args: argparse.Namespace, tokenizer: Tokenizer, ids: list[int]) -> None:
    from megapos.models.generation import generate, stream_text

    tokens = generate(
        model,
        ids,
        args.max_new_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
        stop_id=tokenizer.end_of_text_id,
        vocab_size=tokenizer.vocab_size,
    )
    _show(model, args.prompt)
    for text in stream_text(tokenizer, ids, tokens):
        _show(model, text)
    _show(model, "\n")


def _fill(model: Transformer, args: argparse.Namespace, tokenizer: Tokenizer, ids: list[int]) -> None:
    from megapos.models.generation import fill_masks

    assert tokenizer.mask_id is not None
    top_k = 5 if args.top_k is None else args.top_k
    masks = fill_masks(model, ids, tokenizer.mask_id, top_k=top_k, vocab_size=tokenizer.vocab_size)
    best = (guesses[0][0] for guesses in masks)
    text = [token for token in ids if token == tokenizer.mask_id or token not in tokenizer.special_ids]
    _show(
        model, tokenizer.decode(next(best) if token == tokenizer.mask_id else token for token in text) + "\n"
    )
    for number, guesses in enumerate(masks, 1):
        listed = ", ".join(f"{tokenizer.decode([token])!r} {chance:.1%}" for token, chance in guesses)
        _show(model, f"  mask {number}: {listed}\n")


def _show(model: Transformer, text: str) -> None:
    if model.group is None or model.group.rank() == 0:
        print(text, end="", flush=True)


# What follows serves `megapos eval` too.


def model_parser(command: str, description: str) -> argparse.ArgumentParser:
    """A parser with the arguments that say which model to run, and on what."""
    parser = argparse.ArgumentParser(prog=f"megapos {command}", description=description)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a run, one of its checkpoints, a Hugging Face folder or a hub name")
    add("--tokenizer", metavar="NAME", help="bytes, a hub name or a folder (default: the model's own)")
    add("--tensor", type=positive, default=1, metavar="N", help="split the model over N ranks (default: 1)")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="(default: auto)")
    add("--precision", choices=DTYPES, default="fp32", help="of the weights (default: fp32)")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be 1 or more")
    return int(text)


def choose_tokenizer(source: Source, args: argparse.Namespace) -> Tokenizer:
    from megapos.data.tokenizer import load_tokenizer

    if not (name := args.tokenizer or source.tokenizer):
        raise ValueError(f"{args.source} has no tokenizer.json; name a tokenizer with --tokenizer")
    return load_tokenizer(name)


def run_model(job: Callable, source: Source, args: argparse.Namespace, *arguments: Any) -> Any:
    """The first rank's result of `job(model, args, *arguments)`. A single rank runs in this process."""
    import torch

    from ..hardware import choose_device
    from ..launch import launch

    try:
        source.architecture.check_tensor_size(args.tensor)
    except ValueError as error:
        raise ValueError(str(error).replace("parallel.tensor=", "--tensor ")) from None
    try:
        device = choose_device(args.device, args.tensor)
    except ValueError:
        gpus = torch.cuda.device_count()
        raise ValueError(
            f"found {gpus} GPUs for --tensor {args.tensor}; lower it, or use --device cpu"
        ) from None
    if args.tensor == 1:
        return _on_rank(torch.device(device), job, source, args, *arguments)
    return launch(_on_rank, (job, source, args, *arguments), ranks=args.tensor, device=device)


def _on_rank(
    device: torch.device, job: Callable, source: Source, args: argparse.Namespace, *arguments: Any
) -> Any:
    import torch

    from megapos.models.pretrained import load_pretrained

    group = torch.distributed.group.WORLD if args.tensor > 1 else None
    model = load_pretrained(source, group=group, device=device, dtype=getattr(torch, DTYPES[args.precision]))
    return job(model, args, *arguments)
