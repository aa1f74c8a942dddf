"""Labelled files as people save them, and the batches that `task=classify` makes of them."""

import json

import numpy as np
import pytest
import transformers
from megapos.train.run.opening import open_data
from megapos.train.run.resolve import resolve
from megapos.train.settings.compose import compose, stated_keys

from megapos.data.text_pairs import Template, gives_token_types
from megapos.data.tokenizer import load_tokenizer
from tests.data.families import write_all
from tests.data.samples import PROSE


@pytest.fixture
def opened(tmp_path):
    """From a file's name and content to the resolved config and its data."""

    def run(name, content, settings="", val=None):
        (tmp_path / name).write_text(content, "utf-8")
        overrides = ["task=classify", f"data.train={tmp_path / name}", f"data.cache_dir={tmp_path}/cache"]
        if val:
            (tmp_path / f"val-{name}").write_text(val, "utf-8")
            overrides.append(f"data.val={tmp_path}/val-{name}")
        overrides += ["train.device=cpu", *settings.split()]
        config = resolve(compose(overrides), stated_keys(overrides))
        return config, open_data(config)[1]

    return run


def table(labels):
    return "text,label\n" + "".join(f"text {index},{label}\n" for index, label in enumerate(labels))


def lines(labels):
    return "".join(json.dumps({"text": f"text {i}", "label": label}) + "\n" for i, label in enumerate(labels))


def test_texts_and_pairs_are_framed_and_cut_as_in_transformers(tmp_path):
    folders, words = write_all(tmp_path), PROSE.split()
    for name in ("gpt2", "bert_cased", "xlm", "llama3", "qwen"):
        ours, theirs = (
            load_tokenizer(folders[name]),
            transformers.AutoTokenizer.from_pretrained(folders[name]),
        )
        for counts in [(2,), (30,), (1, 1), (30, 1), (1, 30), (9, 9), (7, 9), (9, 7)]:
            texts = [" ".join(words[:count]) for count in counts]
            ids = [np.array(ours.encode(text), np.int64) for text in [*texts, ""][:2]]
            for context in (15, 16):
                tokens, types = Template.of(ours, len(texts) == 2).fill(*ids, context)
                expected = theirs(*texts, truncation=True, max_length=context)
                assert tokens.tolist() == expected["input_ids"], (name, counts)
                if "token_type_ids" in expected:
                    assert gives_token_types(ours)
                    assert types.tolist() == expected["token_type_ids"]


@pytest.mark.parametrize(
    ("name", "content", "settings", "labels", "targets"),
    [
        ("a.csv", table([10, "2.0", " 2", 10]), "", ["2", "10"], [1, 0, 0, 1]),
        ("a.jsonl", lines([10, 2.0, "2", 10]), "", ["2", "10"], [1, 0, 0, 1]),
        ("a.jsonl", lines([True, False, "TRUE", "False"]), "", ["false", "true"], [1, 0, 1, 0]),
        ("a.csv", table(["Spam", "ham", "NA", "ham"]), "", ["ham", "NA", "Spam"], [2, 0, 1, 0]),
        ("a.csv", table([1, 0, 0, 1]), "model.labels=[bad,good]", ["bad", "good"], [1, 0, 0, 1]),
        ("a.csv", table([1, 2.5, 3, 1]), "", ["label"], [1, 2.5, 3, 1]),
        ("a.csv", table([1, 2, 3, 1]), "data.label_type=number", ["label"], [1, 2, 3, 1]),
        ("a.csv", table([0.5, 1, 1, 0.5]), "data.label_type=class", ["0.5", "1"], [0, 1, 1, 0]),
        ("a.csv", "TEXT, Label\na, x\nb, y\nc, x\n", "", ["x", "y"], [0, 1, 0]),
        ("a.tsv", "1\t1\nb\t0\nc\t0\n", "data.text_key=1 data.label_key=2", ["0", "1"], [1, 0, 0]),
    ],
)
def test_labels_mean_the_same_however_they_are_saved(opened, name, content, settings, labels, targets):
    config, data = opened(name, content, settings)
    assert (config.model.labels, data.train.targets.tolist()) == (labels, targets)


@pytest.mark.parametrize(
    ("name", "content", "settings", "val", "message"),
    [
        ("a.csv", table([1, 0, "", 1]), "", None, r"a\.csv, line 4: there is no label"),
        ("a.csv", table([1, "NaN", 0, 1]), "", None, "line 3: there is no label"),
        ("a.jsonl", lines([1, 0]) + '{"text": "x"}', "", None, "line 3: there is no label"),
        ("a.jsonl", lines([1, [0, 1]]), "", None, "line 2: .* not one name"),
        ("a.csv", table("abab"), "", table("ac"), r"val-a\.csv, line 3: the label 'c' is not among"),
        ("a.csv", table("abab"), "", table([1, 0]), r"val-a\.csv, line 2: the label '1' is not among"),
        ("a.csv", table("abab"), "", table("abab"), "the same examples"),
        ("a.csv", table([0.5, "high", 1]), "", None, "line 3: the label 'high' is not a number"),
        ("a.csv", table(['"0,5"', 1, 2]), "", None, "line 2: the label '0,5' is not a number"),
        ("a.csv", table("abAb"), "", None, "line 4: the label 'A' is spelled 'a'"),
        ("a.csv", table(["a", "b", "a."]), "", None, "line 4: the label 'a.' is spelled 'a'"),
        ("a.csv", table("aaa"), "", None, "needs two or more"),
        ("a.csv", table(range(200)), "", None, "200 different labels"),
        ("a.csv", table("abab") + ",a\n", "", None, "line 6: the text is empty"),
        ("a.csv", "text,label\n,a\n,b\n", "", None, "every text under 'text' is empty"),
        ("a.tsv", "a\t1\nb\t0\n", "", None, r"no header.*data\.text_key=1"),
        ("a.csv", table("abab"), "data.text_key=1 data.label_key=2", None, "line 1 looks like a header"),
        ("a.csv", table("abab"), "data.pair_key=other", None, r"no 'other'.*data\.pair_key"),
        ("a.csv", table("abab"), "task=pretrain data.label_key=other", None, "set task=classify"),
    ],
)
def test_a_mistake_is_named(opened, name, content, settings, val, message):
    with pytest.raises(ValueError, match=message):
        opened(name, content, settings, val)


def test_a_sorted_file_is_split_fairly_and_alike_for_every_seed(opened):
    content = table("a" * 150 + "b" * 49 + "c")
    _, data = opened("a.csv", content)
    assert np.bincount(data.validation_batch(0, 100).targets, minlength=3).tolist() == [16, 4, 0]
    assert sorted([*data.train_indices, *data.val_indices]) == list(range(200))
    assert opened("a.csv", content, "train.seed=5")[1].val_indices.tolist() == data.val_indices.tolist()


def test_batches_have_no_padding_and_their_tokens_are_counted(opened):
    _, data = opened("a.csv", table("ab" * 10))
    for first, count in [(0, 5), (3, 15), (17, 40), (36, 18)]:
        batch = data.train_batch(first, count)
        texts = [bytes(batch.tokens[batch.document_ids == i].tolist()).decode() for i in range(count)]
        assert [int(text.removeprefix("text ")) % 2 for text in texts] == batch.targets.tolist()
        assert data.count_tokens(first, count) == batch.tokens.numel() == len("".join(texts))


def test_the_defaults_follow_the_data_and_give_way_to_the_user(opened):
    config, _ = opened("a.csv", table("ab" * 1600) + "long " * 40 + ",a\n")
    assert (config.train.global_batch, config.train.steps, config.optim.warmup) == (32, 901, 90)
    assert (config.model.context, config.train.eval_every) == (256, 91)
    config, _ = opened("a.csv", table("ab" * 10), "train.steps=50 model.dropout=0 model.context=64")
    assert (config.optim.warmup, config.model.dropout, config.model.context) == (5, 0, 64)
