"""A run goes on from the newest good checkpoint, on any layout."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml
from megapos.train.settings.compose import compose, stated_keys
from megapos.train.storage.sweep import job_folder

from megapos import load_pretrained
from tests.train.runs import (
    EXPERIMENTS,
    ROOT,
    assert_same_run,
    layout,
    metrics,
    plain_loop,
    results,
    saved,
    train,
    values,
)

# What version 1 itself gave when it resumed the runs in tests/data/version_1. Frozen: never make it again.
RELEASED_LOSSES = json.loads((ROOT / "tests/train/version_1/stopped_losses.json").read_text())


def contents(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }


@pytest.mark.parametrize(
    ("experiment", "layouts"),
    [
        ("gpt-adamw", ["tensor=2 data=2", "tensor=1", "tensor=1 data=4 zero=2", "tensor=3"]),
        (
            "gpt-muon",
            ["pipeline=2 data=2 zero=1", "data=3 zero=3", "tensor=2 sequence=true", "micro_batch=1"],
        ),
        ("bert-adamw", ["data=3 zero=3", "tensor=2 pipeline=2", "data=2 zero=1", "tensor=1"]),
        ("bert-muon", ["tensor=3", "data=2 zero=2", "pipeline=3", "tensor=2 data=2 zero=3"]),
    ],
)
def test_a_run_that_changes_layout_at_every_step_matches_a_plain_loop(tmp_path, tiny, experiment, layouts):
    afresh = "parallel=auto train.micro_batch=0"
    for step, ranks in enumerate(layouts, 1):
        train(tmp_path, tiny, f"{EXPERIMENTS[experiment]} {afresh} {layout(ranks)} train.stop_at={step}")
    assert_same_run(results(tmp_path), plain_loop(tiny, EXPERIMENTS[experiment]))


@pytest.mark.parametrize(
    "settings",
    [
        layout("tensor=2 data=2 zero=1 precision=fp16") + " model.attention_dropout=0.1",
        layout("data=3 zero=3 precision=bf16") + " " + EXPERIMENTS["bert-muon"],
        layout("pipeline=2") + " optim._target_=torch.optim.SGD +optim.args.momentum=0.9",
    ],
    ids=["fp16", "bf16", "own-optimizer"],
)
def test_on_the_same_layout_a_resumed_run_is_bit_equal(tmp_path, tiny, settings):
    unbroken = train(tmp_path / "unbroken", tiny, settings)
    train(tmp_path / "resumed", tiny, f"{settings} train.stop_at=2")
    resumed = train(tmp_path / "resumed", [])
    assert_same_run(results(resumed), results(unbroken), tolerance=0)
    assert_same_run(saved(resumed, "optimizer"), saved(unbroken, "optimizer"), tolerance=0)


def test_resuming_at_every_step_across_the_end_of_an_epoch_keeps_the_order(tmp_path, tiny):
    (text := tmp_path / "short.txt").write_text("".join(chr(40 + index * 7 % 80) for index in range(13 * 20)))
    for step in range(1, 4):
        train(tmp_path / "run", tiny, f"data.train={text} train.steps=3 train.stop_at={step}")
    assert_same_run(results(tmp_path / "run"), plain_loop(tiny, f"data.train={text} train.steps=3"))


def test_weights_loaded_in_bf16_under_zero_survive_a_step_at_rate_zero(tmp_path, tiny):
    source = train(tmp_path / "source", tiny)
    ranks = layout("data=2 zero=1 precision=bf16")
    run = train(
        tmp_path / "run", tiny, f"model.init_from={source} optim.lr=0 train.steps=1 train.seed=1 {ranks}"
    )
    assert_same_run(saved(run), saved(source), tolerance=0)
    assert saved(run, "optimizer")["norm.weight/step"] == 1, "it takes the weights alone"
    shutil.rmtree(source)
    train(run, tiny, f"model.init_from={source} optim.lr=0 train.steps=2 train.seed=1")
    assert [step for step, _ in metrics(run)] == [1, 2]
    with pytest.raises(ValueError, match=r"model\.init_from was .* and is elsewhere"):
        train(run, tiny, "model.init_from=elsewhere train.steps=3 train.seed=1")


def test_a_finished_run_is_left_alone_and_another_experiment_is_refused(tmp_path, tiny, capsys):
    run = train(tmp_path / "run", tiny)
    before = contents(run)
    train(run, tiny, "parallel.tensor=2")
    assert "is finished" in capsys.readouterr().out
    (other := tmp_path / "other.txt").write_text("another corpus " * 100)
    for change, shown in {
        "model.hidden=48": "model.hidden was 24 and is 48",
        "train.seed=1": "train.seed was 0 and is 1",
        "train.global_batch=6": "train.global_batch was 12 and is 6",
        "optim=muon": "optim.name was adamw and is muon",
        f"data.train={other}": r"other\.txt has other tokens",
        f"data.val={other}": r"data\.val=null, and now has .*other\.txt",
    }.items():
        with pytest.raises(ValueError, match=shown):
            train(run, tiny, f"{change} train.steps=9")
    assert contents(run) == before


def test_more_steps_follow_the_longer_schedule_and_say_so(tmp_path, tiny):
    train(tmp_path, tiny)
    train(tmp_path, tiny, "train.steps=6")
    assert values(tmp_path, "lr")[4:] == pytest.approx(plain_loop(tiny, "train.steps=6")["lr"][4:])
    assert "the learning rate now follows the schedule of 6 steps" in (tmp_path / "train.log").read_text()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-40] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("model-00001.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-1])),
        ("optimizer-00000.safetensors", lambda path: path.unlink()),
        ("optimizer-00001.safetensors", flip_a_bit),
        ("manifest.json", lambda path: path.write_text(path.read_text().replace('"step": 4', '"step": 5'))),
        ("", shutil.rmtree),
    ],
    ids=["truncated", "deleted", "bit", "manifest", "folder"],
)
def test_a_damaged_checkpoint_is_named_and_all_ranks_fall_back(tmp_path, tiny, name, harm):
    settings = "parallel.tensor=2 checkpoint.every=2"
    expected = results(train(tmp_path, tiny, settings))
    harm(damaged := tmp_path / "checkpoints/step_4" / name)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    train(tmp_path, tiny, settings)
    log = (tmp_path / "train.log").read_text()
    assert f"Damaged checkpoint: {damaged}" in log
    assert "Resuming from step 2" in log
    assert_same_run(results(tmp_path), expected, tolerance=0)


def test_with_no_good_checkpoint_there_is_no_fresh_start(tmp_path, tiny):
    train(tmp_path, tiny, "train.stop_at=2")
    flip_a_bit(tmp_path / "checkpoints/step_2/model-00000.safetensors")
    with pytest.raises(ChildProcessError, match=r"no good checkpoint: .*model-00000\.safetensors"):
        train(tmp_path, tiny)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(ValueError, match="no good checkpoint"):
        train(tmp_path, tiny)
    assert len(values(tmp_path)) == 2


def test_keep_removes_only_what_was_written_here(tmp_path, tiny):
    train(tmp_path, tiny, "train.stop_at=2 checkpoint.every=1")
    theirs = [tmp_path / "checkpoints" / name for name in ("step_1/notes.txt", "step_0/mine.txt", "best/x")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    train(tmp_path, tiny, "checkpoint.every=1 checkpoint.keep=1")
    ours = {
        tmp_path / "checkpoints/step_4" / name
        for name in ("manifest.json", "model-00000.safetensors", "optimizer-00000.safetensors")
    }
    assert set(contents(tmp_path / "checkpoints")) == {*theirs, *ours}


def test_a_version_1_checkpoint_opens_and_resumes(tmp_path):
    fixture = ROOT / "tests/train/version_1"
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    assert load_pretrained(run).embeddings.tokens.weight.equal(saved(run)["embeddings.tokens.weight"])
    settings = json.loads((fixture / "expected.json").read_text())
    train(run, [*settings["overrides"], f"data.train={fixture / 'corpus.txt'}", f"data.cache_dir={tmp_path}"])
    assert values(run) == pytest.approx(settings["losses"], abs=1e-5)


def test_a_version_2_folder_resumes_with_the_losses_that_it_would_have_had(tmp_path, monkeypatch):
    """The folder is frozen: never make it again. It has no `task`, `callbacks` or `data._target_`."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/train/version_2", tmp_path / "version_2"))
    run = train(tmp_path / "version_2/run", [])
    for key, expected in json.loads((run.parent / "expected.json").read_text()).items():
        assert values(run, key) == pytest.approx(expected, abs=1e-5)
    old, new = (json.loads((run / f"checkpoints/step_{n}/manifest.json").read_text()) for n in (2, 4))
    assert list(old) == list(new)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A copy of the frozen runs that version 1 stopped after 2 of 4 steps, as the current folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/version_1", tmp_path / "version_1"))
    return tmp_path / "version_1/stopped"


@pytest.mark.parametrize("kind", ["start_token", "special_tokens", "side_files", "table", "folder", "bare"])
def test_a_run_of_version_1_goes_on_with_the_losses_that_it_would_have_had(released, kind):
    run, first_command = released / kind, json.loads((released / f"{kind}.json").read_text())["overrides"]
    train(run, ["train.stop_at=3"])
    stored = yaml.safe_load((run / "config.yaml").read_text())["data"]
    assert (stored["special_tokens"], stored["start_token"]) == ("text", False)
    train(run, first_command, "train.stop_at=null")
    assert values(run) == pytest.approx(RELEASED_LOSSES[kind], abs=1e-5)


def test_a_sweep_knows_a_job_of_version_1_before_and_after_its_migration(released):
    overrides = json.loads((released / "bare.json").read_text())["overrides"]
    job = compose(overrides), stated_keys(overrides), ["optim.lr"]
    assert job_folder(released / "0", *job) == released / "bare"
    train(released / "bare", [])
    assert job_folder(released / "0", *job) == released / "bare"


def test_a_bert_of_version_1_goes_on_with_the_new_framing_and_says_so(released):
    run, expected = train(released / "bert", []), RELEASED_LOSSES["bert"]
    assert "goes on with a new framing" in (run / "train.log").read_text()
    assert values(run)[:2] == expected[:2]
    assert values(run)[2:] != expected[2:]
    assert values(run)[2:] == pytest.approx(expected[2:], abs=0.5)


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_with_the_unbroken_weights():
    script = [sys.executable, ROOT / "scripts/kill_and_resume.py", "--kills", "3", "--seed", "1"]
    done = subprocess.run(script, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 kills" in done.stdout
