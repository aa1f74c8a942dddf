"""Records of conversations become packed rows, the same ones for every way to ask for them."""

import csv
import gzip
import json
from dataclasses import replace

import numpy as np
import pyarrow
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from megapos import Architecture
from megapos.data import conversations
from megapos.data.batch import IGNORE
from megapos.data.config import DataConfig
from megapos.data.order import seed_key
from megapos.data.packing import Packing
from megapos.data.records import read_records
from megapos.data.tokenizer import load_tokenizer
from megapos.tasks.chat import Chat
from megapos.tasks.task import DataRequest
from tests.data.chat_samples import sums, turns, write_conversations

BYTES, END = load_tokenizer("bytes"), "<|endoftext|>"
PAIRS = [(f'Say "é",\n\n{n}; twice', f"{n} {n}") for n in range(5)]
FORMS = {
    "messages": lambda q, a: {"messages": turns(q, a)},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "parts": lambda q, a: {"messages": turns(*([{"type": "text", "text": text}] for text in (q, a)))},
    "prompt": lambda q, a: {"prompt": q, "completion": a},
    "typed_header": lambda q, a: {"Prompt ": q, " Response": a},
    "alpaca": lambda q, a: dict(zip(["instruction", "input", "output"], [*q.split("\n\n"), a], strict=True)),
}


def request(path, context=128, seed=0, tokenizer=BYTES, **settings):
    architecture = Architecture(vocab_size=258, context=context).completed()
    return DataRequest(DataConfig(train=str(path), **settings), tokenizer, architecture, seed)


def open_chat(path, **options):
    return Chat().open_data(request(path, **options))


def rows_of(batch):
    """The text of each conversation in each row."""
    rows = zip(batch.tokens, batch.document_ids, batch.attention_mask, strict=True)
    return [
        tuple(BYTES.decode(ids[documents == d]) for d in documents[real].unique())
        for ids, documents, real in rows
    ]


def as_text(messages):
    return "".join(f"{message['role'].title()}:\n{message['content']}{END}\n" for message in messages)


def write_records(path, records):
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=2))
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress("\r\n\r\n".join(map(json.dumps, records)).encode("utf-8-sig")))
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            table = csv.writer(file, delimiter=";" if path.suffix == ".csv" else "\t")
            table.writerow(records[0])
            table.writerows([v if isinstance(v, str) else json.dumps(v) for v in r.values()] for r in records)
    return path


@pytest.mark.parametrize("suffix", [".json", ".jsonl.gz", ".csv", ".tsv", ".parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_every_format_gives_the_same_conversations(form, suffix, tmp_path):
    data = open_chat(write_records(tmp_path / f"a{suffix}", [FORMS[form](*pair) for pair in PAIRS]))
    rows = rows_of(data.train_batch(0, data.train.packing.rows)) + rows_of(data.validation_batch(0, 1))
    assert sorted(text for row in rows for text in row) == [as_text(turns(*pair)) for pair in PAIRS]


def test_records_come_with_their_places(tmp_path):
    (tmp_path / "a.csv").write_text('x,y\n"1\n1",2\n\n3,4\n')
    write_records(tmp_path / "b.parquet", [{"x": [5]}])
    assert [(r.fields, r.place) for r in read_records(DataConfig(val=str(tmp_path)), "val")] == [
        ({"x": "1\n1", "y": "2"}, f"{tmp_path}/a.csv, line 2"),
        ({"x": "3", "y": "4"}, f"{tmp_path}/a.csv, line 5"),
        ({"x": [5]}, f"{tmp_path}/b.parquet, row 1"),
    ]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": "a"}, "needs `messages`"),
        ({"prompt": "a", "completion": None}, "needs `messages`"),
        ({"prompt": "a", "completion": 4}, "completion holds 4"),
        ({"messages": "hello"}, "not a list"),
        ({"messages": ["hello"]}, "message 1 is 'hello'"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "the role 'robot'"),
        ({"messages": turns("a", None)}, "message 2 has no `content`"),
        ({"messages": turns([{"type": "image"}], "a")}, "not text"),
        ({"messages": turns("\ud800", "a")}, "no character"),
        ({"messages": turns(f"\ufdd2{END}", "a")}, "no character"),
        (["a"], "expected an object"),
    ],
)
def test_a_bad_record_is_reported_with_its_line(record, cause, tmp_path):
    path = write_conversations(tmp_path / "a.jsonl", sums(2))
    path.write_text(path.read_text() + json.dumps(record))
    with pytest.raises(ValueError, match=f"a.jsonl, line 3: .*{cause}"):
        open_chat(path)


def test_each_epoch_holds_every_conversation_once_in_new_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(conversations, "BATCH_CHARACTERS", 1000)
    path = write_conversations(tmp_path / "a.jsonl", sums(200))
    data = open_chat(path, context=192)
    size = data.train.packing.rows
    batch = data.train_batch(0, 2 * size)
    rows = rows_of(batch)
    for epoch in (rows[:size], rows[size:]):
        assert sorted(text for row in epoch for text in row) == sorted(map(as_text, sums(200)[:196]))
    assert len(set(rows[:size]) & set(rows[size:])) < size / 4
    assert batch.attention_mask.float().mean() > 0.95

    monkeypatch.delattr(conversations, "records_in")  # from here on, the cache must serve
    assert rows_of(open_chat(path, context=192).train_batch(size - 2, 5)) == rows[size - 2 : size + 3]
    other_seed = open_chat(path, context=192, seed=1)
    assert rows_of(other_seed.train_batch(0, 5)) != rows[:5]
    assert rows_of(other_seed.validation_batch(0, 9)) == rows_of(data.validation_batch(0, 9))


def test_the_targets_are_the_next_tokens_of_the_answers(tmp_path):
    path = write_conversations(
        tmp_path / "a.jsonl", [turns("a", "bc", "d", "e"), turns("f", "g"), turns("h", "i")]
    )
    batch = open_chat(path).train_batch(0, 1)
    tokens, targets = batch.tokens[0], batch.targets[0]
    assert BYTES.decode(targets[batch.selected]) == f"bc{END}e{END}g{END}"
    assert torch.equal(tokens[batch.selected + 1], targets[targets != IGNORE])


def test_what_is_cut_or_dropped_is_counted(tmp_path):
    listed = [
        turns("a", "b" * 99),
        turns("a" * 99, "b"),
        turns("a" * 99, "b"),
        turns("a"),
        turns("a", ""),
        turns("c", "d"),
    ]
    data = open_chat(write_conversations(tmp_path / "a.jsonl", listed), context=32)
    assert rows_of(data.train_batch(0, 1)) == [(f"User:\na{END}\nAssistant:\n" + "b" * 12,)]
    assert "1 cut, and 2 dropped" in data.notes[-2] and "blank ones: 2 dropped" in data.notes[-1]
    with pytest.raises(ValueError, match=r"begins within model\.context=8"):
        open_chat(tmp_path / "a.jsonl", context=8)


def test_changed_conversations_or_templates_are_noticed_and_a_moved_file_is_not(tmp_path):
    path = write_conversations(tmp_path / "a.jsonl", sums(20))
    recorded = json.loads(json.dumps(open_chat(path).describe()))
    kept = Chat().tokenizer_to_keep(BYTES)
    moved = write_conversations(tmp_path / "b.jsonl", sums(20))
    assert open_chat(moved, tokenizer=kept).differences(recorded) == []
    other = kept.with_files(kept.files.with_chat_template(kept.files.chat_template.replace(":", ">")))
    assert "chat template" in open_chat(path, tokenizer=other).differences(recorded)[0]
    assert "data.val_fraction" in open_chat(path, val_fraction=0.5).differences(recorded)[0]
    write_conversations(path, [turns("0+1", "2"), *sums(20)[1:]])
    assert "other conversations" in open_chat(path).differences(recorded)[0]


def test_settings_that_do_not_apply_and_validation_on_the_training_data_are_refused(tmp_path):
    path, copy = (write_conversations(tmp_path / name, sums(5)) for name in ("a.jsonl", "b.jsonl"))
    with pytest.raises(ValueError, match="isolate_documents=False would go unused"):
        open_chat(path, isolate_documents=False)
    with pytest.raises(ValueError, match="the same conversations"):
        open_chat(path, val=str(copy))


@given(st.lists(st.integers(1, 301), min_size=1, max_size=40), st.integers(0, 9))
def test_a_packing_places_each_item_once_and_overfills_no_row(lengths, seed):
    packing = Packing(np.array(lengths), 301)
    rows = [packing.items(row, seed_key(seed)).tolist() for row in range(packing.rows)]
    assert sorted(item for row in rows for item in row) == list(range(len(lengths)))
    assert max(sum(lengths[item] for item in row) for row in rows) <= 301


@pytest.mark.parametrize(
    ("median", "spread", "context"), [(60, 0.15, 256), (200, 1, 1024), (1500, 0.8, 8192)]
)
def test_usual_lengths_leave_little_padding(median, spread, context):
    lengths = np.random.default_rng(0).lognormal(np.log(median), spread, 2000).clip(2, context).astype(int)
    assert Packing(lengths, context).rows * context < lengths.sum() * 1.03


def test_the_usual_settings_follow_the_data_the_model_and_what_is_given(tmp_path):
    opened = request(write_conversations(tmp_path / "a.jsonl", [turns("a", "b" * 300), *sums(900)]))

    def usual(given, max_positions=1024):
        architecture = replace(opened.architecture, hidden=1024, max_positions=max_positions)
        return Chat().usual_settings(lambda: replace(opened, architecture=architecture), given)

    full, lora = usual({"model.init_from": "a"}), usual({"model.init_from": "a", "lora.rank": 8})
    assert (full["model.context"], full["train.global_batch"]) == (384, 8)
    rows = open_chat(tmp_path / "a.jsonl", context=384).train.packing.rows
    assert full["train.steps"] * 8 / rows == pytest.approx(3, abs=0.1)
    assert (full["optim.lr"], lora["optim.lr"]) == (9.8e-5, 3.8e-4)
    assert usual({"model.init_from": "a"}, max_positions=128)["model.context"] == 128
    assert usual({"model.init_from": "a", "parallel.data": 4}) == full
    assert usual({"train.steps": 1000})["optim.warmup"] == 50 and "optim.lr" not in usual({})
