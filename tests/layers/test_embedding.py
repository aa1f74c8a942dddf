import pytest
import torch
from torch import nn
from torch.testing import assert_close

from megapos import VocabParallelEmbedding, full_state_dict
from tests.parallel.harness import assert_same_grads, compiled, full_grads, on_ranks, own


@pytest.mark.parametrize("vocab", [3, 7])
@pytest.mark.parametrize(
    "options",
    [{}, {"padding_idx": 0}, {"padding_idx": -1, "max_norm": 1.0}, {"max_norm": 2.0, "norm_type": 1}],
)
@on_ranks(None, 2, 4)
def test_equals_torchs_embedding(group, vocab, options):
    table = torch.randn(vocab, 5)
    dense = nn.Embedding.from_pretrained(table.clone(), freeze=False, **options)
    layer = VocabParallelEmbedding.from_pretrained(table, freeze=False, group=group, **options)
    for shape, dtype in [
        ((), torch.int64),
        ((0,), torch.int64),
        ((2,), torch.int32),
        ((2, 3, 4), torch.int64),
    ]:
        ids, upstream = torch.randint(vocab, shape, dtype=dtype), torch.randn(*shape, 5)
        actual, expected = layer(ids), dense(ids)
        assert_close(actual, expected)
        actual.backward(upstream)
        expected.backward(upstream)
        assert_same_grads(layer, dense)
        assert_close(layer.weight, own(dense.weight, group))


@pytest.mark.parametrize("bad", [-1, 7, 8])
@on_ranks(None, 3)
def test_an_id_out_of_range_is_named_on_every_rank(group, bad):
    with pytest.raises(ValueError, match=f"size 7, but got {bad}"):
        VocabParallelEmbedding(7, 4, group=group)(torch.tensor([0, bad]))


@on_ranks(2)
def test_a_compiled_lookup_renormalizes_and_checks_its_ids(group):
    table, ids = torch.randn(7, 4), torch.tensor([0, 6])
    layer = compiled(VocabParallelEmbedding.from_pretrained(table, max_norm=0.5, group=group))
    assert_close(layer(ids), nn.Embedding.from_pretrained(table, max_norm=0.5)(ids))
    with pytest.raises(RuntimeError, match="below the size 7"):
        layer(ids + 1)


@on_ranks(2)
def test_only_the_global_padding_row_is_zero_and_gets_no_gradient(group):
    layer = VocabParallelEmbedding(8, 4, padding_idx=1, group=group)
    layer(torch.arange(8)).sum().backward()
    expected = [row != 1 for row in range(8)]
    assert full_grads(layer)["weight"].any(1).tolist() == expected
    assert full_state_dict(layer)["weight"].any(1).tolist() == expected


@pytest.mark.parametrize("ids", [[1, 2], [0], [5]])
@on_ranks(2)
def test_max_norm_changes_only_the_rows_that_were_looked_up(group, ids):
    table = torch.full((8, 4), 3.0)
    layer = VocabParallelEmbedding.from_pretrained(table, max_norm=1.0, group=group)
    layer(torch.tensor(ids))
    assert (full_state_dict(layer)["weight"] != table).any(1).nonzero().flatten().tolist() == ids


def test_a_frozen_table_is_not_trainable():
    table = torch.randn(7, 4, dtype=torch.float64)
    pretrained = VocabParallelEmbedding.from_pretrained(table)
    assert_close(pretrained.weight, table)
    for layer in (pretrained, VocabParallelEmbedding(7, 4, freeze=True)):
        assert not layer(torch.tensor([1])).requires_grad
    assert VocabParallelEmbedding(7, 4, initial_weight=table).weight.requires_grad


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: VocabParallelEmbedding(7, 4, initial_weight=torch.ones(4, 4)), r"\(4, 4\).*\(7, 4\)"),
        (lambda: VocabParallelEmbedding.from_pretrained(torch.ones(7)), "2-D"),
        (lambda: VocabParallelEmbedding(7, 4, padding_idx=7), "padding_idx=7"),
        (lambda: VocabParallelEmbedding(7, 4, padding_idx=-8), "padding_idx=-8"),
        (lambda: VocabParallelEmbedding(7, 4)(torch.ones(2)), "int32 or int64"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
