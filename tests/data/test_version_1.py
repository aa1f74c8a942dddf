"""Runs and token files that version 1 wrote. The fixtures are frozen: never make them again.

Each run stopped after 2 of its 4 steps. `stopped/KIND.json` has its overrides, with paths from `version_1`,
and the rows that version 1 gave for all 4. The tokenizer that `prepared.meta.json` names is no longer there.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from megapos.data.config import DataConfig
from megapos.data.dataset import Dataset, tokenizer_for
from megapos.data.migration import migrate_data_config
from megapos.data.resume import data_differences
from tests.data.samples import dataset
from tests.train import runs

SAME_BATCHES = ["start_token", "special_tokens", "side_files", "prepared", "bare", "folder", "table"]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "version_1", tmp_path / "version_1"))


def resumed(kind, migrate=True):
    """The data of a run, the notes of its migration, and its differences from the checkpoint's record."""
    manifest = json.loads(Path(f"stopped/{kind}/checkpoints/step_2/manifest.json").read_text())
    stored, model = manifest["config"]["data"], manifest["config"]["model"]
    masked = model["kind"] == "bert"
    migration = migrate_data_config(stored, masked=masked, run_tokenizer=Path(f"stopped/{kind}/tokenizer"))
    assert migrate_data_config(migration.config, masked=masked).config == migration.config
    config = DataConfig(**(migration.config if migrate else stored))
    sizes = {"context": model["context"], "vocab_size": model["vocab_size"]}
    data = Dataset(config, tokenizer_for(config), masked=masked, seed=0, **sizes)
    return data, migration.notes, data_differences(manifest["data"], data)


@pytest.mark.parametrize("kind", SAME_BATCHES)
def test_a_migrated_run_gets_the_batches_that_it_would_have_had(kind):
    data, notes, differences = resumed(kind)
    expected, batch = json.loads(Path(f"stopped/{kind}.json").read_text()), data.train_batch(0, 16)
    assert (batch.tokens.tolist(), batch.targets.tolist()) == (expected["tokens"], expected["targets"])
    assert notes == differences == data.notes == []


@pytest.mark.parametrize(("kind", "loss"), [("start_token", 5.99194717), ("special_tokens", 5.53000859)])
def test_a_run_resumes_to_the_validation_loss_that_version_1_reached(kind, loss):
    run = runs.train(Path(f"stopped/{kind}").absolute(), [])
    assert runs.metrics(run, "val_loss")[-1] == (4, pytest.approx(loss, abs=1e-5))
    stored = yaml.safe_load((run / "config.yaml").read_text())["data"]
    assert (stored["start_token"], stored["special_tokens"]) == (False, "text")


def test_a_bert_goes_on_with_the_new_framing_and_says_so():
    data, notes, differences = resumed("bert")
    batch = data.train_batch(0, 16)
    assert differences == []
    assert "new framing" in notes[0]
    assert (batch.tokens == 2).sum() == (batch.tokens == 3).sum() > 16


@pytest.mark.parametrize("kind", ["start_token", "special_tokens", "bert", "folder", "table"])
def test_without_the_migration_the_data_differs(kind):
    assert "has other tokens" in "; ".join(resumed(kind, migrate=False)[2])


@pytest.mark.parametrize(("kind", "file"), [("special_tokens", "corpus.jsonl"), ("bare", "bare.bin")])
def test_changed_data_is_noticed(kind, file):
    Path(file).write_bytes(Path(file).read_bytes().replace(b"fox", b"cat").replace(b"\4", b"\5"))
    assert f"data.train={file} has other tokens" in resumed(kind)[2][0]


def test_a_refusal_offers_the_tokens_that_version_1_cached(tmp_path):
    cache = tmp_path / ".cache/megapos"
    cache.mkdir(parents=True)
    for path in Path().glob("prepared.*"):  # the same text and tokenizer as the run's
        shutil.copy(path, cache)
    assert f"name {cache}/prepared.bin in data.train" in resumed("start_token", migrate=False)[2][-1]


def test_a_new_run_reads_a_prepared_file_and_hears_that_it_has_no_start_tokens():
    data = dataset("prepared", context=12, tokenizer="tokenizers/llama")
    assert (
        data.train_batch(0, 16).tokens.tolist()
        == json.loads(Path("stopped/prepared.json").read_text())["tokens"]
    )
    assert "was prepared without <s>" in data.notes[0]
