import json
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from megapos.data import content, prepare
from megapos.data.batch import IGNORE
from megapos.data.config import DataConfig
from megapos.data.dataset import Validation, tokenizer_for
from megapos.data.default_corpus import default_corpus
from megapos.data.tokenizer import load_tokenizer
from tests.data.samples import END, PROSE, byte_tokens, dataset, json_lines, nanogpt, prepared


def targets(batch):
    return batch.targets[batch.targets != IGNORE].tolist()


def validated(data):
    return targets(data.validation_batch(0, data.validation_samples))


@given(st.booleans(), st.lists(st.integers(0, 60), max_size=8, unique=True))
def test_any_split_into_calls_and_any_restart_gives_the_same_rows(tmp_path_factory, masked, cuts):
    folder = tmp_path_factory.mktemp("split")
    blend = [3, nanogpt(folder / "a.bin", range(50)), 1, nanogpt(folder / "b.bin", range(240, 270))]
    settings = {"masked": masked, "tokenizer": "bytes", "isolate_documents": True}
    whole = dataset(blend, **settings).train_batch(0, 61)  # several epochs of each source
    edges = sorted({0, *cuts, 61})
    for first, last in pairwise(edges):
        part = dataset(blend, **settings).train_batch(first, last - first)
        assert part.first_sample == first
        for field in ("tokens", "targets", "document_ids"):
            assert torch.equal(getattr(part, field), getattr(whole, field)[first:last])


@given(st.integers(40, 200), st.integers(1, 9), st.floats(0.05, 0.7), st.integers(1, 5))
def test_training_and_validation_share_out_the_corpus(tmp_path_factory, size, context, fraction, rows):
    source = nanogpt(tmp_path_factory.mktemp("cover") / "x.bin", range(size))
    data = dataset(source, context=context, val_fraction=fraction)
    cut = size - round(size * fraction)
    batches = [data.validation_batch(first, rows) for first in range(0, data.validation_samples, rows)]
    assert all(batch.tokens.shape == batch.targets.shape == (rows, context) for batch in batches[:-1])
    assert sum(len(batch.tokens) for batch in batches) == data.validation_samples
    assert [target for batch in batches for target in targets(batch)] == list(range(cut + 1, size))
    samples = (cut - 1) // context
    epoch = data.train_batch(samples, samples)
    assert torch.equal(epoch.targets, epoch.tokens + 1)
    assert sorted(targets(epoch)) == list(range(1, samples * context + 1))


def test_a_blend_follows_its_weights_and_holds_out_the_end_of_each_corpus(tmp_path):
    a, b, c = (nanogpt(tmp_path / f"{i}.bin", range(i, i + 100)) for i in (0, 100, 1000))
    config = OmegaConf.merge(OmegaConf.structured(DataConfig), {"train": [0.75, [a, b], 0.25, c]})
    data = dataset(config.train, val_fraction=0.1)
    assert (data.train_batch(5, 400).tokens[:, 0] >= 1000).sum() == 100
    assert validated(data) == [*range(181, 200), *range(1091, 1100)]


def test_a_cap_spreads_over_the_validation_split(tmp_path):
    train, val = nanogpt(tmp_path / "a.bin", range(9)), nanogpt(tmp_path / "b.bin", range(41))
    data = dataset(train, val=val, val_samples=2)
    assert data.validation_samples == 2
    assert targets(data.validation_batch(0, 5)) == [1, 2, 3, 4, 21, 22, 23, 24]
    assert dataset(train, val=val, val_samples=99).validation_samples == 10


def test_end_tokens_count_in_the_loss_and_only_padding_does_not(tmp_path):
    texts = ["\0a", "b\0", "c"]  # padding is id 0 too
    config = DataConfig(train=json_lines(tmp_path / "x.jsonl", texts))
    whole = Validation.open(config, tokenizer_for(config), context=5, masked=False, vocab_size=258)
    assert whole.samples == 2
    assert targets(whole.batch(0, 3)) == byte_tokens(texts)[1:]


def test_packed_documents_are_told_apart_only_on_request(tmp_path):
    source = json_lines(tmp_path / "x.jsonl", ["ab", "c", "def"])
    batch = dataset(source, context=5, isolate_documents=True).train_batch(0, 1)
    assert batch.tokens.tolist() == [[97, 98, END, 99, END]]
    assert batch.document_ids.tolist() == [[0, 0, 0, 1, 1]]
    assert dataset(source, context=5).train_batch(0, 1).document_ids is None


def test_identity_follows_the_content_and_not_the_path(tmp_path):
    source = json_lines(tmp_path / "a.jsonl", [PROSE])
    prepared(tmp_path / "prefix", source)
    identity = dataset(source).identity
    assert json.loads(json.dumps(identity)) == identity
    assert dataset(shutil.copy(source, tmp_path / "b.jsonl")).identity == identity
    assert dataset(tmp_path / "prefix", val_samples=1).identity == identity
    assert dataset(source, val_fraction=0.5).identity != identity
    assert dataset(json_lines(tmp_path / "a.jsonl", [PROSE.replace("fox", "cat")])).identity != identity


@pytest.mark.parametrize("large", [False, True])
def test_text_is_tokenized_once_for_each_content_and_tokenizer(
    large, small_tokenizers, tmp_path, monkeypatch
):
    if large:
        monkeypatch.setattr(content, "QUICK_TO_READ", 0)
    calls, tokenize = [], prepare.prepare
    monkeypatch.setattr(prepare, "prepare", lambda *args, **kwargs: calls.append(tokenize(*args, **kwargs)))
    source = tmp_path / "a.jsonl"
    source.write_text(json.dumps({"text": PROSE, "title": "a long title"}))
    for train, settings, expected in [
        (source, {}, 1),
        (source, {}, 1),
        (shutil.copy(source, tmp_path / "b.jsonl"), {}, 1),
        (shutil.copy(source, tmp_path / "b.txt"), {"format": "text"}, 2),
        (source, {"text_key": "title"}, 3),
        (source, {"tokenizer": small_tokenizers["gpt"]}, 4),
        (source, {"end_of_text": "[MASK]"}, 5),
        (source, {"special_tokens": "text"}, 6),
    ]:
        dataset(train, **settings)
        assert len(calls) == expected
    assert validated(dataset(json_lines(source, ["a new text!"]), val_fraction=0.25)) == [ord("!"), END]


def test_of_processes_that_start_together_one_tokenizes(tmp_path):
    script = (
        "import sys, pathlib; from megapos.data import cache, config, prepare, tokenizer\n"
        "real = prepare.prepare\n"
        "prepare.prepare = lambda *args, **kwargs: (print('tokenizing'), real(*args, **kwargs))\n"
        "source, folder = map(pathlib.Path, sys.argv[1:])\n"
        "print('ready', flush=True); sys.stdin.read()\n"
        "options = config.TextOptions()\n"
        "path, _ = cache.tokenized([source], tokenizer.load_tokenizer('bytes'), options, folder)\n"
        "print(path.stat().st_size)"
    )
    command = [
        sys.executable,
        "-c",
        script,
        json_lines(tmp_path / "x.jsonl", ["abcd"] * 20_000),
        tmp_path / "c",
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, **pipes) for _ in range(3)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 3
    for process in processes:
        process.stdin.close()
    assert sorted(word for p in processes for word in p.stdout.read().split()) == ["200000"] * 3 + [
        "tokenizing"
    ]
    assert [process.wait() for process in processes] == [0] * 3


def test_a_prepared_file_brings_its_tokenizer_and_refuses_another(small_tokenizers, tmp_path):
    source, prefix = json_lines(tmp_path / "x.jsonl", [PROSE]), tmp_path / "out"
    folder = shutil.copytree(small_tokenizers["llama"], tmp_path / "tokenizer")
    prepared(prefix, source, "--tokenizer", folder, "--end-of-text", "</s>")
    assert dataset(prefix).identity["tokenizer"] == load_tokenizer(str(folder), "</s>").identity
    with pytest.raises(ValueError, match=r"out\.bin was written by tokenizer .*differs from bytes"):
        dataset(prefix, tokenizer="bytes")
    shutil.rmtree(folder)
    with pytest.raises(ValueError, match=r"set data\.tokenizer to a copy"):
        dataset(prefix)


@pytest.mark.parametrize(
    ("train", "settings", "message"),
    [
        ("absent.txt", {}, "data.train: 'absent.txt' matches no file"),
        ("", {}, "data.train: '' matches no file"),
        ("a.txt", {"val": "*.jsonl"}, "data.val: '*.jsonl' matches no file"),
        ("a.txt", {"context": 64}, "data.train=a.txt is too short: it has 19 tokens to train on"),
        ("a.txt", {"vocab_size": 256}, "has token 256 at position 20"),
        ("*.txt", {"val": "a.txt"}, "a.txt is in data.train=*.txt and again in data.val=a.txt"),
        ([1, "a.txt", 2, "./a.txt"], {}, "name each file once"),
        ([0.5, "a.txt", "b.bin"], {}, "needs a weight above 0 before each corpus"),
        (["a.txt", 0.5], {}, "needs a weight above 0 before each corpus"),
        ([0, "a.txt"], {}, "needs a weight above 0 before each corpus"),
        ([], {}, "must be a path"),
        ({"a.txt": 1}, {}, "must be a path"),
        (".", {}, "mixes token files (b.bin) with others (a.txt)"),
        ("b", {}, "b.idx is missing; for a nanoGPT or llm.c file, name b.bin itself"),
        ("b.bin", {"val": "a.txt"}, "b.bin records no tokenizer"),
        ("b.bin", {"isolate_documents": True}, "data.isolate_documents needs the end-of-text token"),
        ("b.bin", {"val": "one.bin"}, "data.val=one.bin has too few tokens"),
        ("a.txt", {"val_fraction": 1.0}, "data.val_fraction=1.0"),
        ("a.txt", {"val_samples": 0}, "data.val_samples=0"),
        ("a.txt", {"special_tokens": "keep"}, "data.special_tokens=keep must be one of parse, text"),
        ("a.txt", {"text_key": "body"}, "data.text_key=body would go unused"),
        ("b.bin", {"text_key": "body"}, "data.text_key=body would go unused"),
        (None, {"text_key": "body"}, "data.text_key=body would go unused"),
        ("b.bin", {"format": "csv"}, "data.format=csv would go unused"),
        ("a.txt", {"token_dtype": "uint32"}, "data.token_dtype=uint32 would go unused"),
        ("b.bin", {"token_dtype": "float32"}, "data.token_dtype=float32 must be one of"),
        ("a.txt", {"mask_rate": 15}, "data.mask_rate=15"),
        ("a.txt", {"cache_dir": "a.txt/cache"}, "set data.cache_dir"),
    ],
)
def test_bad_settings_name_the_key_and_the_way_out(train, settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("x" * 20)
    nanogpt("b.bin", range(20))
    nanogpt("one.bin", [1])
    with pytest.raises(ValueError, match=re.escape(message)):
        dataset(train, **settings)


def test_the_default_corpus_is_repeatable_and_repeats_no_paragraph(tmp_path):
    path = default_corpus(tmp_path / "a")
    assert path.read_bytes() == default_corpus(tmp_path / "b").read_bytes()
    text = "".join(json.loads(line)["text"] for line in path.read_text().splitlines())
    paragraphs = [tuple(paragraph.split()) for paragraph in text.split("\n\n")]
    assert 1e6 < len(text) < 3e6
    assert len(set(paragraphs)) == len(paragraphs)


def test_a_key_for_the_validation_data_leaves_the_default_corpus_alone(tmp_path):
    data = dataset(None, val=json_lines(tmp_path / "x.jsonl", ["ab"], "body"), text_key="body")
    assert validated(data) == [ord("b"), END]


def test_the_default_corpus_has_a_held_out_end_like_the_rest():
    data = dataset(None, context=128, vocab_size=258)
    train, held_out = (
        torch.tensor(tokens).bincount(minlength=258) / len(tokens)
        for tokens in (targets(data.train_batch(0, 2000)), validated(data))
    )
    assert (train - held_out).abs().sum() / 2 < 0.08
