"""Which settings a run goes on with: those of its folder, with what the user now states on top."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megapos.checkpoint import FORMAT_VERSION, Checkpoint
from megapos.data.migration import migrate_data_config
from megapos.tasks.registry import task_for

from ..settings.config import (
    DERIVED,
    LAYOUT,
    SECTIONS,
    SECTIONS_WITH_CLASS,
    Config,
    settings_in,
    stands_for_itself,
)
from ..settings.entries import merged_entries, merged_entry, named_callbacks
from ..storage.description import RunDescription
from ..storage.paths import PATHS, located
from ..storage.run_folder import RunFolder

# What the machine has filled in for these is chosen again at every start.
MACHINE = (*LAYOUT, "train.device", "train.precision", "train.compile")
# A change to any of these, or to the data, makes another experiment.
DEFINING = ("task", "model.", "lora.", "train.seed", "train.global_batch", "optim.name", "optim._target_")
# A change to any of these is allowed, and the run mentions it.
NOTABLE = (
    "optim.",
    "train.precision",
    "data.val_samples",
    "data.args",
    "data.val_args",
    "checkpoint.keep",
    "callbacks",
)


@dataclass(frozen=True)
class Request:
    """What to train, before this machine has filled anything in.

    Attributes:
        asked, stated, wandb_id, first_version: as in `RunDescription`.
        inherited: the keys that have the folder's value, where the command alone would give another.
        changed: the keys to which the command gives a run with a checkpoint a new value.
        notes: sentences for the user.
    """

    config: Config
    asked: dict[str, Any]
    stated: set[str]
    inherited: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    wandb_id: str | None = None
    first_version: int = FORMAT_VERSION


def make_request(
    command: Config, stated: Collection[str], run: RunFolder, checkpoint: Checkpoint | None
) -> Request:
    """Put the `stated` keys of the composed `command` on top of what the folder holds, if anything."""
    if command.callbacks is not None:  # the default is None, so any entry was stated, whatever its name
        stated = {*stated, "callbacks"}
    stored = run.description() or (checkpoint and _description_in(checkpoint))
    if not stored:
        return Request(command, command.settings(), set(stated))
    if checkpoint is None:
        return _start_again(command, stated, stored)
    return _go_on(command, stated, stored, run, checkpoint)


def _start_again(command: Config, stated: Collection[str], stored: RunDescription) -> Request:
    """Nothing was saved, so anything may change, and what follows from other settings is derived again."""
    if stored.version == 1 and stated:  # it did not record which of its values were derived
        return Request(command, command.settings(), set(stated))
    own = _own_settings(command, stated, stored, groups=set(stated) & set(SECTIONS))
    asked = _located(_asked(stored), stored) | own
    settings = dict(asked)
    if "model.init_from" not in own:  # the very revision or checkpoint that it began with
        settings["model.init_from"] = stored.config.model.init_from
    request = _request(command, stated, stored, own, asked, settings)
    kept = " ".join(f"{key}={settings[key]}" for key in settings if key in request.inherited)
    note = f"No checkpoint was saved, so the run starts again; from its folder it keeps {kept}"
    return replace(request, notes=[note] if kept else [])


def _go_on(
    command: Config, stated: Collection[str], stored: RunDescription, run: RunFolder, checkpoint: Checkpoint
) -> Request:
    own = _own_settings(command, stated, stored, groups={"parallel"} & set(stated))
    used = stored.config.settings()
    changes = {key: value for key, value in own.items() if _is_change(key, value, stored)}
    moved = {
        key: value
        for key, value in _located(used, stored).items()
        if key.startswith("data.") and key not in own and value != used[key]
    }
    asked = _asked(stored) | moved | changes | {key: own[key] for key in MACHINE if key in own}
    settings = used | moved | changes | {key: asked[key] for key in MACHINE}

    request = replace(_request(command, stated, stored, own, asked, settings), changed=set(changes))
    if stored.version == 1:
        request = _migrated(request, own, run, checkpoint)
    return replace(request, wandb_id=stored.wandb_id, first_version=stored.first_version)


def _is_change(key: str, value: Any, stored: RunDescription) -> bool:
    """Asking for the same again keeps what was made of it: the revision of a hub name, or a derived width."""
    if key in DERIVED and not value:
        return False
    # A source or a task may have replaced a default. Only a migration replaces those of the data.
    may_be_replaced = key.startswith("model.") or (
        stands_for_itself(key, value) and not key.startswith("data.")
    )
    if may_be_replaced and key not in stored.stated:
        return value != stored.config.settings()[key]
    return value != stored.asked[key]


def _migrated(request: Request, own: dict[str, Any], run: RunFolder, checkpoint: Checkpoint) -> Request:
    """With the `data.` settings that give a run of version 1 the batches that it would have had."""
    config, known = request.config, checkpoint.manifest.config["data"].keys()
    migration = migrate_data_config(
        {name: getattr(config.data, name) for name in known},
        masked=task_for(config.task, config.model).masks_tokens,
        run_tokenizer=run.tokenizer,
    )
    settings = {f"data.{name}": value for name, value in migration.config.items()}
    newer = {key: own.get(key, settings[key]) for key in settings if key.removeprefix("data.") not in known}
    config = config.changed(settings | newer)
    return replace(request, config=config, asked=request.asked | newer, notes=migration.notes)


def _asked(stored: RunDescription) -> dict[str, Any]:
    """Version 1 did not record whether the device and compiling were stated, and they may be missing here."""
    if stored.version > 1:
        return stored.asked
    return stored.asked | {"train.device": "auto", "train.compile": stored.asked["train.compile"] and "auto"}


def _own_settings(
    command: Config, stated: Collection[str], stored: RunDescription, groups: Collection[str]
) -> dict[str, Any]:
    """What the command decides: its stated keys, the whole sections in `groups`, and `train.stop_at`."""
    settings = command.settings()
    own = {
        key: value
        for key, value in settings.items()
        if key in stated or key.partition(".")[0] in groups or key == "train.stop_at"
    }
    merged = _merged_classes(own, stored.asked)
    return own | {key: value for key, value in merged.items() if key.partition(".")[0] not in groups}


def _merged_classes(own: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """The settings that hold the user's classes and their arguments, with `own` on top of `stored`.

    So one argument, part or callback can be stated without the rest. A list of callbacks replaces them all.
    """
    merged = {}
    pairs = [(f"{section}._target_", f"{section}.args") for section in SECTIONS_WITH_CLASS]
    for target, arguments in [*pairs, ("data._target_", "data.val_args")]:
        if target in own or arguments in own:
            before = {"_target_": stored[target], "args": stored[arguments]}
            now = {"_target_": own.get(target, stored[target]), "args": own.get(arguments, {})}
            merged[arguments] = merged_entry(before, now)["args"]
    if "model.parts" in own:
        merged["model.parts"] = merged_entries(stored["model.parts"], own["model.parts"])
    if isinstance(own.get("callbacks"), dict):
        merged["callbacks"] = merged_entries(named_callbacks(stored["callbacks"]), own["callbacks"])
    return merged


def _request(
    command: Config,
    stated: Collection[str],
    stored: RunDescription,
    own: dict[str, Any],
    asked: dict[str, Any],
    settings: dict[str, Any],
) -> Request:
    inherited = {key for key, value in command.settings().items() if settings[key] != value} - own.keys()
    ever_stated = (stored.stated - own.keys()) | (own.keys() & set(stated))
    return Request(command.changed(settings), asked, ever_stated, inherited)


def _located(settings: dict[str, Any], stored: RunDescription) -> dict[str, Any]:
    return {
        key: located(value, stored.directory) if key in PATHS else value for key, value in settings.items()
    }


def _description_in(checkpoint: Checkpoint) -> RunDescription:
    """For a folder that has lost its config. No class that a checkpoint names is imported unasked."""
    no_classes: dict[str, Any] = {f"{section}._target_": None for section in SECTIONS_WITH_CLASS}
    config = _saved_config(checkpoint).changed(no_classes | {"model.parts": {}, "callbacks": None})
    assert not config.targets()
    directory = checkpoint.manifest.directory
    return RunDescription(config, config.settings(), directory=directory, first_version=1, version=1)


def _saved_config(checkpoint: Checkpoint) -> Config:
    """A setting that is newer than the checkpoint has its default."""
    saved, defaults = settings_in(checkpoint.manifest.config), Config()
    return defaults.changed({key: saved[key] for key in defaults.settings() if key in saved})


def model_differences(checkpoint: Checkpoint, config: Config) -> list[str]:
    """The changes, apart from those to the data, with which a checkpoint cannot go on."""
    before, now = _saved_config(checkpoint).settings(), config.settings()
    return [
        f"{key} was {before[key]} and is {now[key]}"
        for key in before
        if key.startswith(DEFINING) and before[key] != now[key]
    ]


def refuse_differences(differences: list[str], run: RunFolder) -> None:
    if differences:
        raise ValueError(
            f"run_dir={run.path} holds another experiment: {'; '.join(differences)}.\n"
            "Undo that to resume it, or use a new run_dir, with model.init_from= this one for its weights."
        )


def resume_notes(checkpoint: Checkpoint, config: Config) -> Iterator[str]:
    """Where the run goes on from, and what has changed since."""
    yield f"Resuming from step {checkpoint.step}"
    before, now = _saved_config(checkpoint).settings(), config.settings()
    if (steps := before["train.steps"]) != config.train.steps:
        yield (
            f"train.steps was {steps}; the learning rate now follows the schedule of "
            f"{config.train.steps} steps"
        )
    for key in before:
        if key.startswith(NOTABLE) and before[key] != now[key]:
            yield f"{key} was {before[key]} and is now {now[key]}"


def joining_settings(command: Config, stated: Collection[str]) -> tuple[str, float]:
    """`train.device` and `launch.timeout`, which an outside launcher's ranks need before they can meet."""
    settings = command.settings()
    run = RunFolder(Path(command.run_dir).expanduser()) if command.run_dir else None
    with suppress(ValueError):  # rank 0 will say what is wrong with the folder
        if run and run.holds_run() and (stored := run.description()):
            settings = _asked(stored) | {key: settings[key] for key in settings if key in stated}
    return settings["train.device"], settings["launch.timeout"]
