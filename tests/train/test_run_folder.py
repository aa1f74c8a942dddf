"""A run folder describes itself, takes nothing of the user's, and goes on only with what was checked."""

import json
import shutil
import sys
import types

import numpy as np
import pytest
import torch
import transformers
import yaml
from megapos.train import cli
from megapos.train.run.preparation import prepared
from megapos.train.settings import hardware
from megapos.train.settings.compose import compose, stated_keys

from megapos.data.tokenizer import load_tokenizer
from tests import mock_hub
from tests.data.families import sentence_piece
from tests.train.faults import Faulty, planted
from tests.train.runs import ROOT, assert_same_run, metrics, plain_loop, results, train
from tests.train.test_resume import contents


def prepare(folder, overrides="", launched=0):
    """What the ranks would be given. It starts none."""
    overrides = [*(overrides.split() if isinstance(overrides, str) else overrides), f"run_dir={folder}"]
    with prepared(compose(overrides), stated_keys(overrides), launched) as job:
        return job


@pytest.fixture(scope="module")
def _stopped_run(tmp_path_factory, corpus):
    """Its device and its layout were left open."""
    folder = tmp_path_factory.mktemp("stopped")
    settings = f"data.train={corpus} data.cache_dir={folder}/cache model.hidden=24 model.context=13 "
    settings += "train.steps=4 train.stop_at=2 train.sample_tokens=0 checkpoint.keep=0 log.tensorboard=false "
    settings += "optim._target_=torch.optim.SGD +optim.args.momentum=0.9"
    return train(folder / "run", settings.split())


@pytest.fixture
def run(_stopped_run, tmp_path):
    return shutil.copytree(_stopped_run, tmp_path / "run")


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(total_memory=8e10)
    )


@pytest.fixture
def base(tmp_path):
    """A Hugging Face model with 128 positions."""
    config = transformers.GPT2Config(vocab_size=258, n_layer=1, n_embd=8, n_head=2, n_positions=128)
    config.update({"bos_token_id": 256, "eos_token_id": 256})
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    load_tokenizer("bytes").save(tmp_path / "base")
    return tmp_path / "base"


def test_a_run_resumes_from_its_folder_alone_from_anywhere_and_keeps_its_history(
    tmp_path, tiny, corpus, monkeypatch
):
    (project := tmp_path / "project [1]").mkdir()
    shutil.copy(corpus, project)
    transformers.PreTrainedTokenizerFast(tokenizer_object=sentence_piece(), eos_token="</s>").save_pretrained(
        project / "words"
    )
    monkeypatch.chdir(project)
    settings = "data.train=*.jsonl data.tokenizer=words model.vocab_size=0 optim.weight_decay=0.5"
    expected = plain_loop(tiny, settings)
    train(project / "run", tiny, f"{settings} checkpoint.every=1 checkpoint.keep=0 train.stop_at=2")
    shutil.rmtree(project / "words")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    cli.main(["train", "run_dir='project [1]/run'"])
    assert_same_run(results(project / "run"), expected)
    assert len(list((project / "run/checkpoints").iterdir())) == 4


def test_what_is_stated_goes_on_top_and_stays(run):
    config = prepare(run, "optim.lr=0.5 +optim.args.nesterov=true checkpoint.keep=2").config
    assert (config.optim.lr, config.checkpoint.keep, config.train.stop_at) == (0.5, 2, None)
    assert config.optim.args == {"momentum": 0.9, "nesterov": True}
    assert (config.model.hidden, config.train.steps) == (24, 4)
    assert prepare(run).config == config


def test_an_edit_of_the_stored_config_counts_as_stated(run):
    stored = yaml.safe_load((run / "config.yaml").read_text())
    stored["parallel"]["tensor"], stored["train"]["steps"] = 3, 9
    (run / "config.yaml").write_text(yaml.safe_dump(stored))
    config = prepare(run).config
    assert (config.parallel.tensor, config.train.steps) == (3, 9)
    (run / "config.yaml").write_text(yaml.safe_dump(stored).replace("steps: 9", "stpes: 9"))
    with pytest.raises(ValueError, match=r"config\.yaml is not a run's config.*did you mean train\.steps"):
        prepare(run)


def test_without_its_config_a_run_takes_the_checkpoints_but_imports_no_class_unasked(run):
    (run / "config.yaml").unlink()
    with pytest.raises(ValueError, match=r"optim\._target_ was torch\.optim\.SGD and is None"):
        prepare(run)
    config = prepare(run, "optim._target_=torch.optim.SGD").config
    assert (config.checkpoint.keep, config.optim.args) == (0, {"momentum": 0.9})


def test_what_the_machine_chose_is_chosen_again(run, request):
    config = prepare(run, launched=6).config
    assert (config.parallel.tensor, config.parallel.data, config.train.micro_batch) == (2, 3, 8)
    request.getfixturevalue("four_gpus")
    config = prepare(run).config
    assert (config.train.device, config.train.precision, config.parallel.ranks) == ("cuda", "bf16", 4)


def test_a_stated_layout_stays_until_it_no_longer_works(run):
    prepare(run, "parallel.tensor=3 parallel.data=2")
    assert prepare(run, "parallel.zero=1").config.parallel.ranks == 6
    with pytest.raises(ValueError, match="the launcher started 4 ranks"):
        prepare(run, "parallel.tensor=3", launched=4)
    job = prepare(run, launched=4)
    assert job.config.parallel.ranks == 4
    assert "parallel.tensor=3 parallel.data=2 parallel.zero=1 does not work here" in job.notes[0]
    prepare(run, "parallel.data=2")
    assert prepare(run, "parallel=auto").config.parallel.data == 1


def test_a_recipe_that_demands_a_corpus_finds_it_in_the_run(run, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    with pytest.raises(SystemExit, match=r"model\.hidden was 24 and is 768"):
        cli.main(["train", "experiment=gpt2_124m", f"run_dir={run}"])


def test_a_run_with_no_checkpoint_starts_again_and_derives_its_settings_anew(tmp_path, tiny):
    prepare(tmp_path, [*tiny[:2], "model.hidden=24", "optim=muon", "checkpoint.keep=0"])
    job = prepare(tmp_path, "model.hidden=48 optim=adamw")
    assert (job.config.model.mlp_hidden, job.config.optim.warmup, job.config.checkpoint.keep) == (192, 50, 0)
    assert "checkpoint.keep=0" in job.notes[0]


@pytest.mark.parametrize(
    "names",
    [
        "config.yaml",
        "config.yaml .lock",
        "environment.json",
        "megapos.json",
        "metrics.jsonl .lock",
        "train.log",
        "latest",
        "tokenizer/notes.txt",
        "origin/notes.txt",
        "checkpoints/step_5/manifest.json",
        "model.safetensors",
    ],
)
def test_the_users_own_files_are_refused_and_left_as_they_are(tmp_path, tiny, names):
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('{"mine": 1}')
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"a {names.split()[0].partition('/')[0]}.*use a new folder"):
        prepare(tmp_path, tiny)
    assert contents(tmp_path) == before


def test_files_that_a_run_does_not_touch_may_lie_in_its_folder(tmp_path, tiny):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "train.log").touch()
    (tmp_path / "checkpoints").mkdir()
    prepare(tmp_path, tiny)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_run_of_version_1_that_died_before_its_first_checkpoint_is_known_by_its_config(tmp_path, tiny):
    shutil.copy(ROOT / "tests/train/version_1/run/config.yaml", tmp_path)
    (tmp_path / ".lock").touch()
    assert prepare(tmp_path, tiny[:2]).config.model.hidden == 96


def test_a_run_cannot_be_put_into_its_own_source(base, run, tmp_path):
    (tmp_path / "link").symlink_to(base)
    for source, folder in [
        (base, base),
        (tmp_path / "link", base),
        (run, run),
        (run / "checkpoints/step_2", run),
    ]:
        before = contents(folder)
        with pytest.raises(ValueError, match=r"holds model\.init_from=.* itself"):
            prepare(folder, f"model.init_from={source}")
        assert contents(folder) == before


def test_a_hub_models_revision_is_recorded_and_used_again(base, tmp_path, tiny, monkeypatch):
    with mock_hub.serving(monkeypatch, tmp_path / "hub") as hub:
        commit = hub.push("owner/model", base)
        prepare(tmp_path / "run", [*tiny[:2], "model.init_from=owner/model"])
        (base / "README.md").write_text("newer")
        assert hub.push("owner/model", base) != commit
        assert prepare(tmp_path / "run").config.model.init_from == f"owner/model@{commit}"
    assert json.loads((tmp_path / "run/origin/origin.json").read_text())["revision"] == commit


def test_a_tuned_run_resumes_by_its_first_command_when_its_source_is_gone(base, tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = [
        *tiny[:2],
        "model.init_from=base",
        "train.steps=2",
        "train.global_batch=2",
        "parallel.tensor=1",
    ]
    train(tmp_path / "run", command, "train.stop_at=1")
    shutil.rmtree(base)
    assert prepare(tmp_path / "run", command).config.model.context == 128
    with pytest.raises(ValueError, match=r"model\.context was 128 and is 64"):
        prepare(tmp_path / "run", "model.context=64")


def test_a_value_in_a_config_file_is_stated_though_it_equals_the_default(base, tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    file, flags = tmp_path / "mine.yaml", ["--config-dir", str(tmp_path), "--config-name", "mine"]
    start = f"defaults: [megapos, _self_]\nmodel:\n  init_from: {base}\n"
    file.write_text(f"{start}  layers: 3")
    with pytest.raises(SystemExit, match=r"model\.layers=3 contradicts"):
        cli.main(["train", *flags, f"run_dir={tmp_path}/run"])
    file.write_text(f"{start}  context: 64\n  kv_heads: 0")
    cli.main(["train", *flags, *tiny[:2], "train.steps=1", "parallel.tensor=1", f"run_dir={tmp_path}/run"])
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["model"]["context"] == 64


def test_text_that_is_replaced_before_a_restart_is_noticed(tmp_path, tiny, corpus):
    text = shutil.copy(corpus, tmp_path)
    fault = planted(Faulty, fault="write_and_kill", start=36, marker=tmp_path / "marker", victim=text)
    with pytest.raises(ChildProcessError, match=r"data changed after the run had started.*words\.jsonl"):
        train(tmp_path / "run", tiny, f"{fault} data.train={text} checkpoint.every=1 launch.restarts=1")
    shutil.copy(corpus, tmp_path)
    assert [step for step, _ in metrics(train(tmp_path / "run", []))] == [1, 2, 3, 4]


def test_a_token_file_that_is_rewritten_during_a_run_ends_it(tmp_path, tiny):
    np.arange(250, dtype="<u2").repeat(4).tofile(tokens := tmp_path / "tokens.bin")
    fault = planted(Faulty, fault="write", start=12, victim=tokens)
    with pytest.raises(ChildProcessError, match=r"tokens\.bin changed while it was in use"):
        train(tmp_path / "run", tiny, f"{fault} data.train={tokens} train.steps=20")
    assert not (tmp_path / "run/tokenizer").exists(), "nobody has named these tokens' tokenizer"


def test_the_header_counts_spelled_special_tokens_and_a_changed_validation_file_is_named(tmp_path, tiny):
    (val := tmp_path / "val.txt").write_text("one story<|endoftext|>another one<|endoftext|>the last")
    run = train(tmp_path / "run", tiny, f"data.val={val} train.stop_at=1")
    assert "val.txt spells 2 special tokens" in (run / "train.log").read_text()
    val.write_text("something else altogether")
    with pytest.raises(ValueError, match=r"val\.txt has changed"):
        prepare(run)


def test_a_resumed_run_is_the_same_run_in_weights_and_biases(tmp_path, tiny, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = train(tmp_path / "run", tiny, "log.wandb=test train.stop_at=1")
    train(run, [], "train.stop_at=2")
    ids = [path.stem.removeprefix("run-") for path in run.glob("wandb/offline-run-*/*.wandb")]
    assert len(ids) == 2
    (run / "megapos.json").unlink()  # as in version 1
    assert ids[0] == ids[1] == prepare(run).wandb_id


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("model.hidden=12000000", "model.hidden=12000000"),
        ("model.layers=1000000", "model.layers=1000000"),
        ("model.layers=1000000 model.hidden=6", "model.layers=1000000"),
        ("model.vocab_size=1e10", "model.vocab_size=10000000000"),
        ("model.context=1e9", "model.context=1000000000"),
        ("model.max_positions=1e12", "model.max_positions=1000000000000"),
        ("train.global_batch=1e12", "train.global_batch=1000000000000"),
        ("train.global_batch=1e6 train.micro_batch=1e6", "train.micro_batch=1000000"),
        ("parallel.data=500", "parallel.data=500"),
        ("model=gpt2_medium parallel.data=24", "parallel.data=24"),
        ("model.hidden=12000000 model._target_=megapos.GPT", "model.hidden=12000000"),
    ],
)
def test_a_job_that_is_too_large_is_told_what_it_needs_and_what_there_is(
    tmp_path, monkeypatch, settings, named
):
    monkeypatch.setattr(hardware, "host_memory", lambda: 16 * 2**30)
    with pytest.raises(
        ValueError, match=r"needs at least [\d,.]+ GiB .* the machine has 16\.0 GiB"
    ) as refusal:
        prepare(tmp_path / "run", f"{settings} train.device=cpu")
    assert named in str(refusal.value)
    assert not list(tmp_path.iterdir())


def test_hundreds_of_ranks_are_refused_on_a_few_cores_whatever_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "host_memory", lambda: 2**40)
    monkeypatch.setattr(hardware, "core_count", lambda: 16)
    with pytest.raises(ValueError, match=r"needs 500 processes \(parallel\.data=500\).* has 16 cores"):
        prepare(tmp_path, "parallel.data=500 train.global_batch=500 train.device=cpu")


def test_a_job_that_is_too_large_for_the_gpus_is_refused_before_it_is_planned(tmp_path, four_gpus):
    with pytest.raises(ValueError, match=r"the 4 GPUs have 298\.0 GiB.*model\.hidden=12000000"):
        prepare(tmp_path, "model.hidden=12000000")
