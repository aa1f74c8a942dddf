"""`megapos generate`: continue a prompt or chat with a GPT, or fill in `[MASK]` with a BERT."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO

from ..launch.liveness import note_progress
from ..tools.inference import choose_tokenizer, model_parser, run_model
from ..tools.named_classes import check_named_classes
from ..tools.typed_lines import TypedLines

if TYPE_CHECKING:
    from torch import nn

    from megapos.data.tokenizer import Tokenizer

# A terminal would obey these. A model can write any of them.
CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
SURROGATES = re.compile(r"[\ud800-\udfff]")  # what Python makes of invalid bytes in an argument


def main(argv: list[str]) -> None:
    parser = model_parser("generate", "Continue a prompt or chat with a GPT, or fill in [MASK] with a BERT.")
    add = parser.add_argument
    add("--prompt", default="", metavar="TEXT", help="the text to continue (default: a new document)")
    add("--chat", action="store_true", help="answer --prompt, or else each line of the standard input")
    add("--system", metavar="TEXT", help="the system prompt of --chat (default: the chat template's own)")
    add("--max-new-tokens", type=int, metavar="N", help="stop after this many (default: 100; 500 in a chat)")
    add("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens; for BERT, list K (5)")
    add("--top-p", type=float, metavar="P", help="draw from the fewest tokens whose probabilities reach P")
    add("--seed", type=int, default=0, metavar="N", help="the same seed gives the same text (default: 0)")
    args = parser.parse_args(argv)
    for option, text in {"--prompt": args.prompt, "--system": args.system or ""}.items():
        if SURROGATES.search(text):
            raise ValueError(f"{option} is not UTF-8; convert it, or set the terminal to UTF-8")
    if args.system is not None and not args.chat:
        raise ValueError("--system is for a chat; add --chat")
    if args.max_new_tokens is None:
        args.max_new_tokens = 500 if args.chat else 100

    from megapos.models.generation import refuse_classifier
    from megapos.models.pretrained import open_source

    source = open_source(args.source)
    refuse_classifier(source.architecture)
    check_named_classes(source, args, ["generate", *argv])
    tokenizer = choose_tokenizer(source, args)
    if source.architecture.is_causal:
        stop_ids = source.stop_ids
        if source.is_from_a_run or not stop_ids:  # a run has taught the model to end a text with this
            stop_ids += tokenizer.stop_ids
        if args.chat:
            questions = [args.prompt] if args.prompt else TypedLines(args.tensor)
            run_model(_chat, source, args, tokenizer, stop_ids, questions)
        else:
            run_model(_continue, source, args, tokenizer, stop_ids)
    elif args.chat:
        raise ValueError(f"{args.source} is a BERT, and --chat needs a GPT")
    elif tokenizer.mask_id in (ids := tokenizer.encode_input(args.prompt)):
        run_model(_fill, source, args, tokenizer, ids)
    else:
        mask = "[MASK]" if tokenizer.mask_id is None else tokenizer.decode([tokenizer.mask_id]).strip()
        raise ValueError(f"{args.source} is a BERT, so --prompt needs a mask, as in 'Paris is a {mask}.'")


def _continue(
    model: nn.Module, args: argparse.Namespace, tokenizer: Tokenizer, stop_ids: tuple[int, ...]
) -> None:
    _, stopped_by = _write(
        model, args, tokenizer, stop_ids, tokenizer.encode_prompt(args.prompt), args.prompt
    )
    if stopped_by is None:
        reason = f"after --max-new-tokens {args.max_new_tokens}"
    else:
        reason = f"because the model wrote {tokenizer.decode([stopped_by])} (id {stopped_by})"
    _show(args, f"Stopped {reason}.\n", sys.stderr)


def _chat(
    model: nn.Module,
    args: argparse.Namespace,
    tokenizer: Tokenizer,
    stop_ids: tuple[int, ...],
    questions: Iterable[str],
) -> None:
    """Each answer sees the conversation so far, rendered as in training."""
    from megapos.data.chat_template import ChatTemplate

    template = ChatTemplate(tokenizer)
    stop_ids += (template.end_of_turn_id,)
    messages = [] if args.system is None else [{"role": "system", "content": args.system}]
    for question in questions:
        messages.append({"role": "user", "content": question})
        answer, stopped_by = _write(model, args, tokenizer, stop_ids, template.encode_prompt(messages))
        # A space before the answer is the template's, which will write it again.
        messages.append({"role": "assistant", "content": answer.removeprefix(" ")})
        if stopped_by is None:
            _show(args, f"Stopped after --max-new-tokens {args.max_new_tokens}.\n", sys.stderr)


def _write(
    model: nn.Module,
    args: argparse.Namespace,
    tokenizer: Tokenizer,
    stop_ids: tuple[int, ...],
    ids: list[int],
    shown_prompt: str = "",
) -> tuple[str, int | None]:
    """Show the text that follows `ids` as it comes. Returns it, and the stop id that ended it, if one did."""
    from megapos.models.generation import generate

    tokens = generate(
        model,
        ids,
        args.max_new_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
        stop_id=stop_ids,
        vocab_size=tokenizer.vocab_size,
    )
    _show(args, shown_prompt)
    written = ""
    for text in tokenizer.decode_stream(ids, tokens):
        note_progress()
        _show(args, text)
        written += text
    _show(args, "\n")
    return written, tokens.stopped_by


def _fill(model: nn.Module, args: argparse.Namespace, tokenizer: Tokenizer, ids: list[int]) -> None:
    from megapos.models.generation import fill_masks

    assert tokenizer.mask_id is not None
    top_k = 5 if args.top_k is None else args.top_k
    masks = fill_masks(model, ids, tokenizer.mask_id, top_k=top_k, vocab_size=tokenizer.vocab_size)
    best = (guesses[0][0] for guesses in masks)
    shown = [token for token in ids if token == tokenizer.mask_id or token not in tokenizer.special_ids]
    filled = [next(best) if token == tokenizer.mask_id else token for token in shown]
    _show(args, tokenizer.decode(filled) + "\n")
    for number, guesses in enumerate(masks, 1):
        listed = ", ".join(f"{tokenizer.decode([token])!r} {chance:.1%}" for token, chance in guesses)
        _show(args, f"  mask {number}: {listed}\n")


def _show(args: argparse.Namespace, text: str, stream: TextIO | None = None) -> None:
    """Print on one rank, with control codes spelled out, as in `\\x1b`."""
    import torch.distributed as dist

    if args.tensor == 1 or dist.get_rank() == 0:
        print(CONTROL_CODES.sub(lambda code: f"\\x{ord(code[0]):02x}", text), end="", file=stream, flush=True)
