"""Runs with a dataset and callbacks of the user's: on any layout, across resumes, and as the docs show."""

import itertools
import json
import re
import shlex
import shutil

import pytest
import torch
import torch.nn.functional as F
import yaml
from megapos.train.engine.model import construct
from megapos.train.run.opening import open_data
from megapos.train.run.preparation import prepared
from megapos.train.run.resolve import resolve
from megapos.train.settings.compose import compose, stated_keys
from megapos.train.settings.entries import named_callbacks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megapos import load_pretrained
from tests.train.runs import (
    BERT,
    ROOT,
    assert_same_run,
    layout,
    metrics,
    plain_loop,
    reset_by_name,
    results,
    train,
    values,
)

OWN = "tests.train.own_classes"
NOISY = f"data.train=null data._target_={OWN}.Noisy data.val_fraction=0.2"
DIARY = f"+callbacks.diary._target_={OWN}.Diary"


def diary(run):
    return [tuple(json.loads(line)) for line in (run / "diary").read_text().splitlines()]


def config_for(run, overrides):
    """What a start would train with. It starts no ranks."""
    overrides = [*overrides.split(), f"run_dir={run}"]
    with prepared(compose(overrides), stated_keys(overrides)) as job:
        return job.config


@pytest.mark.parametrize(
    ("model", "first", "second"),
    [("", "data=2 micro_batch=2", "pipeline=2"), (BERT, "pipeline=2 micro_batch=4", "tensor=2")],
    ids=["gpt", "bert"],
)
def test_own_data_matches_a_plain_loop_across_a_change_of_layout(tmp_path, tiny, model, first, second):
    train(tmp_path, tiny, f"{NOISY} {model} {layout(first)} train.stop_at=2")
    train(tmp_path, [], f"parallel=auto parallel.tensor=1 {layout(second)}")
    assert_same_run(results(tmp_path), plain_loop(tiny, f"{NOISY} {model}"))
    assert load_pretrained(tmp_path).architecture.context == 13


def test_extras_reach_a_models_own_loss_and_its_metrics_the_validation_line(tmp_path, tiny):
    settings = f"{NOISY} model.dropout=0 train.steps=1"
    run = train(tmp_path, tiny, f"{settings} model._target_={OWN}.Weighted parallel.data=2")
    config = resolve(compose([*tiny, *settings.split()]))
    model, batch = construct(config, None).to_empty(device="cpu"), open_data(config)[1].train_batch(0, 12)
    reset_by_name(model, 0)
    each = F.cross_entropy(model(batch.tokens).transpose(1, 2), batch.targets, reduction="none")
    expected = (each * batch.extras["weight"]).sum() / batch.extras["weight"].sum()
    torch.testing.assert_close(values(run)[0], expected.item(), atol=1e-5, rtol=0)
    assert re.search(r"validation loss \S+  val_accuracy \d", (run / "train.log").read_text())


def test_callbacks_get_each_event_once_and_stop_all_ranks_and_keep_their_state(tmp_path, tiny):
    stop = "+callbacks.diary.args.stop_in=step +callbacks.diary.args.at=1"
    run = train(tmp_path, tiny, f"{DIARY} {stop} parallel.data=2 train.log_every=9 log.tensorboard=true")
    assert diary(run) == [("start", 0), ("step", 1), ("validation", 1), ("checkpoint", 1), ("end", 1)]
    assert "callbacks.diary stops the run at step 1: enough" in (run / "train.log").read_text()
    assert [step for step, _ in metrics(run)] == [1]

    stop = "+callbacks.diary.args.stop_in=checkpoint +callbacks.diary.args.at=2"
    train(run, [], f"{stop} checkpoint.every=2 parallel.data=1 parallel.pipeline=2")
    assert diary(run)[5:] == [("start", 1), ("step", 2), ("checkpoint", 2), ("validation", 2), ("end", 2)]

    train(run, [], "parallel.pipeline=1")
    expected = plain_loop(tiny)
    assert values(run, "summed") == pytest.approx(list(itertools.accumulate(expected["loss"])), abs=1e-4)
    assert_same_run(results(run)["weights"], expected["weights"])
    assert len(EventAccumulator(str(run / "tensorboard")).Reload().Scalars("summed")) >= 2


def test_an_exception_in_a_callback_names_it(tmp_path, tiny):
    with pytest.raises(OSError, match=r"callbacks.LogsLoss .* a metric named loss .* on_step at step 1"):
        train(tmp_path, tiny, f"callbacks=[{{_target_:{OWN}.LogsLoss}}] parallel.data=2")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+callbacks.a._target_=nowhere.A", "callbacks.a._target_=nowhere.A cannot be imported"),
        ("data._target_=nowhere.A", "data._target_=nowhere.A cannot be imported"),
        ("data._target_=json", "is not a class"),
        ("+callbacks.a.args.b=1", "callbacks.a takes a class and its arguments"),
        ("+model.parts.mlp.args.b=1", "model.parts.mlp takes a class and its arguments"),
        (f"{DIARY} +callbacks.diary.at=1", r"\+callbacks.diary.args.NAME"),
        (f"{DIARY} +callbacks.diary.args.when=1", "cannot be built .*when"),
        (f"+callbacks.a._target_={OWN}.Misspelled", "has a method on_step_end"),
        ("callbacks=[a.B]", "must be a list like"),
        ("+data.args.size=1", "name it in data._target_"),
        ("task=dream", "task=dream is unknown; use pretrain"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, tiny, overrides, message):
    with pytest.raises(ValueError, match=message):
        config_for(tmp_path / "run", " ".join([*tiny, overrides]))
    assert not (tmp_path / "run").exists()


def test_a_recipe_that_demands_a_corpus_takes_a_dataset_in_its_place():
    assert compose(["data=gpt2_tokens", "data._target_=a.B"]).data.train is None


EVERY_CLASS = (
    f"data._target_={OWN}.Noisy +data.args.size=40 +data.args.top=9 {DIARY} +callbacks.diary.args.at=7 "
    f"+model.parts.norm._target_={OWN}.Scaled +model.parts.norm.args.eps=0.01 model.freeze=[embeddings.*]"
)


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    small = "model.layers=1 model.hidden=12 model.context=8 parallel.tensor=1 log.tensorboard=false"
    more = "train.stop_at=1 train.device=cpu train.sample_tokens=0"
    return train(tmp_path_factory.mktemp("stopped"), EVERY_CLASS.split(), f"{small} {more}")


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return shutil.copytree(stopped_once, tmp_path / "run")


def test_what_is_stated_at_a_resume_merges_with_what_is_stored(stopped):
    stated = "+data.args.top=9 +model.parts.norm.args.eps=0.01 +callbacks.diary.args.stop_in=step"
    config = config_for(stopped, f"{stated} +callbacks.more._target_={OWN}.LogsLoss")
    assert config.data.args == {"size": 40, "top": 9}
    assert config.model.parts == {"norm": {"_target_": f"{OWN}.Scaled", "args": {"eps": 0.01}}}
    assert config.model.freeze == ["embeddings.*"]
    assert config.callbacks["diary"] == {"_target_": f"{OWN}.Diary", "args": {"at": 7, "stop_in": "step"}}
    assert list(config_for(stopped, "").callbacks) == ["diary", "more"]
    replaced = config_for(stopped, f"+callbacks.more=null +callbacks.diary._target_={OWN}.LogsLoss")
    assert replaced.callbacks == {"diary": {"_target_": f"{OWN}.LogsLoss"}}
    assert config_for(stopped, "callbacks=[]").callbacks == []


def test_a_run_that_saved_nothing_merges_its_callbacks_too(tmp_path):
    config_for(tmp_path, EVERY_CLASS)
    config = config_for(tmp_path, "+callbacks.diary.args.at=8 +model.parts.norm=null")
    assert config.callbacks == {"diary": {"_target_": f"{OWN}.Diary", "args": {"at": 8}}}
    assert config.model.parts == {}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+data.args.size=41", "the length of the dataset was 40 and is 41"),
        (f"data._target_={OWN}.Other", f"data._target_ was {OWN}.Noisy and is {OWN}.Other"),
        ("data._target_=null", f"trained on data._target_={OWN}.Noisy"),
        ("+model.parts.norm.args.eps=0.1", "model.parts was"),
        ("model.freeze=[]", "model.freeze was"),
    ],
)
def test_another_experiment_is_refused(stopped, overrides, message, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(ValueError, match=message):
        config_for(stopped, overrides)


def test_a_checkpoint_alone_causes_no_import(stopped, monkeypatch):
    (stopped / "config.yaml").unlink()
    part = f"+model.parts.norm._target_={OWN}.Scaled +model.parts.norm.args.eps=0.01"
    with monkeypatch.context() as patch:
        patch.setattr("pkgutil.resolve_name", lambda name: pytest.fail(f"{name} was imported"))
        with pytest.raises(ValueError, match=r"model\.parts was"):
            config_for(stopped, "")
    with pytest.raises(ValueError, match=r"name it in data\._target_"):
        config_for(stopped, part)
    config = config_for(stopped, f"{part} data._target_={OWN}.Noisy")
    assert (config.data.args, config.callbacks) == ({"size": 40, "top": 9}, None)


def blocks_under(page, heading):
    """The first block of each language that follows a heading."""
    section = (ROOT / "docs" / page).read_text().partition(f"## {heading}\n")[2]
    return dict(reversed(re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL)))


def test_the_worked_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    dataset, callback = blocks_under("data.md", "Your own dataset"), blocks_under("runs.md", "Callbacks")
    (tmp_path / "sums.py").write_text(dataset["python"])
    (tmp_path / "stopping.py").write_text(callback["python"])
    overrides = [word for example in (dataset, callback) for word in shlex.split(example["sh"])[2:]]
    quick = "train.eval_every=2 +callbacks.early.args.least_gain=99 parallel.tensor=1 log.tensorboard=false"
    run = train(tmp_path / "run", overrides, f"{quick} train.device=cpu train.sample_tokens=0")
    assert [step for step, _ in metrics(run, "val_loss")] == [2, 4, 6]
    assert values(run, "best_val_loss") == values(run, "val_loss")[:1] * 3
    assert (run / "latest").read_text() == "step_6\n"

    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/early.yaml").write_text(f"# @package _global_\n{callback['yaml']}")
    in_file = compose(["experiment=early"], str(tmp_path)).callbacks
    assert named_callbacks(in_file) == {"EarlyStopping": yaml.safe_load(callback["yaml"])["callbacks"][0]}
