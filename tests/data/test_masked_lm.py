from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megapos.data.batch import IGNORE
from megapos.data.config import DataConfig
from megapos.data.dataset import Validation
from megapos.data.tokenizer import load_tokenizer
from tests.data.samples import END, MASK, PROSE, dataset, json_lines, llmc, megatron, nanogpt


def original(batch):
    return torch.where(batch.targets == IGNORE, batch.tokens, batch.targets)


@pytest.mark.parametrize("family", ["bytes", "bert"])
def test_fifteen_percent_are_chosen_and_split_80_10_10_and_none_is_special(
    family, small_tokenizers, tmp_path
):
    name = small_tokenizers.get(family, family)
    tokenizer = load_tokenizer(name)
    source = json_lines(tmp_path / "x.jsonl", [PROSE, "a"] * 50)
    batch = dataset(source, context=100, masked=True, tokenizer=name).train_batch(0, 1000)
    special, chosen = torch.tensor(list(tokenizer.special_ids)), batch.targets != IGNORE
    shown, truth = batch.tokens[chosen], batch.targets[chosen]
    hidden, kept = shown == tokenizer.mask_id, shown == truth
    assert chosen.sum() / (~torch.isin(original(batch), special)).sum() == pytest.approx(0.15, abs=0.005)
    assert [part.float().mean() for part in (hidden, kept)] == pytest.approx([0.8, 0.1], abs=0.015)
    assert not torch.isin(torch.cat([truth, shown[~hidden]]), special).any()
    assert shown.max() < tokenizer.vocab_size
    assert len(shown[~hidden & ~kept].unique()) > 0.9 * tokenizer.vocab_size
    assert torch.equal(batch.selected, chosen.flatten().nonzero()[:, 0])


def test_masks_change_with_the_epoch_and_the_seed_but_never_in_validation(tmp_path):
    source = nanogpt(tmp_path / "x.bin", range(200))
    first, second = (
        dataset(source, context=100, masked=True, val_fraction=0.5, seed=seed) for seed in (0, 1)
    )
    batches = first.train_batch(0, 1), first.train_batch(1, 1), second.train_batch(0, 1)
    assert all(original(batch).tolist() == [list(range(100))] for batch in batches)
    assert len({tuple(batch.selected.tolist()) for batch in batches}) == 3
    assert torch.equal(first.validation_batch(0, 1).tokens, second.validation_batch(0, 3).tokens[:1])


@pytest.mark.parametrize(("isolate", "documents"), [(None, [0, 0, 1, 1, 2, 2]), (False, [0, 0, 0, 0, 1, 1])])
def test_padding_is_a_document_of_its_own_and_has_no_targets(isolate, documents, tmp_path):
    train, val = json_lines(tmp_path / "a.jsonl", [PROSE]), json_lines(tmp_path / "b.jsonl", ["a", "b"])
    data = dataset(train, val=val, context=6, masked=True, isolate_documents=isolate, mask_rate=1.0)
    batch = data.validation_batch(0, 2)
    assert batch.targets.tolist() == [[97, IGNORE, 98, IGNORE, IGNORE, IGNORE]]
    assert batch.tokens[0, [1, 3]].tolist() == [END, END]
    assert batch.document_ids[0].tolist() == documents


def inputs(batch):
    """Each stretch that attends to itself, padding aside."""
    rows = original(batch)
    documents = torch.zeros_like(rows) if batch.document_ids is None else batch.document_ids
    parts = [row[ids == i].tolist() for row, ids in zip(rows, documents, strict=True) for i in ids.unique()]
    return [part for part in parts if any(part)]


@pytest.mark.parametrize("form", ["text", "no_start", "megatron", "nanogpt", "llmc"])
@given(
    family=st.sampled_from(["bert", "bert_renamed", "xlm"]),
    texts=st.lists(st.lists(st.sampled_from(["fox", "dogs.", "a"]), min_size=1, max_size=6), min_size=2),
    context=st.integers(3, 14),
)
@settings(max_examples=12)
def test_every_isolated_input_is_framed_and_no_token_is_lost(
    form, family, texts, context, small_tokenizers, tmp_path_factory
):
    folder, tokenizer = tmp_path_factory.mktemp("framed"), load_tokenizer(small_tokenizers[family])
    texts, (start,), (end,) = (
        [" ".join(words) for words in texts],
        tokenizer.opening_ids,
        tokenizer.closing_ids,
    )
    bodies = [tokenizer.encode(text) for text in texts]
    write = {
        "megatron": lambda path, part: megatron(path, [[body] for body in bodies[part]]),
        "nanogpt": lambda path, part: nanogpt(path, [t for body in bodies[part] for t in [*body, end]]),
        "llmc": lambda path, part: llmc(path, [t for body in bodies[part] for t in [end, *body]]),
    }.get(form, lambda path, part: json_lines(path.with_suffix(".jsonl"), texts[part]))
    files = [write(folder / "a.bin", slice(1)), write(folder / "b.bin", slice(1, None))]
    config = DataConfig(
        files, tokenizer=tokenizer.name, start_token=form != "no_start", cache_dir=str(folder)
    )
    data = Validation.open(config, tokenizer, context=context, masked=True, vocab_size=tokenizer.vocab_size)
    found = inputs(data.batch(0, data.samples + 1))
    assert all((part[0], part[-1]) == (start, end) and len(part) > 2 for part in found)
    assert [t for part in found for t in part[1:-1]] == [t for body in bodies for t in body]
    assert set(accumulate(map(len, bodies))) <= set(accumulate(len(part) - 2 for part in found))


@pytest.mark.parametrize("start_token", [True, False])
def test_framed_training_and_validation_share_out_the_corpus(start_token, small_tokenizers, tmp_path):
    name, source = small_tokenizers["bert"], json_lines(tmp_path / "x.jsonl", PROSE.split())
    data = dataset(source, context=3, masked=True, tokenizer=name, start_token=start_token, val_fraction=0.3)
    body = [token for word in PROSE.split() for token in data.tokenizer.encode(word)]
    held_out = [part[1] for part in inputs(data.validation_batch(0, data.validation_samples))]
    assert held_out == body[-len(held_out) :]
    assert {part[1] for part in inputs(data.train_batch(0, 300))} == set(body[: -len(held_out)])


def test_without_isolation_the_row_is_the_input(small_tokenizers, tmp_path):
    source, name = json_lines(tmp_path / "x.jsonl", ["the fox"] * 30), small_tokenizers["bert"]
    data = dataset(source, context=9, masked=True, tokenizer=name, isolate_documents=False)
    found = inputs(data.train_batch(0, 10))
    assert [(part[0], part[-1]) for part in found] == [(2, 3)] * 10
    with pytest.raises(ValueError, match=r"model\.context=2 leaves no room"):
        dataset(source, context=2, masked=True, tokenizer=name)


def test_every_row_has_a_target(tmp_path):
    data = dataset(nanogpt(tmp_path / "x.bin", range(99)), masked=True, mask_rate=1e-9)
    assert (data.train_batch(0, 50).targets != IGNORE).sum(1).tolist() == [1] * 50


def test_without_a_tokenizer_the_last_id_is_the_mask(tmp_path):
    source = nanogpt(tmp_path / "x.bin", [END, MASK] * 200)
    batch = dataset(source, context=100, masked=True, vocab_size=1000).train_batch(0, 30)
    assert batch.tokens.flatten()[batch.selected].mode().values == 999
    assert set(batch.targets.unique().tolist()) == {IGNORE, END, MASK}
    assert not batch.document_ids.any()


def test_a_mask_token_must_exist_and_fit(small_tokenizers, tmp_path):
    source = json_lines(tmp_path / "x.jsonl", [PROSE])
    with pytest.raises(ValueError, match=r"has no \[MASK\] token"):
        dataset(source, masked=True, tokenizer=small_tokenizers["gpt"])
    with pytest.raises(ValueError, match=r"model\.vocab_size=257 is too small.*258"):
        dataset(source, masked=True, vocab_size=257)
