"""The user's callbacks, which follow a run, log metrics of their own, and may stop it.

They live on the first rank alone. So what they write or send happens once, and they see the same on every
layout. After each event that one of them listens to, that rank tells the others whether to stop.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
import yaml

from megapos.checkpoint import Checkpoint

from ..settings.config import Config, load_target
from ..settings.entries import named_callbacks

if TYPE_CHECKING:
    from .report import Report

# The methods that a callback may have, and what each is given.
EVENTS = {
    "on_start": ("run",),
    "on_step": ("run", "metrics"),
    "on_validation": ("run", "metrics"),
    "on_checkpoint": ("run", "folder"),
    "on_end": ("run",),
}


class RunControl:
    """A callback's view of the run: the `run` that each of its methods is given.

    Attributes:
        step: the last step that was trained; at the start 0, or the step that the run resumes from.
        run_dir: the run's folder.
        config: a copy of the resolved config.
    """

    def __init__(self, name: str, config: Config, report: "Report") -> None:
        self.step, self.run_dir, self.config = 0, Path(str(config.run_dir)), copy.deepcopy(config)
        self.asked_to_stop = False
        self._name, self._report = name, report

    def log(self, metrics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Record numbers at this step, in `metrics.jsonl` and the dashboards."""
        values = {str(name): float(value) for name, value in {**(metrics or {}), **more}.items()}
        self._report.own_metrics(self.step, values)

    def stop(self, reason: str = "") -> None:
        """End the run after this step, once it is validated and saved."""
        if not self.asked_to_stop:
            because = f": {reason}" if reason else ""
            self._report.say(f"callbacks.{self._name} stops the run at step {self.step}{because}")
        self.asked_to_stop = True


class Callbacks:
    """All ranks make one, and call `notify` together. With no callbacks, nothing passes between them.

    Attributes:
        stopping: whether a callback has asked to stop. It is the same on all ranks.
    """

    def __init__(self, config: Config, report: "Report", resumed: Checkpoint | None) -> None:
        self.stopping = False
        self._entries = named_callbacks(config.callbacks)
        self._objects: dict[str, Any] = {}
        self._controls: dict[str, RunControl] = {}
        if dist.get_rank() == 0:
            for name in self._entries:
                self._objects[name] = self._build(name, resumed.manifest.callbacks if resumed else {})
                self._controls[name] = RunControl(name, config, report)
            self.states()  # a state that cannot be saved should fail now, and not at the first checkpoint
        heard = [any(hasattr(one, event) for one in self._objects.values()) for event in EVENTS]
        if self._entries:
            heard = _from_first_rank(heard)
        self._events = {event for event, is_heard in zip(EVENTS, heard, strict=True) if is_heard}

    def listen_to(self, event: str) -> bool:
        return event in self._events

    def notify(self, event: str, step: int, *arguments: Any) -> None:
        if not self.listen_to(event):
            return
        for name, callback in self._objects.items():
            if hasattr(callback, event):
                self._controls[name].step = step
                with self._naming(name, f"{event} at step {step}"):
                    getattr(callback, event)(self._controls[name], *copy.deepcopy(arguments))
        (self.stopping,) = _from_first_rank([any(run.asked_to_stop for run in self._controls.values())])

    def states(self) -> dict[str, dict[str, str]]:
        """What `Manifest.callbacks` holds. It is empty on all ranks but the first."""
        states = {}
        for name, callback in self._objects.items():
            if hasattr(callback, "state_dict"):
                with self._naming(name, "state_dict"):
                    text = _as_yaml(callback.state_dict())
                states[name] = {"_target_": self._entries[name]["_target_"], "state": text}
        return states

    def _build(self, name: str, states: Mapping[str, Mapping[str, str]]) -> Any:
        entry, saved = self._entries[name], states.get(name, {})
        with self._naming(name, "its constructor"):
            callback = load_target(entry["_target_"])(**entry.get("args", {}))
        _check_methods(name, callback)
        if saved.get("_target_") == entry["_target_"] and hasattr(callback, "load_state_dict"):
            with self._naming(name, "load_state_dict"):
                callback.load_state_dict(yaml.safe_load(saved["state"]))
        return callback

    @contextmanager
    def _naming(self, name: str, place: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            target = self._entries[name]["_target_"]
            raise RuntimeError(f"callbacks.{name} ({target}) raised {error!r} in {place}") from error


def check_callbacks(config: Config) -> None:
    """Refuse wrong arguments and misspelled methods before the ranks start. It builds no callback."""
    for name, entry in named_callbacks(config.callbacks).items():
        target = load_target(entry["_target_"])
        try:
            inspect.signature(target).bind(**entry.get("args", {}))
        except TypeError as error:
            raise ValueError(
                f"callbacks.{name} cannot be built ({error}); set +callbacks.{name}.args.NAME=VALUE to match"
            ) from None
        if inspect.isclass(target):
            _check_methods(name, target)


def _check_methods(name: str, callback: Any) -> None:
    """A method with a wrong name would never be called, and nothing would show it."""
    methods = {key for key in dir(callback) if key.startswith("on_") and callable(getattr(callback, key))}
    if not methods or methods - EVENTS.keys():
        problem = f"a method {min(methods - EVENTS.keys())}" if methods else "no method that is ever called"
        known = ", ".join(f"{event}({', '.join(given)})" for event, given in EVENTS.items())
        raise ValueError(f"callbacks.{name} has {problem}; a callback's methods are {known}")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise ValueError(f"callbacks.{name} has only one of state_dict and load_state_dict; give it both")
    if not inspect.isclass(callback):
        for event in methods:
            try:
                inspect.signature(getattr(callback, event)).bind(*EVENTS[event])
            except TypeError:
                given = ", ".join(EVENTS[event])
                raise ValueError(f"{event} of callbacks.{name} must take (self, {given})") from None


def _from_first_rank(flags: list[bool]) -> list[bool]:
    shared = torch.tensor(flags, dtype=torch.int64)
    if dist.get_world_size() > 1:
        dist.broadcast(shared, 0)
    return shared.bool().tolist()


class _StateDumper(yaml.SafeDumper):
    """Writes plain data, and numpy's numbers as Python's."""


_StateDumper.add_multi_representer(np.generic, lambda dumper, number: dumper.represent_data(number.item()))


def _as_yaml(state: Any) -> str:
    """Unlike JSON, it keeps infinities, and keys that are numbers."""
    try:
        return yaml.dump(state, Dumper=_StateDumper, sort_keys=False)
    except yaml.YAMLError as error:
        raise TypeError(
            f"a state may hold numbers, strings, lists and dicts, but no {type(error.args[-1]).__name__}"
        ) from None
