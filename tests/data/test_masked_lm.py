import numpy as np
import pytest
import torch

from megapos.data.batch import IGNORE
from megapos.data.tokenizer import load_tokenizer
from tests.data.samples import END, MASK, PROSE, dataset, json_lines, nanogpt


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
    assert batch.targets.tolist() == [[97, IGNORE, 98, IGNORE, IGNORE, IGNORE], [IGNORE] * 6]
    assert batch.tokens[0, [1, 3]].tolist() == [END, END]
    assert batch.document_ids[0].tolist() == documents


def test_berts_rows_begin_with_cls_and_lose_no_token_to_it(small_tokenizers, tmp_path):
    tokenizer = load_tokenizer(small_tokenizers["bert"])
    train, val = json_lines(tmp_path / "a.jsonl", [PROSE]), json_lines(tmp_path / "b.jsonl", [PROSE] * 2)
    data = dataset(train, val=val, context=8, masked=True, tokenizer=tokenizer.name)
    rows = original(data.validation_batch(0, data.validation_samples))
    expected = [*tokenizer.encode(PROSE), tokenizer.end_of_text_id] * 2
    assert (rows[:, 0] == tokenizer.start_id).all()
    assert np.trim_zeros(rows[:, 1:].flatten().tolist(), "b") == expected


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
