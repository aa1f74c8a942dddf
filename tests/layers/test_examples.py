import os
import re
import runpy
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.parallel.harness import assert_same_grads, on_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"

# A gloo thread that lives until Python exits aborts it only now and then, so look for the thread itself.
COUNT_THREADS_AT_EXIT = """
import atexit, os, pathlib

@atexit.register
def count():
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    if "RANK" in os.environ:
        print(f"{sum('gloo' in name for name in names)} gloo threads are left")
"""


def run(command, folder, **variables):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, **variables}
    done = subprocess.run(shlex.split(command), cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("own_loop.py", r"fell from 5\.\d+ to 2\.\d+"),
        ("swap_gpt2.py", r"loss (\d+\.\d{3})\d* before, \1\d* after"),
    ],
)
def test_an_example_ends_cleanly_under_its_documented_command(tmp_path, name, line):
    (command,) = re.findall(r"^torchrun .*", (EXAMPLES / name).read_text(), re.MULTILINE)
    assert command in (EXAMPLES.parent / "docs/layers.md").read_text()
    (tmp_path / "sitecustomize.py").write_text(COUNT_THREADS_AT_EXIT)
    done = run(command, EXAMPLES.parent, PYTHONPATH=str(tmp_path))
    assert len(re.findall(line, done.stdout)) == 2, done.stdout
    assert re.findall(r"(\d) gloo threads", done.stdout) == ["0", "0"]


def test_the_custom_model_trains_under_its_documented_command(tmp_path):
    folder = shutil.copytree(EXAMPLES / "custom", tmp_path / "custom")
    (command,) = re.findall(r"^megapos .*", (folder / "mixer.py").read_text(), re.MULTILINE)
    done = run(f"{command} train.stop_at=2 data.val_samples=2", folder, XDG_CACHE_HOME=str(tmp_path))
    assert done.stderr == ""
    assert len(list(folder.glob("runs/*/checkpoints/step_2"))) == 1


@on_ranks(2)
def test_the_own_loop_learns_as_one_process_does(group):
    train = runpy.run_path(str(EXAMPLES / "own_loop.py"))["train"]
    losses = train(group)
    assert losses == pytest.approx(train(None), abs=1e-5)
    assert losses[-1] < losses[0] / 2


@on_ranks(2)
def test_gpt2_keeps_its_logits_loss_and_gradients_after_the_swap(group):
    example = runpy.run_path(str(EXAMPLES / "swap_gpt2.py"))
    dense, model, ids = example["small_gpt2"](), example["small_gpt2"](), torch.randint(50257, (2, 8))
    example["split_vocabulary"](model, group)
    loss, expected = example["fused_loss"](model, ids), dense(ids, labels=ids)
    assert_close((loss, model(ids).logits), (expected.loss, expected.logits))
    (loss + expected.loss).backward()
    assert_same_grads(model, dense)
