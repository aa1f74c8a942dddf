"""What was checked is what is used: data is known by every token of it."""

import gzip
import json
import os
import re
import shutil

import numpy as np
import pytest

from megapos.data import content, token_file
from megapos.data.config import DataConfig
from megapos.data.dataset import Validation, known_tokenizer
from megapos.data.resume import data_differences, describe_data, validation_differences
from tests.data.samples import PROSE, dataset, json_lines, megatron, nanogpt, prepared


@pytest.fixture(autouse=True)
def _every_file_counts_as_large(monkeypatch):
    monkeypatch.setattr(content, "QUICK_TO_READ", 0)
    monkeypatch.setattr(token_file, "SMALL", 64)
    monkeypatch.setattr(token_file, "SPOTS", 2)
    monkeypatch.setattr(token_file, "SPOT_SIZE", 8)


def edit_the_middle(path):
    """In place, keeping the size and the time of modification."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 4 * 2)
        file.write(b"\1")
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # a file system's clock ticks slowly
        path.chmod(before.st_mode)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def recorded(*arguments, **settings):
    return json.loads(json.dumps(describe_data(dataset(*arguments, **settings))))


def test_a_prepared_file_edited_in_the_middle_is_refused(tmp_path):
    prepared(tmp_path / "out", json_lines(tmp_path / "x.jsonl", [PROSE]))
    dataset(tmp_path / "out")
    edit_the_middle(tmp_path / "out.bin")
    with pytest.raises(ValueError, match=r"out\.bin and its \.idx are not the pair"):
        dataset(tmp_path / "out")


def test_files_are_read_once_and_need_no_cache(tmp_path, monkeypatch):
    sources = [megatron(tmp_path / "a", [[range(99)]]), json_lines(tmp_path / "b.jsonl", [PROSE])]
    record = recorded(sources, tokenizer="bytes")
    assert dataset(sources[0], cache_dir=f"{sources[1]}/no folder").identity == dataset(sources[0]).identity
    monkeypatch.setattr(content.hashlib, "file_digest", None)
    assert recorded(sources, tokenizer="bytes") == record


@pytest.mark.parametrize("change", ["edit", "truncate", "replace", "remove"])
def test_a_token_file_that_changes_under_a_run_is_not_read(change, tmp_path):
    nanogpt(path := tmp_path / "x.bin", range(200))
    data = dataset(path)
    first = data.train_batch(0, 3).tokens
    shutil.copy(path, tmp_path / "copy")
    (tmp_path / "copy").replace(path)  # the same content is no change
    assert data.train_batch(0, 3).tokens.equal(first)
    {
        "edit": lambda: edit_the_middle(path),
        "truncate": lambda: os.truncate(path, 0),
        "replace": lambda: os.rename(nanogpt(tmp_path / "new", range(1, 201)), path),  # noqa: PTH104
        "remove": path.unlink,
    }[change]()
    with pytest.raises(ValueError, match=r"x\.bin (changed|was removed) while it was in use"):
        data.train_batch(0, 3)


def test_a_copy_of_the_training_data_is_no_validation_data(tmp_path):
    text, tokens = json_lines(tmp_path / "a.jsonl", [PROSE]), nanogpt(tmp_path / "a.bin", range(99))
    json_lines(tmp_path / "a2.jsonl", ["more text"])
    (tmp_path / "packed.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    prepared(tmp_path / "out", text)
    for train, val in [
        (str(tmp_path / "a*.jsonl"), shutil.copy(text, tmp_path / "b.jsonl")),
        (tokens, shutil.copy(tokens, tmp_path / "b.bin")),
        (text, tmp_path / "packed.jsonl.gz"),
        (text, tmp_path / "out"),
    ]:
        with pytest.raises(ValueError, match="for validation, has the same content as"):
            dataset(train, val=val)


def test_moving_the_data_is_no_difference(tmp_path):
    train, val = json_lines(tmp_path / "a.jsonl", [PROSE]), json_lines(tmp_path / "b.jsonl", ["other text"])
    record = recorded(train, val=val)
    prepared(tmp_path / "out", train)
    moved = dataset(tmp_path / "out", val=shutil.move(val, tmp_path / "c.jsonl"), val_samples=1, context=8)
    assert data_differences(record, moved) == []


@pytest.mark.parametrize(
    ("settings", "difference"),
    [
        ({"special_tokens": "text"}, "data.special_tokens was parse and is text"),
        ({"val_fraction": 0.5}, "data.val_fraction was None and is 0.5"),
        ({"end_of_text": "[MASK]"}, "the tokenizer, bytes, is not the one"),
        ({"isolate_documents": True}, "data.isolate_documents was False and is True"),
        ({"val": "b.jsonl"}, "the run had data.val=null, and now has data.val=b.jsonl"),
        ({"train": [1, "a.jsonl", 2, "b.jsonl"]}, "the weights of data.train were [1.0]"),
        ({"train": "*.jsonl"}, "b.jsonl is new"),
        ({"train": "b.jsonl"}, "a.jsonl is missing"),
    ],
)
def test_a_difference_names_the_setting(settings, difference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    json_lines(tmp_path / "a.jsonl", [PROSE + "[MASK]"])
    json_lines(tmp_path / "b.jsonl", ["other text"])
    now = dataset(**{"train": "a.jsonl"} | settings)
    assert difference in "; ".join(data_differences(recorded("a.jsonl"), now))


@pytest.mark.parametrize("kind", ["txt", "bin"])
@pytest.mark.parametrize("edited", ["train2", "val"])
def test_a_difference_names_the_edited_file(kind, edited, tmp_path):
    for number, name in enumerate(("train1", "train2", "val")):
        np.arange(33 + number, 127, dtype="<u2" if kind == "bin" else "u1").tofile(
            tmp_path / f"{name}.{kind}"
        )
    settings = {"train": str(tmp_path / "train*"), "val": str(tmp_path / f"val.{kind}")}
    record = recorded(**settings)
    edit_the_middle(tmp_path / f"{edited}.{kind}")
    data = dataset(**settings)
    (difference,) = data_differences(record, data)
    assert re.search(
        rf"has other tokens than the run began with \(\S+/{edited}\.{kind} has changed\)", difference
    )
    alone = Validation.open(data.config, data.tokenizer, context=4, masked=False, vocab_size=258)
    assert validation_differences(record, alone) == ([difference] if edited == "val" else [])


def test_other_documents_in_the_same_tokens_differ_only_under_isolation(tmp_path):
    whole = megatron(tmp_path / "a", [[range(20)]])
    split = megatron(tmp_path / "b", [[range(9)], [range(9, 20)]])
    assert data_differences(recorded(whole), dataset(split)) == []
    (found,) = data_differences(
        recorded(whole, isolate_documents=True), dataset(split, isolate_documents=True)
    )
    assert "has other documents" in found


def test_token_files_of_other_tools_have_no_tokenizer_until_one_is_named(tmp_path):
    source = nanogpt(tmp_path / "x.bin", range(99))
    assert known_tokenizer(DataConfig(source)) is recorded(source)["tokenizer"] is None
    assert known_tokenizer(DataConfig(source, tokenizer="bytes")).name == "bytes"
    assert data_differences(recorded(source), dataset(source, tokenizer="bytes")) == []
