"""What `megapos eval` and `megapos generate` share: choosing a model, and running it on its ranks."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .named_classes import add_class_arguments, import_named_classes

if TYPE_CHECKING:
    import torch

    from megapos.data.tokenizer import Tokenizer
    from megapos.models.pretrained import Source

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def model_parser(command: str, description: str) -> argparse.ArgumentParser:
    """A parser with the arguments that say which model to run, and on what."""
    parser = argparse.ArgumentParser(prog=f"megapos {command}", description=description)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a run, one of its checkpoints, a Hugging Face folder or a hub name")
    add("--tokenizer", metavar="NAME", help="bytes, a hub name or a folder (default: the model's own)")
    add("--tensor", type=positive, default=1, metavar="N", help="split the model over N ranks (default: 1)")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="(default: auto)")
    add("--precision", choices=DTYPES, default="fp32", help="of the weights (default: fp32)")
    add_class_arguments(parser)
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be 1 or more")
    return int(text)


def choose_tokenizer(source: Source, args: argparse.Namespace) -> Tokenizer:
    from megapos.data.tokenizer import load_tokenizer

    if not (name := args.tokenizer or source.tokenizer):
        raise ValueError(f"the tokenizer of {source.name} is not known; name a tokenizer with --tokenizer")
    stated_end = source.run_config.get("data", {}).get("end_of_text") if args.tokenizer else None
    tokenizer = load_tokenizer(name, stated_end)
    source.check_tokenizer(tokenizer)
    return tokenizer


def run_model(job: Callable, source: Source, args: argparse.Namespace, *arguments: Any) -> Any:
    """The first rank's result of `job(model, args, *arguments)`. A single rank runs in this process.

    The job must call `note_progress` as it goes, or long work counts as a stall.
    """
    import torch

    from ..launch.agent import launch
    from ..settings.hardware import choose_device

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
    dtype = getattr(torch, DTYPES[args.precision])
    model = load_pretrained(source, group=group, device=device, dtype=dtype, **import_named_classes(args))
    return job(model, args, *arguments)
