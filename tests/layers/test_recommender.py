"""The embedding with sparse gradients, and with ranks that look up different ids."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from megapos import VocabParallelEmbedding, VocabParallelHead, clip_grad_norm_
from tests.parallel.harness import compiled, on_ranks, own

OPTIONS = [{}, {"padding_idx": 0}, {"padding_idx": -1, "max_norm": 1.0}]


def counterparts(group, rows, replicated_ids=True, **options):
    table = torch.randn(rows, 5)
    layer = VocabParallelEmbedding.from_pretrained(
        table, freeze=False, group=group, replicated_ids=replicated_ids, **options
    )
    return layer, nn.Embedding.from_pretrained(table, freeze=False, **options)


def assert_same_steps(layer, dense, backward):
    """SparseAdam moves every row that a gradient lists, even with zeros, so the rows must agree too."""
    kind = torch.optim.SparseAdam if dense.sparse else torch.optim.Adam
    optimizers = [kind(module.parameters(), lr=0.1) for module in (layer, dense)]
    for step in range(5):
        backward(step)
        assert layer.weight.grad.is_sparse == dense.sparse
        expected = dense.weight.grad.to_dense()
        assert_close(layer.weight.grad.to_dense(), own(expected, layer.group))
        assert_close(clip_grad_norm_(layer, 0.5), expected.norm())
        dense.weight.grad *= min(1, 0.5 / (expected.norm().item() + 1e-6))
        assert_close(layer.weight.grad.to_dense(), own(dense.weight.grad.to_dense(), layer.group))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_close(layer.weight, own(dense.weight, layer.group))


@pytest.mark.parametrize("rows", [3, 11])
@on_ranks(None, 4)
def test_sparse_gradients_train_as_torchs_do(group, rows):
    for options in OPTIONS:
        layer, dense = counterparts(group, rows, sparse=True, **options)

        def backward(step, layer=layer, dense=dense):
            shape = [(4, 5), (), (0,), (2,), (3,)][step]
            ids, upstream = torch.randint(rows, shape, dtype=torch.int32), torch.randn(*shape, 5)
            actual, expected = layer(ids), dense(ids.flatten()).view(*shape, 5)
            assert_close(actual, expected)
            torch.autograd.backward([actual, expected], [upstream, upstream.clone()])

        assert_same_steps(layer, dense, backward)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("rows", [3, 11])
@on_ranks(None, 4)
def test_ranks_with_their_own_ids_train_as_one_table_does_on_all_of_them(group, rows, sparse):
    rank, size = (group.rank(), group.size()) if group else (0, 1)
    for options in OPTIONS:
        layer, dense = counterparts(group, rows, replicated_ids=False, sparse=sparse, **options)

        def backward(step, layer=layer, dense=dense):
            counts = [[5, 0, 2, 9], [0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 1], [2, 0, 0, 3]][step][:size]
            ids, upstream = torch.randint(rows, (sum(counts), 2)), torch.randn(sum(counts), 2, 5)
            actual, expected = layer(ids.split(counts)[rank].int()), dense(ids)
            assert_close(actual, expected.split(counts)[rank])
            actual.backward(upstream.split(counts)[rank].clone())
            expected.backward(upstream)

        assert_same_steps(layer, dense, backward)


@on_ranks(3)
def test_one_ranks_bad_id_is_named_on_every_rank(group):
    layer = VocabParallelEmbedding(7, 4, group=group, replicated_ids=False)
    for bad, message in [([0, 7], "got 7 on rank 1"), ([-1], "got -1 on rank 1"), ([], "int64, but rank 1")]:
        with pytest.raises(ValueError, match=message):
            layer(torch.tensor(bad if group.rank() == 1 else [2]))
    assert layer(torch.tensor(group.rank())).shape == (4,)


@on_ranks(2)
def test_a_table_that_ddp_would_mishandle_is_refused(group):
    ids, wrap = torch.tensor([group.rank()]), nn.parallel.DistributedDataParallel
    with pytest.raises(ValueError, match="takes its shards for copies"):
        wrap(VocabParallelEmbedding(8, 4, group=group, replicated_ids=False))(ids)
    with pytest.raises(ValueError, match="use sparse=False"):
        wrap(VocabParallelEmbedding(8, 4, sparse=True))(ids)

    layer, dense = counterparts(group, 8, replicated_ids=False, sparse=True)
    model = nn.Sequential(layer, nn.Linear(5, 1))
    wrap._set_params_and_buffers_to_ignore_for_model(model, ["0.weight"])
    assert_close(wrap(model)(ids), model[1](dense(ids)))


@on_ranks(2)
def test_both_kinds_of_lookup_run_inside_a_compiled_model(group):
    for options in ({"sparse": True}, {"replicated_ids": False}):
        (layer, dense), ids = counterparts(group, 7, **options), torch.tensor([6, 0, 6])
        assert_close(compiled(layer, fullgraph=False)(ids), dense(ids))


@on_ranks(None, 2)
def test_a_tied_head_makes_a_sparse_tables_gradient_dense_as_in_torch(group):
    (layer, dense), ids = counterparts(group, 7, sparse=True), torch.tensor([6, 0, 6])
    VocabParallelHead(7, 5, tied_to=layer)(layer(ids), ids.flip(0)).backward()
    F.cross_entropy(F.linear(dense(ids), dense.weight), ids.flip(0)).backward()
    assert_close(layer.weight.grad, own(dense.weight.grad, group))
