"""`fit` trains from Python, in this process or on ranks, and leaves its caller as it was."""

import gc
import io
import os
import random
import re
import shlex
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from types import ModuleType
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from megapos.train import fit
from megapos.train.launch import forks
from megapos.train.launch.agent import launch
from megapos.train.launch.liveness import STOP_SIGNALS

from tests.train.runs import ROOT, assert_same_run, command, metrics, plain_loop, results, values
from tests.train.test_launchers import free_port

SCRIPT = """
import os, signal, torch
from megapos import GPT

CALLER = os.getpid()

class Mine(GPT):
    def __init__(self, architecture, stop_signal=0, fails=False, **options):
        super().__init__(architecture, **options)
        self.stop_signal, self.fails = stop_signal, fails
        print("größe", "here" if os.getpid() == CALLER else "elsewhere")

    def loss(self, batch):
        if self.stop_signal and torch.distributed.get_rank() == 0:
            os.kill(CALLER, self.stop_signal)
            self.stop_signal = 0
        if self.fails:
            raise KeyError("planted")
        return super().loss(batch)

class MyAdamW(torch.optim.AdamW):
    def __init__(self, groups, lr):
        super().__init__(groups, lr=lr, betas=(0.9, 0.95))

class Counting:
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return list(range(index, index + 10))

class StopEarly:
    def on_step(self, run, metrics):
        if run.step == 2:
            run.stop()
"""
MINE = ["model._target_=__main__.Mine", "optim._target_=__main__:MyAdamW"]


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    """Makes the test's caller a script, in a folder of its own, that must not be run again."""
    main = ModuleType("__main__")
    main.__file__ = str(tmp_path / "script.py")
    (tmp_path / "script.py").write_text("raise SystemExit('the script was run again')")
    exec(SCRIPT, vars(main))
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(ROOT), *sys.path])
    return main


def caller_state():
    return {
        "generators": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "environment": dict(os.environ),
        "handlers": [signal.getsignal(number) for number in STOP_SIGNALS],
        "mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "process": (dist.is_initialized(), sys.excepthook, sys.modules["__main__"], sys.stdout),
    }


@pytest.mark.parametrize(("tensor", "place"), [(1, "here"), (2, "elsewhere"), (1, "here")])
def test_a_scripts_classes_train_as_a_plain_loop_does_and_the_caller_is_unchanged(
    tmp_path, tiny, tensor, place
):
    expected = plain_loop(tiny)
    with torch.no_grad(), redirect_stdout(io.StringIO()) as output:
        before = caller_state()
        result = fit(*tiny, *MINE, f"parallel.tensor={tensor}", "run_dir=run")
        assert caller_state() == before
    assert (result.run_dir, result.step) == (tmp_path / "run", 4)
    assert result.val_loss == pytest.approx(expected["val_loss"], abs=1e-5)
    assert_same_run(results(result.run_dir), expected)
    assert f"größe {place}" in output.getvalue()
    assert fit("run_dir=run") == result


@pytest.mark.parametrize("zero", [0, 3])
def test_nothing_of_a_run_stays_in_the_callers_memory(tiny, zero):
    def parameters():
        gc.collect()
        return sum(issubclass(type(one), torch.nn.Parameter) for one in gc.get_objects())

    before = parameters()
    fit(*tiny, f"parallel.zero={zero}", "train.steps=1")
    assert parameters() <= before


def test_a_scripts_dataset_and_callback_reach_the_ranks_and_an_early_stop_is_a_result(tiny):
    own = ["data._target_=__main__.Counting", "callbacks=[{_target_:__main__.StopEarly}]"]
    one, two = (fit(*tiny[2:], *own, f"parallel.data={size}") for size in (1, 2))
    assert (one.step, two.step) == (2, 2)
    assert two.val_loss == pytest.approx(one.val_loss, abs=1e-5)


def test_a_spawned_rank_gets_the_scripts_classes_too(script, monkeypatch):
    spawning = forks.context("cuda")
    monkeypatch.setattr(forks, "context", lambda device: spawning)
    exec("import sys\ndef look(device): return sys.modules['__main__'].MyAdamW.__name__", vars(script))
    assert launch(script.look, (), ranks=1, device="cpu", from_main={"MyAdamW": script.MyAdamW}) == "MyAdamW"


def test_a_class_that_cannot_be_sent_is_named(script, tiny):
    script.CALLER = threading.Lock()
    with pytest.raises(ValueError, match=r"Mine uses a global that cannot be sent .*lock"):
        fit(*tiny, MINE[0], "parallel.tensor=2")


def test_threads_take_turns(tiny):
    with ThreadPoolExecutor(2) as threads:
        one, two = threads.map(lambda size: fit(*tiny, f"parallel.tensor={size}"), [1, 2])
    assert_same_run(results(one.run_dir), results(two.run_dir))


def test_a_callers_own_process_group_stays(tiny, capsys):
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        world = dist.group.WORLD
        assert fit(*tiny, *MINE).step == 4
        assert dist.group.WORLD is world
    finally:
        dist.destroy_process_group()
    assert "größe elsewhere" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("tensor", "number", "error"),
    [
        (1, signal.SIGINT, KeyboardInterrupt),
        (2, signal.SIGINT, KeyboardInterrupt),
        (1, signal.SIGTERM, InterruptedError),
    ],
)
def test_a_stop_signal_saves_and_raises(tmp_path, tiny, capsys, tensor, number, error):
    endless = ["train.steps=100000", f"parallel.tensor={tensor}", "run_dir=run"]
    with pytest.raises(error):
        fit(*tiny, *MINE, f"+model.args.stop_signal={number.value}", *endless)
    assert (tmp_path / "run/latest").read_text() == f"step_{metrics(tmp_path / 'run')[-1][0]}\n"
    assert "Resume with: fit(\"run_dir='run'\")" in capsys.readouterr().out


def test_mistakes_and_failures_are_exceptions(tiny):
    before = caller_state()
    with pytest.raises(ValueError, match=r"did you mean optim\.lr"):
        fit("lr=1")
    with pytest.raises(TypeError, match="each override as a string"):
        fit(tiny)
    with pytest.raises(KeyError, match="planted"):
        fit(*tiny, *MINE, "+model.args.fails=true")
    with pytest.raises(ChildProcessError, match="KeyError: 'planted'"):
        fit(*tiny, *MINE, "+model.args.fails=true", "parallel.tensor=2")
    assert caller_state() == before


CONSTANT_LOSS = """
from megapos import GPT, Loss
from fit_value import VALUE

class Model(GPT):
    def loss(self, batch):
        plain = super().loss(batch)
        return Loss(0 * plain.total + VALUE * plain.count, plain.count)
"""


def test_edits_and_changes_of_folder_and_path_reach_every_layout(tmp_path, tiny, monkeypatch):
    def write(folder, value):
        folder.mkdir(exist_ok=True)
        (folder / "fit_model.py").write_text(CONSTANT_LOSS)
        (folder / "fit_value.py").write_text(f"VALUE = {value}")

    def losses():
        settings = [*tiny, "train.steps=1", "model._target_=fit_model.Model"]
        return [fit(*settings, f"parallel.tensor={size}").val_loss for size in (1, 2)]

    for value, folder in [(1, "first"), (2, "first"), (3, "second")]:
        write(tmp_path / folder, value)
        monkeypatch.chdir(tmp_path / folder)
        assert losses() == [value, value]
    write(tmp_path / "library", 4)
    sys.path.insert(0, str(tmp_path / "library"))
    assert losses() == [4, 4]


def fit_as_a_launchers_rank(variables, folder, overrides, parent):
    os.environ.update(variables)
    os.chdir(folder)
    found = [fit(*overrides, layout) for layout in ("parallel.tensor=2", "parallel.pipeline=2")]
    with pytest.raises(ValueError, match="the launcher started 2 ranks"):
        fit(*overrides, "parallel.data=3")
    assert not dist.is_initialized()
    store = dist.FileStore(str(folder / "store"), 2)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=store, rank=int(variables["RANK"]), world_size=2)
    found.append(fit(*overrides, "parallel.data=2"))
    dist.barrier()
    parent.send(found)


def test_each_rank_of_a_launcher_calls_it_several_times(tmp_path, tiny):
    context, ends = forks.context("cpu"), []
    shared = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    for rank in "01":
        ours, theirs = context.Pipe()
        arguments = (shared | {"RANK": rank, "LOCAL_RANK": rank}, tmp_path, tiny, theirs)
        (process := context.Process(target=fit_as_a_launchers_rank, args=arguments)).start()
        theirs.close()
        ends.append((process, ours))
    try:
        first, second = (ours.recv() for _, ours in ends)
    finally:
        for process, _ in ends:
            process.kill()
            process.join()
    assert first == second
    expected = plain_loop(tiny)
    for result in first:
        assert_same_run(results(result.run_dir), expected)


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)


def test_the_manuals_examples_run_in_a_notebook(tmp_path):
    from jupyter_client import KernelManager  # not at the top, where every rank would import it

    def run(code):
        texts = []
        reply = client.execute_interactive(
            code, timeout=240, output_hook=lambda message: texts.append(message["content"].get("text", ""))
        )
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return "".join(texts)

    homes = dict.fromkeys(["XDG_CACHE_HOME", "IPYTHONDIR"], str(tmp_path))
    kernel = KernelManager(transport="ipc", ip=str(tmp_path / "k"))  # another test could take a TCP port
    kernel.start_kernel(cwd=str(tmp_path), env=os.environ | homes)
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        shrunk = '"train.steps=2", "data.val_samples=2", "log.tensorboard=false", "train.precision=fp32"'
        on_one_rank, on_two = (
            run(code.replace('"train.steps=20"', shrunk)) for code in examples("python")[:2]
        )
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert on_one_rank.count("Layout  tensor 1 x data 1") == on_one_rank.count("learning rate") == 2
    assert "__main__.HalfLoss" in on_two
    assert "x data 2" in on_two
    assert "\x1b" not in on_one_rank + on_two
    first_losses = sorted(values(run, "val_loss")[0] for run in (tmp_path / "runs").iterdir())
    assert first_losses[0] == pytest.approx(first_losses[1] / 2, rel=0.1)


def test_the_manuals_debugging_session_runs_with_the_tuned_allocator_and_no_time_limit(tmp_path):
    (tmp_path / "suspect.py").write_text(examples("python")[2])
    line, *session = examples("console")[0].splitlines()
    typed = [entry.removeprefix("(Pdb) ") for entry in session if entry.startswith("(Pdb) ")]
    questions = [
        "p 'tuned', b'glibc.malloc' in open('/proc/self/environ', 'rb').read()",
        "p 'watched', any('watch' in thread.name for thread in __import__('threading').enumerate())",
    ]
    done = command(
        *shlex.split(line)[2:],
        "data.val_samples=2",
        input="\n".join([*questions, *typed, ""]),
        cwd=tmp_path,
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONBREAKPOINT": ""},
    )
    assert (done.returncode, done.stderr) == (0, "")
    answers = [entry for entry in session if not entry.startswith("(Pdb) ")]
    for answer in ["('tuned', True)", "('watched', False)", *answers]:
        assert f"(Pdb) {answer}\n" in done.stdout
