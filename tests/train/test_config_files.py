"""Configs as people write them, and which of their keys count as stated."""

import pytest
from megapos.train.settings.compose import compose, stated_keys


def test_a_count_may_be_written_with_an_exponent(tmp_path):
    (tmp_path / "mine.yaml").write_text("---\ndefaults: [megapos, _self_]\noptim: {warmup: 2e3}")
    config = compose(
        ["train.steps=1e7", "train.stop_at=2.5e3", "data.val_samples=1E2"], str(tmp_path), "mine"
    )
    counts = config.train.steps, config.train.stop_at, config.data.val_samples, config.optim.warmup
    assert repr(counts) == "(10000000, 2500, 100, 2000)"


@pytest.mark.parametrize("value", ["2.5", "1e-3", "inf", "nan", "1e30"])
def test_a_count_that_is_not_exactly_a_whole_number_is_refused(value):
    with pytest.raises(ValueError, match=r"train\.steps: Value"):
        compose([f"train.steps={value}"])


@pytest.mark.parametrize(
    "start",
    [
        "---\n# @package _global_\n",
        "# @package _global_\n---\n",
        "--- # @package _global_\n",
        "%YAML 1.1\n---\n# @package _global_\n",
        "# Mine.\n\n# @package _global_\n",
        "\ufeff# @package _global_\r\n",
    ],
)
def test_an_experiments_package_line_may_follow_whatever_yaml_allows(tmp_path, start):
    (path := tmp_path / "experiment/mine.yaml").parent.mkdir()
    path.write_text(f"{start}defaults: [override /optim: muon]\ntrain: {{steps: 7}}", "utf-8")
    config = compose(["experiment=mine"], str(tmp_path))
    assert (config.train.steps, config.optim.name) == (7, "muon")


def test_a_file_that_is_not_utf_8_is_named(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [megapos, _self_]", "utf-16")
    with pytest.raises(ValueError, match=r"mine\.yaml is not UTF-8"):
        compose([], str(tmp_path), "mine")


@pytest.mark.parametrize(
    ("overrides", "keys"),
    [
        ("", ""),
        ("train.steps=800 run_dir=a hydra.verbose=false", "train.steps"),
        ("model={context:64} +optim.args.a.b=1 ~train.seed", "model.context optim.args train.seed"),
        ("model=gpt_tiny", "model model.init_std"),
        ("model=mine", "model model.init_std model.layers"),
        ("experiment=mine", "data data.train checkpoint.keep"),
    ],
)
def test_the_stated_keys_are_those_of_overrides_and_of_chosen_files(tmp_path, overrides, keys):
    files = {
        "model": "defaults: [gpt_tiny, _self_]\nlayers: 3",
        "experiment": "# @package _global_\ndefaults: [override /data: python_docs]\ncheckpoint: {keep: 2}",
    }
    for group, text in files.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "mine.yaml").write_text(text)
    assert stated_keys(overrides.split(), str(tmp_path)) == set(keys.split())
