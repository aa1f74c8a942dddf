"""What a run shows and records, and pictures of runs."""

import json
import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest
from megapos.train import cli
from megapos.train.tools.compare import labels, runs_in
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.train.runs import MEGAPOS, command, metrics, train, values


@pytest.mark.slow
def test_the_default_run_learns_and_prints_nothing_else(tmp_path):
    done = command(
        "train", "train.device=cpu", cwd=tmp_path, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    )
    assert (done.returncode, done.stderr) == (0, "")
    (run,) = (tmp_path / "runs").iterdir()
    assert values(run, "val_loss")[-1] < 2.0
    shape = r"Model .*\nLayout  tensor 2 .*\nBatch .*\n(step .*\n)+"
    shape += r"Validation loss 1\.\d+ nats a byte .*\nSample:\n"
    assert re.match(shape, done.stdout)
    assert done.stdout.endswith(f"\nRun folder: runs/{run.name}\n")


def test_a_terminal_gets_a_progress_bar_and_no_compiler_is_needed(tmp_path, tiny):
    ours, theirs = pty.openpty()
    environment = {"PATH": "", "TERM": "xterm", "COLUMNS": "100"}
    job = subprocess.Popen(
        [MEGAPOS, "train", *tiny], stdout=theirs, stderr=theirs, cwd=tmp_path, env=environment
    )
    os.close(theirs)
    screen = b""
    with suppress(OSError):  # how a terminal says that the other end has closed
        while chunk := os.read(ours, 4096):
            screen += chunk
    assert job.wait() == 0, screen
    assert re.search(r"4/4.*loss \d\.\d+ +[\d,]+ tokens/s +0:00:00 left", screen.decode())
    assert "step 4/4  loss" in next(tmp_path.glob("runs/*/train.log")).read_text()


def test_metrics_reach_every_dashboard(tmp_path, tiny, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = train(
        tmp_path / "run", tiny, "log.tensorboard=true log.wandb=test log.profile=1 train.eval_every=2"
    )
    line = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    assert line.keys() >= {
        "step",
        "loss",
        "grad_norm",
        "lr",
        "tokens_per_second",
        "tflops",
        "peak_memory",
        "skipped_steps",
    }
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    for key in ("loss", "grad_norm", "val_loss"):
        assert [(event.step, pytest.approx(event.value)) for event in board.Scalars(key)] == metrics(run, key)
    assert b"grad_norm" in next(run.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert json.loads((run / "environment.json").read_text())["versions"].keys() >= {"torch", "deepspeed"}
    trace = json.loads(next(run.glob("profile/rank0*.json")).read_text())
    assert any(event["name"] == "aten::mm" for event in trace["traceEvents"])


def test_a_plot_is_labelled_by_the_settings_that_differ(tmp_path, tiny):
    for index, settings in enumerate(["optim.lr=0.001", "optim.lr=0.002 parallel.data=2"]):
        train(tmp_path / "sweep" / str(index), tiny, settings)
    expected = ["optim.lr=0.001 parallel.data=1", "optim.lr=0.002 parallel.data=2"]
    assert labels(runs_in(tmp_path / "sweep")) == expected
    for axis in ("steps", "tokens", "time"):
        cli.main(["plot", str(tmp_path / "sweep"), "--x", axis, "--output", str(tmp_path / "loss.svg")])
        assert all(label in (tmp_path / "loss.svg").read_text() for label in expected)
    odd = (tmp_path / "sweep/0").rename(tmp_path / "_$\\broken{$")
    cli.main(["plot", str(odd), "--output", str(tmp_path / "loss.svg")])
    assert odd.name in (tmp_path / "loss.svg").read_text()
    with pytest.raises(SystemExit, match="neither a run"):
        cli.main(["plot", str(tmp_path / "nothing")])
