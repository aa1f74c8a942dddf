"""Configs compose, mistakes are refused briefly, and what is left open is filled in sensibly."""

import sys

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from megapos.train import cli
from megapos.train.run.resolve import resolve
from megapos.train.settings import costs, hardware
from megapos.train.settings.compose import compose, quoted
from omegaconf import OmegaConf

from tests.train.runs import ROOT, assert_same_run, command, results, saved, train, values


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.step=5", "there is no setting train.step; did you mean train.steps?"),
        ("+train.step=5", "there is no setting train.step; did you mean train.steps?"),
        ("train.steps=many", "train.steps: Value 'many' of type 'str' could not be converted"),
        ("train.steps=0", "train.steps=0 must be above 0"),
        ("optim.lr=nan", "optim.lr=nan must be 0 or more"),
        ("train.precision=fp8", "train.precision=fp8 is unknown; use one of auto, fp32, bf16, fp16"),
        ("model=gpt5", "gpt2_medium"),
        ("model.position=alibi", "use one of sinusoid, learned, rotary"),
        (
            "model.heads=8 parallel.tensor=3",
            "parallel.tensor=3 does not divide model.heads=8; use 1, 2, 4 or 8",
        ),
        ("model.heads=5", "model.heads=5 does not divide model.hidden=24"),
        ("parallel.data=5", "parallel.data=5 does not divide train.global_batch=12; use 1, 2, 3, 4, 6 or 12"),
        (
            "parallel.data=2 train.micro_batch=4",
            "train.micro_batch=4 does not divide train.global_batch / parallel",
        ),
        ("parallel.pipeline=2 parallel.zero=3", "use parallel.zero=1 or 2"),
        ("parallel.pipeline=4", "parallel.pipeline=4 is more than model.layers=3"),
        ("train.device=cuda parallel.data=1200 train.global_batch=1200", "needs 1200 GPUs"),
        ("data.train=missing.txt", "missing.txt"),
        ("run_dir=/etc/hosts", "is a file; name a folder"),
        ("model.context=100000", "too short"),
        ("data.train=a(b).txt", "data.train"),
        ("data.train=é.txt", "its own quotes"),
        ("model._target_=nowhere.Model", "model._target_=nowhere.Model cannot be imported"),
        ("optim.no_decay=[nothing]", "'nothing' matches no parameter"),
    ],
)
def test_bad_input_is_refused_in_a_line_before_anything_starts(
    tmp_path, tiny, monkeypatch, capfd, overrides, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    with pytest.raises(SystemExit) as refusal:
        cli.main(["train", *tiny, *overrides.split()])
    assert message in refusal.value.code
    assert "\n" not in refusal.value.code
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("features", "precision"), [({"avx512_bf16": True}, "bf16"), ({"avx2": True}, "fp32")]
)
def test_auto_precision_is_bf16_only_with_instructions_for_it(monkeypatch, features, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert hardware.fast_precision("cpu") == precision


def test_auto_compiles_long_runs_only_and_only_with_a_compiler(monkeypatch):
    long = ["train.device=cpu", "model=gpt2", "train.steps=1000000"]
    assert resolve(compose(long)).train.compile is hardware.can_compile("cpu")
    assert resolve(compose([])).train.compile is False
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    assert resolve(compose(long)).train.compile is False


def test_a_large_recipe_does_not_fall_back_on_the_default_corpus():
    with pytest.raises(ValueError, match=r"data\.train has no default in this config"):
        compose(["experiment=gpt2_124m"])


@pytest.mark.parametrize(
    "body", ["train: {steps: 7}", "defaults: [override /optim: muon]\ntrain: {steps: 7}"]
)
def test_an_experiment_file_outside_the_package_needs_its_first_line(tmp_path, body):
    (path := tmp_path / "experiment/mine.yaml").parent.mkdir()
    path.write_text(f"# @package _global_\n{body}")
    assert compose(["experiment=mine"], str(tmp_path)).train.steps == 7
    path.write_text(body)
    with pytest.raises(ValueError, match="must start with the line"):
        compose(["experiment=mine"], str(tmp_path))


def test_pipeline_stages_count_the_head():
    config = resolve(
        compose(["model=gpt2", "model.vocab_size=50257", "parallel.pipeline=4", "train.device=cpu"])
    )
    assert [len(layers) for layers in costs.stage_layers(config)] == [4, 4, 4, 0]  # the head is 4.9 blocks


@given(st.text(st.sampled_from("a '\"\\${}=,(é"), min_size=1, max_size=8))
def test_any_text_can_be_quoted_as_an_override(text):
    from hydra.core.override_parser.overrides_parser import OverridesParser

    value = OverridesParser.create().parse_override(f"key={quoted(text)}").value()
    assert OmegaConf.create({"key": value}).key == text


def test_help_answers_without_torch():
    done = command("-X", "importtime", "-m", "megapos.train", "--help", program=[sys.executable])
    assert all(word in done.stdout for word in ("gpt_modern", "muon", "speedrun", "parallel.tensor"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "hydra" in imported
    assert imported.isdisjoint({"torch", "deepspeed"})


SHRUNK = (
    "model.layers=2 model.hidden=16 model.heads=2 model.context=8 data.tokenizer=bytes data.val_samples=2 "
    "train.global_batch=4 train.stop_at=2 train.device=cpu train.compile=false parallel.data=2"
)


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "configs/experiment").iterdir()))
def test_every_recipe_composes_and_runs_shrunk(tmp_path, tiny, name):
    overrides = [f"experiment={name}", *tiny[:2], *SHRUNK.split()]
    if compose(overrides).model.init_from:
        overrides.append(f"model.init_from={train(tmp_path / 'source', overrides[1:])}")
    assert 0 < values(train(tmp_path / "run", overrides), "val_loss")[0] < 6


@pytest.mark.parametrize(
    ("name", "vocabulary", "count"),
    [("gpt2", 50257, 124_439_808), ("gpt2_medium", 50257, 354_823_168), ("bert_base", 30522, 110_104_890)],
)
def test_presets_have_the_published_sizes(name, vocabulary, count):
    from megapos.train.engine.model import construct

    model = construct(resolve(compose([f"model={name}", f"model.vocab_size={vocabulary}"])), None)
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_a_runs_config_reruns_it_in_a_new_folder(tmp_path, tiny):
    first = train(tmp_path / "first run", tiny, "optim=muon")
    assert yaml.safe_load((first / "config.yaml").read_text())["train"]["micro_batch"] == 12
    done = command("train", "--config-dir", first, "--config-name", "config", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    (second,) = (tmp_path / "runs").iterdir()
    assert_same_run(results(second), results(first), tolerance=0)
    assert {path.name for path in tmp_path.iterdir()} == {"first run", "runs"}


def test_a_users_own_config_model_and_optimizer(tmp_path, tiny, monkeypatch):
    folder = ROOT / "examples/custom"
    own = ["--config-dir", folder, "--config-name", "mixer", *tiny, "parallel.tensor=2", "parallel.data=2"]
    done = command(
        "train",
        *own,
        "parallel.zero=3",
        f"run_dir={tmp_path}/a",
        cwd=folder,
    )
    assert (done.returncode, done.stderr) == (0, "")
    monkeypatch.syspath_prepend(folder)
    plugged = "model._target_=mixer.Mixer +model.args.window=4 "
    plugged += "optim._target_=torch.optim.RMSprop +optim.args.alpha=0.95"
    assert_same_run(results(tmp_path / "a"), results(train(tmp_path / "b", tiny, plugged)))
    assert "mix.weight/square_avg" in saved(tmp_path / "a", "optimizer")
    assert compose([], str(folder), "mixer").model.args == {"window": 4}
