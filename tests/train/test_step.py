"""What one step does with uneven targets, no targets, bad gradients and weight decay."""

import math

import pytest
import torch

from tests.train.faults import Faulty, Fixed, planted
from tests.train.runs import MUON, assert_same_run, layout, metrics, plain_loop, saved, train, values


@pytest.mark.parametrize("ranks", ["micro_batch=2", "micro_batch=1", "data=2"])
def test_the_loss_is_a_mean_over_targets_not_over_samples(tmp_path, tiny, ranks):
    model = planted(Fixed, counts=[1, 9], losses=[4, 1])
    train(tmp_path, tiny, f"{model} train.steps=1 train.global_batch=2 {layout(ranks)}")
    assert values(tmp_path) == [pytest.approx(1.3)]


@pytest.mark.parametrize("data", [1, 2, 4])
def test_validation_takes_each_sample_once(tmp_path, tiny, data):
    model = planted(Fixed, counts=[1] * 5, losses=[1, 2, 3, 4, 5])
    train(
        tmp_path, tiny, f"{model} train.steps=1 data.val_samples=5 train.micro_batch=1 parallel.data={data}"
    )
    assert values(tmp_path, "val_loss") == [3.0]


def test_a_rank_or_a_whole_step_may_have_no_targets(tmp_path, tiny):
    train(tmp_path, tiny, f"{planted(Faulty, fault='no_targets', start=6, stop=24)} parallel.data=2")
    losses, norms = values(tmp_path), values(tmp_path, "grad_norm")
    assert losses[0] == pytest.approx(math.log(259), abs=0.2)
    assert (losses[1], norms[1]) == (0, 0)
    assert all(weight.isfinite().all() for weight in saved(tmp_path).values())


def test_a_tied_weight_decays_once(tmp_path, tiny):
    idle = f"{planted(Faulty, fault='no_targets')} train.steps=2 checkpoint.every=1 parallel.pipeline=2"
    train(tmp_path, tiny, f"{idle} optim.lr=0.1 optim.weight_decay=0.1 optim.no_decay=[*.up.*]")
    before, after = saved(tmp_path, step=1), saved(tmp_path, step=2)
    for name, weight in before.items():
        torch.testing.assert_close(
            after[name], weight * (0.99 if weight.dim() == 2 and ".up." not in name else 1)
        )


@pytest.mark.parametrize(
    ("ranks", "optimizer"),
    [
        ("tensor=2", MUON),
        ("data=2 zero=1 precision=bf16", ""),
        ("data=2 zero=2 precision=fp16", ""),
        ("data=2 zero=3", MUON),
        ("pipeline=2", "optim._target_=torch.optim.RMSprop"),
    ],
)
def test_an_infinite_gradient_on_one_rank_skips_the_step_on_all(tmp_path, tiny, ranks, optimizer):
    fault = planted(Faulty, fault="infinite", rank=1, start=12, stop=24)
    train(
        tmp_path,
        tiny,
        f"{fault} {optimizer} {layout(ranks)} train.steps=3 checkpoint.every=1 checkpoint.keep=0",
    )
    assert values(tmp_path, "skipped_steps") == [0, 1, 1]
    assert values(tmp_path, "grad_norm")[1] is None
    assert "step 2 skipped" in (tmp_path / "train.log").read_text()
    for kind in ("model", "optimizer"):
        first, second, third = (saved(tmp_path, kind, step) for step in (1, 2, 3))
        if "loss_scale" in first:
            assert second.pop("loss_scale") == first.pop("loss_scale") / 2
            assert (first.pop("clean_steps"), second.pop("clean_steps")) == (1, 0)
        assert_same_run(second, first, tolerance=0)
        assert all(
            tensor.isfinite().all() and not tensor.equal(third[name]) for name, tensor in second.items()
        )


def test_a_long_run_of_skipped_steps_ends_the_job(tmp_path, tiny):
    with pytest.raises(
        ChildProcessError, match=r"not finite in 3 steps in a row, up to step 3; lower optim\.lr"
    ):
        train(tmp_path, tiny, f"{planted(Faulty, fault='infinite')} train.max_skipped=3")


def test_the_applied_rate_follows_the_formula_across_a_resume(tmp_path, tiny):
    schedule = "optim.warmup=4 train.steps=10"
    train(tmp_path, tiny, f"{schedule} train.stop_at=6")
    train(tmp_path, tiny, schedule)
    expected = plain_loop(tiny, schedule)
    assert metrics(tmp_path, "lr") == [(step, pytest.approx(lr)) for step, lr in enumerate(expected["lr"], 1)]
    assert_same_run(saved(tmp_path), expected["weights"])
