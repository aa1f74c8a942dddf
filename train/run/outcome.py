"""How a run ended, and what the user is told about it."""

import signal
from dataclasses import dataclass
from pathlib import Path

from megapos.checkpoint import Checkpoint
from megapos.data.tokenizer import Tokenizer
from megapos.tasks.registry import task_for

from ..settings.compose import as_override, quoted
from ..settings.config import Config, ModelConfig
from ..settings.costs import token_flops
from ..settings.targets import defined_in_main
from .opening import data_request
from .preparation import Job
from .result import Result


@dataclass(frozen=True)
class Outcome:
    """The step that was saved last, its validation loss, and any signal that stopped the run."""

    step: int
    val_loss: float | None
    stop_signal: int = 0


def already_done(config: Config, checkpoint: Checkpoint, quiet: bool = False) -> Outcome:
    """The outcome of a run that was at its last step before this start."""
    if not quiet:
        state = "is finished" if checkpoint.step >= config.train.steps else "has reached train.stop_at"
        print(f"The run in {config.run_dir} {state} at step {checkpoint.step}; nothing was changed.")
    return Outcome(checkpoint.step, checkpoint.manifest.val_loss)


def result_of(job: Job, outcome: Outcome) -> Result:
    return Result(
        Path(str(job.config.run_dir)).absolute(), outcome.step, outcome.val_loss, outcome.stop_signal
    )


def resume_command(config: Config) -> str:
    if defined_in_main(config):  # only the script or the notebook has these classes
        override = f"run_dir={quoted(str(config.run_dir))}"
        return f"fit({override!r})"
    return f"megapos train {as_override('run_dir', str(config.run_dir))}"


def conclude(job: Job, outcome: Outcome) -> None:
    """Print the closing lines."""
    config, tokenizer = job.config, job.tokenizer if job.knows_tokenizer else None
    if outcome.stop_signal and outcome.step < config.last_step:
        print(f"Stopped by {signal.Signals(outcome.stop_signal).name} and saved step {outcome.step}.")
    elif outcome.step < config.last_step:
        print(f"Stopped by a callback and saved step {outcome.step}.")
    if outcome.val_loss is not None and not outcome.stop_signal:
        unit = task_for(config.task, config.model).loss_unit(config.model, tokenizer)
        print(f"Validation loss {outcome.val_loss:.4f} {unit} after step {outcome.step}")
        if tokenizer is not None and _can_sample(config, tokenizer):
            print(f"Sample:\n{_sample(config, tokenizer)}\n")
    if outcome.step < config.train.steps:
        print(f"Resume with: {resume_command(config)}")
    print(f"Run folder: {config.run_dir}", flush=True)


def _can_sample(config: Config, tokenizer: Tokenizer) -> bool:
    model = config.model
    is_small = token_flops(config) < task_for(config.task, model).sample_flops
    is_wanted = config.train.sample_tokens > 0 and is_small
    can_write = tokenizer.vocab_size <= model.vocab_size
    return is_wanted and can_write and not _needs_users_class(model)


def _needs_users_class(model: ModelConfig) -> bool:
    """Whether the checkpoint alone is too little to build the model, since loading one imports nothing."""
    return bool(model._target_ or model.parts)


def _sample(config: Config, tokenizer: Tokenizer) -> str:
    """From the checkpoint, so that the layout does not matter."""
    from megapos.models.pretrained import load_pretrained, open_run

    model, task = load_pretrained(open_run(str(config.run_dir))), task_for(config.task, config.model)
    text = task.sample(model, data_request(config, tokenizer), config.train.sample_tokens)
    # An untrained model writes control codes, which a terminal would obey.
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text).strip()
