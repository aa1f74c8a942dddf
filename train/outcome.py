"""How a run ended, and what the user is told about it."""

import shlex
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from .compose import quoted
from .config import Config
from .costs import token_flops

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
    resume = [word for word in command if not word.startswith(("run_dir=", "train.stop_at="))]
    plain = (
        shlex.quote(run_dir := str(config.run_dir)) == run_dir and "," not in run_dir and "=" not in run_dir
    )
    resume.append(f"run_dir={run_dir if plain else quoted(run_dir)}")
    if outcome.stop_signal and outcome.step < config.last_step:
        print(f"Stopped by {signal.Signals(outcome.stop_signal).name} and saved step {outcome.step}.")
    elif outcome.val_loss is not None:
        unit = (
            "byte" if config.data.tokenizer in (None, "bytes") and config.model.vocab_size == 258 else "token"
        )
        print(f"Validation loss {outcome.val_loss:.4f} nats a {unit} after step {outcome.step}")
        _print_sample(config)
    if outcome.step < config.train.steps:
        print(f"Resume with: {shlex.join(resume)}")
    print(f"Run folder: {config.run_dir}")
    sys.stdout.flush()


def _print_sample(config: Config) -> None:
    """From the checkpoint, so that the layout does not matter."""
    model = config.model
    if (
        model.kind != "gpt"
        or model._target_
        or not config.train.sample_tokens
        or token_flops(config) > SAMPLE_FLOPS
    ):
        return
    from megapos.data.dataset import tokenizer_for
    from megapos.models.generation import generate
    from megapos.models.pretrained import load_pretrained

    tokenizer = tokenizer_for(config.data)
    prompt = tokenizer.encode(PROMPT) or [tokenizer.end_of_text_id]
    if max(prompt) >= model.vocab_size:
        return
    tokens = generate(
        load_pretrained(str(config.run_dir)),
        prompt,
        config.train.sample_tokens,
        temperature=0.8,
        vocab_size=tokenizer.vocab_size,
    )
    text = tokenizer.decode([*prompt, *tokens])
    # An untrained model writes control codes, which a terminal would obey.
    print("Sample:\n" + "".join(c if c.isprintable() or c == "\n" else " " for c in text).strip("\n") + "\n")
