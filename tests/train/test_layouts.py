"""The promise: every layout gives the loss, the gradient norm and the weights of a plain torch loop."""

import json
import shutil

import pytest
import torch

from tests.train.runs import (
    EXPERIMENTS,
    ROOT,
    assert_same_run,
    layout,
    plain_loop,
    results,
    saved,
    train,
    values,
)


@pytest.mark.parametrize(
    ("experiment", "ranks"),
    [
        ("gpt-adamw", "tensor=1"),
        ("gpt-adamw", "tensor=2"),
        ("gpt-adamw", "tensor=3"),
        ("gpt-adamw", "data=2"),
        ("gpt-adamw", "tensor=2 data=2 micro_batch=2"),
        ("gpt-adamw", "tensor=3 sequence=true recompute=true micro_batch=4"),
        ("gpt-adamw", "tensor=2 data=2 zero=1 sequence=true micro_batch=3"),
        ("gpt-adamw", "data=3 zero=2 micro_batch=2"),
        ("gpt-adamw", "tensor=2 data=2 zero=3 micro_batch=3"),
        ("gpt-adamw", "pipeline=3"),
        ("gpt-adamw", "tensor=2 pipeline=2 data=2 zero=1 sequence=true"),
        ("gpt-muon", "tensor=1"),
        ("gpt-muon", "tensor=3"),
        ("gpt-muon", "data=3 zero=3 recompute=true micro_batch=2"),
        ("gpt-muon", "tensor=2 data=2 zero=2 sequence=true"),
        ("gpt-muon", "tensor=2 pipeline=2 data=2"),
        ("bert-adamw", "tensor=2 data=2 micro_batch=1"),
        ("bert-adamw", "tensor=2 data=2 zero=3 sequence=true micro_batch=2"),
        ("bert-adamw", "tensor=2 pipeline=2 data=2 recompute=true"),
        ("bert-muon", "data=3 zero=1 micro_batch=1"),
        ("bert-muon", "tensor=2 pipeline=2 data=2 zero=1 sequence=true"),
        ("modern-muon", "tensor=2 data=2 zero=2 sequence=true recompute=true micro_batch=3"),
        ("modern-muon", "tensor=2 pipeline=2"),
    ],
)
def test_fp32_matches_a_plain_loop(tmp_path, tiny, experiment, ranks):
    expected = plain_loop(tiny, EXPERIMENTS[experiment])
    assert min(expected["grad_norm"]) > 0.05, "the clip must bite"
    assert_same_run(results(train(tmp_path, tiny, f"{EXPERIMENTS[experiment]} {layout(ranks)}")), expected)


@pytest.mark.inductor
@pytest.mark.parametrize(
    "ranks", ["tensor=2 sequence=true", pytest.param("data=2 zero=3", marks=pytest.mark.slow)]
)
def test_compiled_blocks_match_a_plain_loop(tmp_path, tiny, ranks):
    run = train(tmp_path, tiny, layout(f"{ranks} compile=true"))
    assert_same_run(results(run), plain_loop(tiny))


@pytest.mark.parametrize(
    ("precision", "ranks"),
    [
        ("bf16", "tensor=2"),
        ("bf16", "tensor=2 data=2 zero=1 sequence=true"),
        ("bf16", "data=2 zero=2 micro_batch=3"),
        ("bf16", "tensor=2 data=2 zero=3 sequence=true"),
        ("bf16", "pipeline=2"),
        ("fp16", "tensor=2"),
        ("fp16", "pipeline=2 data=2 zero=1"),
        ("fp16", "tensor=2 data=2 zero=2 sequence=true"),
        ("fp16", "data=2 zero=3 micro_batch=3"),
    ],
)
def test_16_bit_runs_stay_within_the_stated_tolerances_of_fp32(tmp_path, tiny, precision, ranks):
    expected, run = plain_loop(tiny), train(tmp_path, tiny, layout(f"{ranks} precision={precision}"))
    loss, norm, change = {"bf16": (2e-3, 1e-2, 0.1), "fp16": (2e-4, 2e-3, 0.05)}[precision]
    assert values(run) == pytest.approx(expected["loss"], abs=loss)
    assert values(run, "grad_norm") == pytest.approx(expected["grad_norm"], rel=norm)
    start, end, actual = (
        torch.cat([weights[name].flatten() for name in expected["weights"]])
        for weights in (plain_loop(tiny, "optim.lr=0")["weights"], expected["weights"], saved(run))
    )
    assert (actual - end).norm() < change * (end - start).norm()


@pytest.mark.parametrize("ranks", ["tensor=3", "tensor=2 pipeline=2", "data=2 zero=3"])
def test_initial_weights_are_bit_equal_on_every_layout(tmp_path, tiny, ranks):
    still = "optim.lr=0 train.steps=1 optim.warmup=0"
    run = train(tmp_path, tiny, f"{still} {layout(ranks)}")
    assert_same_run(saved(run), plain_loop(tiny, still)["weights"], tolerance=0)


@pytest.mark.parametrize("ranks", ["tensor=2 data=2 zero=3 sequence=true", "tensor=1 data=2 zero=1"])
def test_a_run_of_the_first_release_goes_on_with_its_losses_on_another_layout(tmp_path, ranks):
    fixture = ROOT / "tests/train/version_1"
    run, settings = (
        shutil.copytree(fixture / "run", tmp_path / "run"),
        json.loads((fixture / "expected.json").read_text()),
    )
    data = [f"data.train={fixture / 'corpus.txt'}", f"data.cache_dir={tmp_path}"]
    train(run, [*settings["overrides"], *data], layout(ranks))
    assert values(run) == pytest.approx(settings["losses"], abs=1e-5)
