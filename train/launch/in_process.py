"""Makes the calling process a rank for a while, and then leaves it as it was."""

import gc
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from . import gpus, rank


def is_possible(device_type: str) -> bool:
    """A process has one default process group, and DeepSpeed keeps the device that it was imported for."""
    deepspeed = sys.modules.get("deepspeed")
    has_other_device = deepspeed is not None and deepspeed.get_accelerator().device_name() != device_type
    return not dist.is_initialized() and not has_other_device


def call(function: Callable[..., Any], arguments: tuple, device_type: str) -> Any:
    """`function(device, *arguments)` as the only rank. Nothing watches it, so a debugger may pause it."""
    with borrowed_process():
        os.environ.update(rank.local_variables(0, 1, device_type))
        with borrowed_device(device_type):
            device = rank.join(device_type, timeout=0, store=dist.HashStore(), shared_memory=False)
            try:
                return function(device, *arguments)
            finally:
                dist.destroy_process_group()


@contextmanager
def borrowed_process() -> Iterator[None]:
    """Give torch the modes that it has in a new process, and afterwards undo what a rank changes."""
    with ExitStack() as undo:
        undo.callback(_set_environment, dict(os.environ))
        undo.callback(setattr, sys, "excepthook", sys.excepthook)  # torch makes it print the rank
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(random.setstate, random.getstate())
        undo.enter_context(warnings.catch_warnings())

        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            undo.enter_context(torch.device("cpu"))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        yield


@contextmanager
def borrowed_device(device_type: str) -> Iterator[None]:
    """Afterwards put back the current GPU and the generator of this rank's, and free the memory."""
    with ExitStack() as undo:
        if device_type == "cuda":
            index = gpus.own_index()
            undo.enter_context(torch.cuda.device(index))
            undo.enter_context(torch.random.fork_rng([index]))
            undo.callback(torch.cuda.empty_cache)
        undo.callback(gc.collect)  # the engine's parts refer to each other, so only this frees them
        yield


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
