"""What the loss on sharded logits and the fused head both promise."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from megapos import VocabParallelHead, load_full_state_dict, vocab_parallel_cross_entropy
from tests.parallel.harness import compiled, on_ranks, own


def on_shard(group, logits, target, **options):
    shard = own(logits, group, -1)
    return vocab_parallel_cross_entropy(shard, target, vocab_size=logits.shape[-1], group=group, **options)


def through_head(group, logits, target, **options):
    vocab = logits.shape[-1]
    head = VocabParallelHead(vocab, vocab, group=group)
    load_full_state_dict(head, {"weight": torch.eye(vocab)})
    return head(logits, target, **options)


both_forms = pytest.mark.parametrize("loss", [on_shard, through_head])


@both_forms
@on_ranks(1, 2, 3, 4)
def test_uniform_logits_cost_the_log_of_the_true_vocabulary(group, loss):
    assert loss(group, torch.zeros(7, 7), torch.arange(7)).item() == pytest.approx(math.log(7))
    assert VocabParallelHead(7, 4, group=group)(torch.zeros(2, 4)).shape == (2, 7)


@both_forms
@on_ranks(2, 3)
def test_smoothing_is_torchs_on_every_rank(group, loss):
    logits, target = torch.arange(8.0)[None], torch.tensor([7])
    assert loss(group, logits, target, label_smoothing=0.1).item() == pytest.approx(0.8083, abs=1e-4)
    assert loss(group, 1000 * logits, target, label_smoothing=0.1).item() == pytest.approx(350)


@both_forms
@on_ranks(2)
def test_ignored_targets_leave_the_divisor_and_logits_stay_unchanged(group, loss):
    logits, target = torch.randn(4, 7, requires_grad=True), torch.tensor([2, -100, 5, -100])
    before = logits.detach().clone()
    result = loss(group, logits, target)
    result.backward()
    assert_close(result, F.cross_entropy(before[::2], target[::2], reduction="sum") / 2)
    assert torch.equal(logits, before)


@both_forms
@pytest.mark.parametrize("tokens", [0, 3])
@on_ranks(None, 2)
def test_no_targets_give_zero_loss_and_gradient(group, loss, tokens):
    logits = torch.randn(tokens, 7, requires_grad=True)
    result = loss(group, logits, torch.full((tokens,), -100), label_smoothing=0.1)
    result.backward()
    assert result == 0
    assert not logits.grad.any()


@both_forms
@on_ranks(3)
def test_bad_targets_and_options_are_refused_on_every_rank(group, loss):
    for target, options, message in [
        *(([0, bad], {}, f"size 7, but got {bad}") for bad in (-1, 7, 8)),
        ([0], {}, r"shape \(1,\)"),
        ([0, 1], {"reduction": "max"}, "'max'"),
        ([0, 1], {"label_smoothing": 2}, "label_smoothing=2"),
    ]:
        with pytest.raises(ValueError, match=message):
            loss(group, torch.zeros(2, 7), torch.tensor(target), **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("vocab", "smoothing", "ignored"), [(3, 0.1, -100), (7, 0.0, -100), (7, 0.2, 4)])
@on_ranks(None, 2, 4)
def test_sharded_logits_equal_dense_in_value_and_gradient(group, vocab, smoothing, ignored, reduction):
    logits, target = torch.randn(2, 5, vocab, requires_grad=True), torch.randint(vocab, (2, 5))
    target[0, 1] = ignored
    options = {"label_smoothing": smoothing, "ignore_index": ignored, "reduction": reduction}
    actual, expected = (
        on_shard(group, logits, target.int(), **options),
        F.cross_entropy(logits.mT, target, **options),
    )
    assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    assert_close(*(own(torch.autograd.grad(y, logits, upstream)[0], group, -1) for y in (actual, expected)))


@on_ranks(2)
def test_a_shard_may_be_all_minus_infinity_and_the_loss_compiles(group):
    logits = torch.tensor([[1.0, 2.0, -torch.inf, -torch.inf]], requires_grad=True)
    target = torch.tensor([0])
    actual, expected = compiled(on_shard)(group, logits, target), F.cross_entropy(logits, target)
    assert_close(actual, expected)
    assert_close(*(own(torch.autograd.grad(y, logits)[0], group, -1) for y in (actual, expected)))


@on_ranks(2)
def test_full_width_logits_are_not_taken_for_a_shard(group):
    with pytest.raises(ValueError, match=r"shape \(1, 8\).*4 wide"):
        vocab_parallel_cross_entropy(torch.zeros(1, 8), torch.tensor([0]), vocab_size=8, group=group)
