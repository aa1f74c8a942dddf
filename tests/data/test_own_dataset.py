"""A user's map-style dataset: the forms of its items, their order, their draws, and what is refused."""

import random
import threading
from collections import UserDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megapos import BERT, Architecture
from megapos.data.batch import IGNORE
from megapos.data.config import DataConfig
from megapos.data.prefetch import prefetch
from megapos.data.tokenizer import load_tokenizer
from megapos.tasks.registry import task_for
from megapos.tasks.task import DataRequest

X = IGNORE


def opened(own_class, *, kind="gpt", context=4, seed=0, vocab_size=300, token_types=0, **settings):
    architecture = Architecture(kind=kind, context=context, vocab_size=vocab_size, token_types=token_types)
    config = DataConfig(_target_="own.Data", **settings)
    request = DataRequest(config, load_tokenizer("bytes"), architecture, seed, own_class)
    return task_for("pretrain", architecture).open_data(request)


def row_of(item, **options):
    return opened(lambda: [item] * 2, **options).train_batch(0, 1)


class Numbers:
    def __init__(self, size=50, start=0):
        self.size, self.start = size, start

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return [(self.start + index) % 300, 1]


class Draws(Numbers):
    def __getitem__(self, index):
        return [index, int(torch.randint(300, ())), random.randrange(300), np.random.randint(300)]


@pytest.mark.parametrize(
    ("item", "tokens", "targets"),
    [
        ([5, 6, 7], [5, 6, 7, 0], [6, 7, X, X]),
        ((5, 6), [5, 6, 0, 0], [6, X, X, X]),
        (b"abc", [97, 98, 99, 0], [98, 99, X, X]),
        (np.array([5, 6, 7, 8, 9], np.uint16), [5, 6, 7, 8], [6, 7, 8, 9]),
        ((torch.tensor([5, 6, 7]),), [5, 6, 7, 0], [6, 7, X, X]),
        ((torch.tensor([5, 6]), [8, X]), [5, 6, 0, 0], [8, X, X, X]),
        ({"tokens": [5, 6], "targets": [8, 9], "text": "hi"}, [5, 6, 0, 0], [8, 9, X, X]),
        ({"input_ids": [5, 6, 7], "labels": [X, X, 7], "tokens": ["a"]}, [5, 6, 7, 0], [X, 7, X, X]),
        ({"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}, [5, 6, 7, 0], [X, 7, X, X]),
        ({"input_ids": [9, 9, 9, 9, 5, 6], "attention_mask": [0] * 4 + [1] * 2}, [5, 6, 0, 0], [6, X, X, X]),
        (UserDict(input_ids=np.array([[5, 6, 9]]), attention_mask=[[1, 1, 0]]), [5, 6, 0, 0], [6, X, X, X]),
    ],
)
def test_each_form_of_item_gives_its_row(item, tokens, targets):
    batch = row_of(item)
    assert (batch.tokens.tolist(), batch.targets.tolist()) == ([tokens], [targets])
    assert batch.attention_mask.tolist() == [[token != 0 for token in tokens]]


def test_extras_line_up_with_the_targets_and_move_with_the_batch():
    items = [{"input_ids": [7] * n, "weight": np.arange(n) / 2, "features": [n, 0, 1]} for n in (2, 3, 5, 2)]
    batch = opened(lambda: items).train_batch(0, 3)
    rows = batch.extras["features"][:, 0].argsort()
    assert batch.extras["features"][rows].tolist() == [[2, 0, 1], [3, 0, 1], [5, 0, 1]]
    assert batch.extras["weight"][rows].tolist() == [[0.5, 0, 0, 0], [0.5, 1, 0, 0], [0.5, 1, 1.5, 2]]
    assert batch.map(lambda tensor: tensor.to("meta")).extras["weight"].is_meta


def test_bert_has_the_same_loss_on_padded_items_as_on_each_alone():
    items = [
        {"input_ids": [4, 5, 6][:n], "labels": [9, X, 8][:n], "token_type_ids": [0, 1, 1][:n]}
        for n in (2, 3, 1)
    ]
    model = BERT(Architecture(kind="bert", vocab_size=300, layers=1, token_types=2)).eval()
    expected = 0
    for item in items[:2]:
        ids, labels, types = (torch.tensor([values]) for values in item.values())
        logits = model(ids, token_type_ids=types)
        expected += torch.nn.functional.cross_entropy(logits[0], labels[0], reduction="sum")
    batch = opened(lambda: items, kind="bert", token_types=2).train_batch(0, 2)
    torch.testing.assert_close(model.loss(batch).total, expected)


def test_plain_ids_are_masked_for_bert_anew_in_each_epoch():
    ids = torch.arange(1, 101)
    batch = opened(lambda: [ids, ids], kind="bert", context=120).train_batch(0, 200)
    chosen = batch.targets != X
    assert not chosen[:, 100:].any()
    assert torch.where(chosen, batch.targets, batch.tokens)[:, :100].equal(ids.expand(200, -1))
    assert chosen.sum() / 20_000 == pytest.approx(0.15, abs=0.01)
    assert (batch.tokens[chosen] == 299).float().mean() == pytest.approx(0.8, abs=0.03)
    assert not chosen[0].equal(chosen[1])
    assert ids.equal(torch.arange(1, 101))


@given(st.integers(4, 60), st.floats(0.05, 0.7), st.integers(0, 9))
def test_each_epoch_visits_every_item_that_is_not_held_out(size, fraction, seed):
    data = opened(Numbers, args={"size": size}, val_fraction=fraction, seed=seed)
    cut = size - max(round(size * fraction), 1)
    assert data.validation_batch(0, size).tokens[:, 0].tolist() == list(range(cut, size))
    assert sorted(data.train_batch(3 * cut, cut).tokens[:, 0].tolist()) == list(range(cut))


def test_the_order_follows_the_seed_and_the_epoch_at_any_length():
    orders = [opened(Numbers, seed=seed).train_batch(first, 49) for seed, first in ((0, 0), (0, 49), (1, 0))]
    assert len({tuple(batch.tokens[:, 0].tolist()) for batch in orders}) == 3
    assert opened(Numbers, args={"size": 10**13}).train_batch(10**15, 2).tokens.shape == (2, 4)


def test_draws_depend_on_the_sample_alone_and_leave_the_generators_as_they_were():
    data = opened(Draws)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    whole = data.train_batch(0, 98).tokens
    assert torch.get_rng_state().equal(states[0])
    assert random.getstate() == states[1]
    assert (np.random.get_state()[1] == states[2]).all()
    assert torch.cat([opened(Draws).train_batch(n, 14).tokens for n in range(0, 98, 14)]).equal(whole)
    first, second = (epoch[epoch[:, 0].argsort()] for epoch in whole.split(49))
    assert ((first != second)[:, 1:].float().mean(0) > 0.9).all()
    assert opened(Draws, seed=1).validation_batch(0, 1).tokens.equal(data.validation_batch(0, 1).tokens)


def test_items_are_read_by_the_thread_that_trains():
    threads = set()

    class Watched(Numbers):
        def __getitem__(self, index):
            threads.add(threading.current_thread())
            return [1, 2]

    data = opened(Watched)
    steps = ([data.train_batch(first, 1)] for first in range(5))
    assert len(list(prefetch(steps, torch.device("cpu"), data.reads_in_thread))) == 5
    assert threads == {threading.current_thread()}


def test_a_constructor_gets_what_it_asks_for_and_keeps_its_defaults():
    calls = []

    def build(tokenizer, context, split, seed, vocab_size=7):
        calls.append((tokenizer.name, context, split, seed, vocab_size))
        return Numbers(start=100 * (split == "val"))

    data = opened(build, seed=3, val_samples=5)
    assert calls == [("bytes", 4, "train", 3, 7), ("bytes", 4, "val", 3, 7)]
    assert data.validation_batch(0, 5).tokens[:, 0].tolist() == [100, 110, 120, 130, 140]
    assert data.describe()["tokenizer"] is not None
    assert opened(Numbers).describe()["tokenizer"] is None
    data = opened(Numbers, args={"size": 2}, val_args={"start": 7})
    assert data.validation_batch(0, 2).tokens[:, 0].tolist() == [7, 8]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ([1, 300], "the id 300 in its tokens, beyond model.vocab_size=300"),
        ([1, -100], "the id -100 in its tokens"),
        (([1, 2], [2, -1]), "only -100 marks"),
        ([1] * 6, "6 tokens, which is too long for model.context=4"),
        (([1] * 5, [1] * 5), "5 tokens, which is too long"),
        ([], "is empty"),
        ({"input_ids": [1], "attention_mask": [0]}, "is empty"),
        ("some text", "a str that is not token ids"),
        (None, "a NoneType that is not token ids"),
        ([1.0, 2.0], "must be integers"),
        (([1, 2], 1), r"2 tokens and targets of shape \(\)"),
        (([1], [1], [1]), "3 parts"),
        (torch.ones(2, 2, dtype=torch.long), r"shape \(2, 2\)"),
        ({"text": "a"}, "needs either `tokens` or `input_ids`"),
        ({"tokens": [1, 2], "weight": 1}, "whether they have `weight`"),
    ],
)
def test_a_bad_item_is_refused_with_its_index(item, message):
    items = [[1, 2]] * 41 + [item] + [[1, 2]] * 58
    with pytest.raises(ValueError, match=f"item 41 of data._target_=own.Data .*{message}"):
        opened(lambda: items).train_batch(0, 98)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield [1, 2]

    def __len__(self):
        return 5


class Counts(Numbers):
    def __getitem__(self, index):
        self.start += 1
        return [self.start, 1]


@pytest.mark.parametrize(
    ("own_class", "settings", "message"),
    [
        (Stream, {}, "not a map-style dataset"),
        (lambda: iter([[1]]), {}, "not a map-style dataset"),
        (Numbers, {"args": {"size": 0}}, "is empty"),
        (Numbers, {"args": {"size": 1}}, "nothing to train on"),
        (Numbers, {"args": {"sise": 1}}, "cannot be built .*sise"),
        (lambda: [[1, 2]] * 99 + [[1] * 9], {}, "item 99 .* too long"),
        (Numbers, {"val": "a.txt"}, "data.val=a.txt would go unused"),
        (lambda split: Numbers(), {}, "same items for validation"),
        (Counts, {}, "differs each time it is read"),
        (lambda: [{"input_ids": [1, 2, 3], "labels": [2, 3, 4]}] * 2, {}, "shifted already"),
    ],
)
def test_a_dataset_that_cannot_work_is_refused(own_class, settings, message):
    with pytest.raises(ValueError, match=message):
        opened(own_class, **settings)


def test_an_exception_in_the_dataset_gets_the_index():
    with pytest.raises(RuntimeError, match=r"item 1 of data._target_=own.Data raised KeyError"):
        opened(lambda: {0: [1, 2], 5: [1, 2]})


def test_a_change_is_named():
    recorded = opened(Numbers).describe()
    assert opened(Numbers).differences(recorded) == []
    for change, phrase in [
        ({"args": {"size": 51}}, "the length of the dataset was 50 and is 51"),
        ({"args": {"start": 1}}, "data._target_=own.Data gives other items than the run began with"),
        ({"val_fraction": 0.5}, "the number of items to train on was 49 and is 25"),
    ]:
        assert opened(Numbers, **change).differences(recorded) == [phrase]
