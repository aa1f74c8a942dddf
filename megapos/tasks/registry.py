"""The tasks, by name."""

from megapos.layers.architecture import Architecture
from megapos.tasks.causal_lm import CausalLM
from megapos.tasks.chat import Chat
from megapos.tasks.classify import Classify
from megapos.tasks.masked_lm import MaskedLM
from megapos.tasks.task import Task

# For each value of `task=`, what each `model.kind` learns.
TASKS: dict[str, dict[str, Task]] = {
    "pretrain": {"gpt": CausalLM(), "bert": MaskedLM()},
    "chat": {"gpt": Chat()},
    "classify": {"gpt": Classify(), "bert": Classify()},
}


def usual_task_name(architecture: Architecture) -> str:
    """For a model that no run describes, such as an export."""
    return "classify" if architecture.labels else "pretrain"


def task_for(name: str, architecture: Architecture) -> Task:
    """
    >>> task_for("pretrain", Architecture(kind="bert")).masks_tokens
    True
    """
    if name not in TASKS:
        raise ValueError(f"task={name} is unknown; use {' or '.join(TASKS)}")
    if architecture.kind not in TASKS[name]:
        raise ValueError(f"task={name} needs model.kind={' or '.join(TASKS[name])}, not {architecture.kind}")
    return TASKS[name][architecture.kind]
