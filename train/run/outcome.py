"""How a run ended, and what the user is told about it."""

import re
import shlex
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from megapos.data.dataset import knows_tokenizer, tokenizer_for
from megapos.data.tokenizer import ByteTokenizer, Tokenizer

from ..settings.compose import quoted
from ..settings.config import Config
from ..settings.costs import token_flops

PROMPT = "The"
SAMPLE_FLOPS = 1e9  # a model that needs more for a token is too slow to sample from on the CPU


@dataclass(frozen=True)
class Outcome:
    """The step that was saved last, its validation loss, and any signal that stopped the run."""

    step: int
    val_loss: float | None
    stop_signal: int = 0


def conclude(config: Config, outcome: Outcome, command: Sequence[str]) -> None:
    """Print the closing lines. `command` is what the user ran."""
    if outcome.stop_signal and outcome.step < config.last_step:
        print(f"Stopped by {signal.Signals(outcome.stop_signal).name} and saved step {outcome.step}.")
    elif outcome.val_loss is not None:
        tokenizer = tokenizer_for(config.data) if knows_tokenizer(config.data) else None
        unit = "byte" if isinstance(tokenizer, ByteTokenizer) else "token"
        print(f"Validation loss {outcome.val_loss:.4f} nats a {unit} after step {outcome.step}")
        if tokenizer is not None and _can_sample(config, tokenizer):
            print(f"Sample:\n{_sample(config, tokenizer)}\n")
    if outcome.step < config.train.steps:
        run_dir = str(config.run_dir)
        words = [word for word in command if not word.startswith(("run_dir=", "train.stop_at="))]
        words.append(f"run_dir={run_dir if re.fullmatch(r'[-./0-9A-Z_a-z]+', run_dir) else quoted(run_dir)}")
        print(f"Resume with: {shlex.join(words)}")
    print(f"Run folder: {config.run_dir}", flush=True)


def _can_sample(config: Config, tokenizer: Tokenizer) -> bool:
    model, wanted = config.model, config.train.sample_tokens and token_flops(config) < SAMPLE_FLOPS
    return (
        bool(wanted)
        and model.kind == "gpt"
        and not model._target_
        and tokenizer.vocab_size <= model.vocab_size
    )


def _sample(config: Config, tokenizer: Tokenizer) -> str:
    """From the checkpoint, so that the layout does not matter."""
    from megapos.models.generation import generate
    from megapos.models.pretrained import load_pretrained

    model, prompt = load_pretrained(str(config.run_dir)), tokenizer.encode(PROMPT)
    tokens = generate(
        model, prompt, config.train.sample_tokens, temperature=0.8, vocab_size=tokenizer.vocab_size
    )
    text = tokenizer.decode([*prompt, *tokens]).replace(tokenizer.end_of_text, "\n\n")
    # An untrained model writes control codes, which a terminal would obey.
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text).strip()
