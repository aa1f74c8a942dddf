"""The version, the resolved config, and suggestions for what other tools call things."""

import sys
import tomllib

import hydra
import pytest
import yaml
from hydra.core.global_hydra import GlobalHydra
from megapos.train import cli
from megapos.train.run.outcome import Outcome, conclude
from megapos.train.run.preparation import prepared
from megapos.train.settings.compose import compose, stated_keys
from megapos.train.settings.config import Config
from megapos.train.settings.suggestions import OTHER_NAMES
from omegaconf import OmegaConf

from tests.train.runs import ROOT, train


@pytest.mark.parametrize("words", ["--version", "train --version"])
def test_the_version_is_the_projects(capsys, words):
    cli.main(words.split())
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"megapos {version}\n"


def test_the_printed_config_is_the_one_that_trains_and_nothing_is_written(tmp_path, tiny, capsys):
    def printed(*overrides):
        capsys.readouterr()
        cli.main(["config", *overrides, f"run_dir={tmp_path / 'run'}"])
        return yaml.safe_load(capsys.readouterr().out) | {"run_dir": None}

    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    overrides = [*tiny, "optim.lr=null", "parallel.tensor=0", "train.precision=auto"]
    foreseen = printed(*overrides)
    assert not files()
    assert foreseen == yaml.safe_load((train(tmp_path / "run", overrides) / "config.yaml").read_text())
    before, foreseen["train"]["steps"] = files(), 9
    assert printed("train.steps=9") == foreseen
    assert files() == before


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("train learning_rate=1e-3", "did you mean optim.lr?"),
        ("train optim.learning_rate=1e-3", "did you mean optim.lr?"),
        ("train +lr=1e-3", "did you mean optim.lr?"),
        ("train train.lr=1e-3", "did you mean optim.lr?"),
        ("train lerning_rate=1e-3", "did you mean optim.lr?"),
        ("train batch_size=8", "did you mean train.global_batch?"),
        ("train trainer.max_steps=8", "did you mean train.steps?"),
        ("train tp=2", "did you mean parallel.tensor?"),
        ("train model.seq_len=8", "did you mean model.context?"),
        ("train output_dir=a", "did you mean run_dir?"),
        ("train gradient_accumulation_steps=2", "follows from train.global_batch"),
        ("train zzz=1", "see `megapos train --help`"),
        (
            "train --steps 5",
            "no flag --steps, and settings are written as key=value; did you mean train.steps?",
        ),
        ("train --tensor-model-parallel-size=2", "did you mean parallel.tensor?"),
        ("train --train.steps=5", "did you mean train.steps?"),
        ("train --model gpt2", "did you mean model=OPTION"),
        ("config --learning_rate 1", "did you mean optim.lr?"),
    ],
)
def test_another_tools_name_leads_to_ours(monkeypatch, words, advice):
    monkeypatch.setattr(sys, "argv", [])
    with pytest.raises(SystemExit) as refusal:
        cli.main(words.split())
    assert advice in refusal.value.code


def test_every_suggested_setting_exists():
    assert OTHER_NAMES.keys() <= {*Config().settings(), "run_dir"}


def test_a_callers_own_hydra_is_left_as_it_was(tmp_path):
    def theirs():
        return OmegaConf.to_container(hydra.compose("theirs", return_hydra_config=True))

    (tmp_path / "theirs.yaml").write_text("name: ${hydra.job.name}")
    GlobalHydra.instance().clear()
    with hydra.initialize_config_dir(str(tmp_path), job_name="theirs", version_base="1.2"):
        before = theirs()
        assert compose(["model=gpt2"]).model.layers == 12
        assert "model.layers" in stated_keys(["model=gpt2"])
        assert theirs() == before


def test_the_keys_of_a_file_on_the_users_search_path_are_stated(tmp_path):
    (tmp_path / "more/optim").mkdir(parents=True)
    (tmp_path / "more/optim/far.yaml").write_text("clip: 2")
    search = f"hydra: {{searchpath: ['file://{tmp_path}/more']}}"
    (tmp_path / "mine.yaml").write_text(f"defaults: [megapos, _self_]\n{search}")
    assert compose(["optim=far"], str(tmp_path), "mine").optim.clip == 2
    assert stated_keys(["optim=far"], str(tmp_path), "mine") == {"optim", "optim.clip"}


def test_no_sample_is_drawn_from_a_model_with_a_part_of_the_users(tmp_path, tiny, capsys):
    overrides = [*tiny, "train.sample_tokens=5", f"run_dir={tmp_path}"]
    with prepared(compose(overrides)) as job:
        job.config.model.parts = {"mlp": {"_target_": "mine.MLP"}}
        conclude(job, Outcome(step=2, val_loss=1.0))
    said = capsys.readouterr().out
    assert said.startswith("Stopped by a callback and saved step 2.\nValidation loss 1.0000")
    assert "Sample" not in said
