import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import megapos
from tests.parallel.harness import assert_same_grads, on_ranks
from tests.ranks import Ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
MANUAL = EXAMPLES.parent / "docs/layers.md"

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
        ("save_and_resume.py", r"ran 40 steps, to a loss of 2\.\d+"),
        pytest.param("swap_gpt2.py", r"loss (\d+\.\d{3})\d* before, \1\d* after", marks=pytest.mark.slow),
    ],
)
def test_an_example_ends_cleanly_under_its_documented_command(tmp_path, name, line):
    (command,) = re.findall(r"^torchrun .*", (EXAMPLES / name).read_text(), re.MULTILINE)
    assert command in MANUAL.read_text()
    (tmp_path / "sitecustomize.py").write_text(COUNT_THREADS_AT_EXIT)
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    done = run(command, tmp_path, PYTHONPATH=str(tmp_path))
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
    train = example("own_loop.py")["train"]
    losses = train(group)
    assert losses == pytest.approx(train(None), abs=1e-5)
    assert losses[-1] < losses[0] / 2


def example(name):
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        return runpy.run_path(str(EXAMPLES / name))


def test_a_loop_killed_while_it_saves_resumes_on_other_ranks_to_the_same_result(ranks, tmp_path):
    def train(group):
        return example("save_and_resume.py")["train"](group, tmp_path)

    def train_until_killed(group):
        from torch.distributed.checkpoint import FileSystemWriter

        def finish(writer, *arguments, finish=FileSystemWriter.finish, **options):
            if writer.path.name == "step_30":
                os.kill(os.getpid(), signal.SIGKILL)
            finish(writer, *arguments, **options)

        FileSystemWriter.finish = finish
        train(group)

    doomed = Ranks()
    with pytest.raises(
        (EOFError, ConnectionError, pytest.fail.Exception)
    ):  # whichever of the two ranks is heard first
        doomed(2, train_until_killed)
    doomed.close()
    assert list(tmp_path.glob("step_30/*.distcp"))

    with mock.patch.object(megapos, "save_sharded"):
        unbroken = example("save_and_resume.py")["train"](None, tmp_path / "unused")
    expected = {step: loss for step, loss in unbroken.items() if step > 20}
    assert ranks(3, train) == [pytest.approx(expected, abs=1e-5)] * 3
    (tmp_path / "step_40/.metadata").unlink()  # so that the checkpoint that was written twice is read
    assert ranks(2, train) == [pytest.approx({step: expected[step] for step in range(31, 41)}, abs=1e-5)] * 2


def manual_block(word):
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    (block,) = (block for block in blocks if word in block)
    return block


def test_the_manual_starts_with_the_whole_own_loop():
    assert (EXAMPLES / "own_loop.py").read_text().endswith('"""\n\n' + manual_block("class NextByte"))


@on_ranks(2)
def test_the_manuals_recommender_and_muon_run(group):
    model = example("own_loop.py")["NextByte"](group)
    names = {"torch": torch, "megapos": megapos, "group": group, "model": model}
    exec(manual_block("SparseAdam"), names)
    assert names["table"].weight.grad.coalesce().indices().tolist() == [[[0, 1, 2]], [[]]][group.rank()]
    exec(manual_block("hidden_matrices"), names)
    muon, adamw = (set(names[name].param_groups[0]["params"]) for name in ("muon", "adamw"))
    assert muon == {model.mlp[1].weight, model.mlp[3].weight}
    assert adamw == set(model.parameters()) - muon


@on_ranks(2)
def test_gpt2_keeps_its_logits_loss_and_gradients_after_the_swap(group):
    swap = example("swap_gpt2.py")
    dense, model, ids = swap["small_gpt2"](), swap["small_gpt2"](), torch.randint(50257, (2, 8))
    swap["split_vocabulary"](model, group)
    loss, expected = swap["fused_loss"](model, ids), dense(ids, labels=ids)
    assert_close((loss, model(ids).logits), (expected.loss, expected.logits))
    (loss + expected.loss).backward()
    assert_same_grads(model, dense)
