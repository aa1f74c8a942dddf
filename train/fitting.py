"""`fit`: `megapos train` as a Python function. It imports what it needs when it is called."""

import os
import signal
import sys
import threading

from .run.result import Result

# A job changes the environment, the generators and Hydra's state, which all threads share.
_one_at_a_time = threading.RLock()


def fit(
    *overrides: str, config_dir: str | os.PathLike[str] | None = None, config_name: str = "megapos"
) -> Result:
    """Train as `megapos train OVERRIDES` does, as in `fit("model=gpt2", "train.steps=100").val_loss`.

    A layout of one rank runs in this process, and a larger one in processes that end with the call. Under
    torchrun, every rank calls `fit` and gets the result. A `_target_` may name a class in `__main__`.

    Args:
        overrides: one `key=value` each.
        config_dir: a folder with your own configs.
        config_name: your own primary config.

    Raises:
        ValueError, OSError: the settings or the files are wrong.
        ChildProcessError: a rank in another process failed. In this process, its own exception is raised.
        KeyboardInterrupt: Ctrl-C stopped the run, which was saved first.
        InterruptedError: another stop signal did.
    """
    from .launch import forks
    from .launch.program import is_launched
    from .run.command import compose_command, is_surely_one_rank

    if not all(isinstance(override, str) for override in overrides):
        raise TypeError(
            'fit takes each override as a string, as in fit("train.steps=100") or fit(*overrides)'
        )
    with _one_at_a_time:
        folder = None if config_dir is None else os.fspath(config_dir)
        command, stated = compose_command(overrides, folder, config_name)
        if not is_launched() and not is_surely_one_rank(command):
            forks.warm_up()
        from .launch.in_process import borrowed_process
        from .run.job import run_job
        from .run.joining import join_job
        from .run.reloading import reload_edited

        with borrowed_process():
            reload_edited(command, stated)
            if is_launched():
                result = join_job(command, stated)
            else:
                result = run_job(command, stated, lone_rank_here=True, relay_output=_is_output_replaced())
    if result.stop_signal == signal.SIGINT:
        raise KeyboardInterrupt
    if result.stop_signal:
        name = signal.Signals(result.stop_signal).name
        raise InterruptedError(f"{name} stopped the run, and step {result.step} is saved in {result.run_dir}")
    return result


def _is_output_replaced() -> bool:
    """As it is in a notebook. Other processes then cannot print to it."""
    return sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__
