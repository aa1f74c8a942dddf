import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from megapos import ColumnParallelLinear, Muon, Shard
from megapos.optim.muon import orthogonalize
from tests.parallel.harness import on_ranks, relative_error

SHAPES = [(12, 5), (5, 12), (12, 5), (2, 6)]


def matrices(dtype=torch.float32):
    return [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in SHAPES]


def step(optimizer, grads):
    for weight, grad in zip(optimizer.param_groups[0]["params"], grads, strict=True):
        weight.grad = None if grad is None else grad.detach().clone()
    optimizer.step()


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_the_iteration_applies_its_polynomial_to_the_singular_values(shape):
    x = torch.randn(2, *shape, dtype=torch.float64)
    u, s, vh = torch.linalg.svd(x, full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    assert_close(orthogonalize(x, torch.float64), u @ s.diag_embed() @ vh)


@on_ranks(2, 3)
def test_shards_move_as_the_full_matrices_do(group):
    splits = [(group, 0, (6, 3, 3)), (group, 1), (), (group, 0)]
    shards = [Shard(shape, *split) for shape, split in zip(SHAPES, splits, strict=True)]

    def cut(fulls):
        return [shard.take(full.detach()).clone() for shard, full in zip(shards, fulls, strict=True)]

    fulls = matrices()
    weights = [nn.Parameter(piece) for piece in cut(fulls)]
    dense, sharded = (
        Muon(fulls, weight_decay=0.1),
        Muon(weights, weight_decay=0.1, shards=shards, group=group),
    )
    for grads in (matrices() for _ in range(3)):
        step(dense, grads)
        step(sharded, cut(grads))
    assert_close(weights, cut(fulls), atol=1e-6, rtol=0)


def test_it_follows_torchs_muon_to_the_rounding_of_bf16():
    start = matrices()
    ours, theirs = copy.deepcopy(start), copy.deepcopy(start)
    optimizers = Muon(ours, 0.02, 0.5, 0.1), torch.optim.Muon(theirs, 0.02, weight_decay=0.1, momentum=0.5)
    for grads in (matrices(), [None, *matrices()[1:]], matrices()):
        for optimizer in optimizers:
            step(optimizer, grads)
    for before, actual, expected in zip(start, ours, theirs, strict=True):
        assert relative_error(actual - before, expected - before) < 0.05
    momenta = [optimizers[1].state[weight]["momentum_buffer"] for weight in theirs]
    assert_close([optimizers[0].state[weight]["momentum"] for weight in ours], momenta)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan, 1e38])
def test_found_inf_skips_a_step_and_grad_scale_is_divided_out(bad, dtype):
    weights = matrices(dtype)
    plain, scaled = (Muon(copy.deepcopy(weights), weight_decay=0.1) for _ in range(2))
    scaled.grad_scale = torch.tensor(1024.0)
    for grads in (matrices(dtype) for _ in range(2)):
        step(plain, grads)
        scaled.found_inf = torch.tensor(0.0)
        step(scaled, [1024 * grad for grad in grads])
        scaled.found_inf = torch.tensor(1.0)
        step(scaled, [torch.full_like(grads[0], bad), *grads[1:]])
    assert_close(scaled.param_groups[0]["params"], plain.param_groups[0]["params"], atol=0, rtol=0)
    assert_close(scaled.state_dict()["state"], plain.state_dict()["state"], atol=0, rtol=0)


def test_a_closure_supplies_the_gradients_and_its_loss_is_returned():
    weight = nn.Parameter(torch.zeros(2, 2))
    assert Muon([weight]).step(lambda: weight.trace().backward() or 7.0) == 7
    assert (weight.diag() < 0).all()


@on_ranks(2)
def test_vectors_and_undeclared_shards_are_refused(group):
    layer = ColumnParallelLinear(4, 4, group=group)
    for weight, options, message in [
        (layer.weight, {}, "pass their `shards`"),
        (layer.weight, {"shards": [layer.shards["weight"]]}, "pass their `group`"),
        (nn.Parameter(torch.ones(4)), {}, "give it to AdamW"),
    ]:
        with pytest.raises(ValueError, match=message):
            Muon([weight], **options)
