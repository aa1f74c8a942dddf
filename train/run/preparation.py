"""All that happens before ranks start: the settings, the data and the folder are checked and recorded."""

import os
import secrets
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megapos.checkpoint import Checkpoint
from megapos.data.tokenizer import Tokenizer, load_tokenizer
from megapos.models.pretrained import open_source
from megapos.tasks.registry import task_for

from ..settings.config import LAYOUT, Config
from ..storage.description import RunDescription
from ..storage.run_folder import RunFolder, new_name
from .callbacks import check_callbacks
from .capacity import resolve_to_fit
from .opening import open_data
from .resolve import check_targets, resolve_model
from .resume import Request, make_request, model_differences, refuse_differences


@dataclass(frozen=True)
class Job:
    """What the ranks get. They use what was checked, at a restart too.

    Attributes:
        config: resolved.
        data: what the data was when it was checked, as `TaskData.describe` gives it.
        notes: sentences for the run's header.
        finished: the checkpoint of a run that has nothing left to do.
    """

    config: Config
    tokenizer: Tokenizer
    data: dict[str, Any]
    notes: list[str]
    wandb_id: str | None
    finished: Checkpoint | None = None

    @property
    def knows_tokenizer(self) -> bool:
        return self.data["tokenizer"] is not None


@contextmanager
def prepared(command: Config, stated: Collection[str] = (), launched: int = 0) -> Iterator[Job]:
    """Check all that needs no ranks, and hold the run's folder. A job that is refused changes nothing.

    Args:
        command, stated: the composed config, and the keys in it that the user wrote.
        launched: how many ranks an outside launcher has started, if one has.
    """
    run = RunFolder(Path(command.run_dir or new_name()).expanduser())
    command = replace(command, run_dir=str(run.path))
    with ExitStack() as held:
        if is_new := not run.holds_run():
            _refuse_own_source(command, run)
            run.check_free()
        else:
            held.enter_context(run.claimed())
        request, checkpoint = _request_and_checkpoint(command, stated, run)
        config = request.config
        config.check()
        if checkpoint is None:
            _refuse_own_source(config, run)
            resolve_model(config, request.stated)
        else:
            if "model.init_from" in request.changed:
                _refuse_own_source(config, run)
            refuse_differences(model_differences(checkpoint, config), run)
        check_targets(config)
        check_callbacks(config)
        config, request = _fit_to_machine(request, command, launched)

        own_copy = _own_tokenizer(run, checkpoint, config) if checkpoint else None
        tokenizer, data = open_data(config, None if "data.tokenizer" in request.changed else own_copy)
        if checkpoint is not None:
            refuse_differences(data.differences(checkpoint.manifest.data), run)
        tokenizer = task_for(config.task, config.model).tokenizer_to_keep(tokenizer)
        wandb_id = request.wandb_id or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4)
        job = Job(config, tokenizer, data.describe(), [*data.notes, *request.notes], wandb_id)
        if checkpoint is not None and checkpoint.step >= config.last_step:
            yield replace(job, finished=checkpoint)
            return

        if is_new:
            held.enter_context(run.claimed())
            run.check_free()  # another job may have begun here in the meantime
        here = str(Path.cwd())
        RunDescription(config, request.asked, request.stated, here, wandb_id, request.first_version).write(
            run.path
        )
        if checkpoint is None or (job.knows_tokenizer and own_copy is None):
            run.keep_tokenizer(tokenizer if job.knows_tokenizer else None)
        if checkpoint is None and config.model.init_from is not None:
            open_source(config.model.init_from).store_origin(run.path)
        yield job


def preview(command: Config, stated: Collection[str] = ()) -> Config:
    """The config that `prepared` would give. This opens no data, and neither holds nor changes the folder."""
    run = RunFolder(Path(command.run_dir or new_name()).expanduser())
    if not run.holds_run():
        run.check_free()
    request, checkpoint = _request_and_checkpoint(command, stated, run)
    request.config.check()
    if checkpoint is None:
        resolve_model(request.config, request.stated)
    else:
        refuse_differences(model_differences(checkpoint, request.config), run)
    check_targets(request.config)
    return _fit_to_machine(request, command, launched=0)[0]


def _request_and_checkpoint(
    command: Config, stated: Collection[str], run: RunFolder
) -> tuple[Request, Checkpoint | None]:
    """The ranks check the checkpoint's files. If the run is finished no rank starts, so it is done here."""
    checkpoint, _ = run.newest_checkpoint(lambda found: [])
    request = make_request(command, stated, run, checkpoint)
    last_step = request.config.last_step
    checkpoint, _ = run.newest_checkpoint(lambda found: found.damage() if found.step >= last_step else [])
    return request, checkpoint


def _refuse_own_source(config: Config, run: RunFolder) -> None:
    if config.model.init_from is None:
        return
    source, folder = Path(config.model.init_from).expanduser().resolve(), run.path.resolve()
    if source.exists() and (source == folder or source.parent == folder / run.checkpoints.name):
        raise ValueError(
            f"run_dir={run.path} holds model.init_from={config.model.init_from} itself; train into a new "
            "folder, or leave model.init_from out to resume a run"
        )


def _fit_to_machine(request: Request, command: Config, launched: int) -> tuple[Config, Request]:
    """A layout that was stated at an earlier start gives way where it no longer works."""
    try:
        return resolve_to_fit(request.config, launched), request
    except ValueError:
        earlier = [key for key in LAYOUT if key in request.inherited]
        if not earlier:
            raise
    stored, settings = request.config.settings(), command.settings()
    reset = {key: settings[key] for key in earlier}
    dropped = " ".join(f"{key}={stored[key]}" for key in earlier)
    notes = [*request.notes, f"The run's earlier {dropped} does not work here, so the layout was chosen anew"]
    config = resolve_to_fit(request.config.changed(reset), launched)
    return config, replace(request, asked=request.asked | reset, notes=notes)


def _own_tokenizer(run: RunFolder, checkpoint: Checkpoint, config: Config) -> Tokenizer | None:
    """The run's copy, if it is intact. The original may have changed, or be gone."""
    recorded = checkpoint.manifest.tokenizer_identity
    if recorded is not None and run.tokenizer.is_dir():
        with suppress(ValueError):
            tokenizer = load_tokenizer(str(run.tokenizer), config.data.end_of_text)
            if tokenizer.has_identity(recorded):
                return tokenizer
    return None
