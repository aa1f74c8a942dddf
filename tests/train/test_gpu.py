"""The trainer on CUDA, against the plain loop on the CPU."""

import pytest
import torch

from tests.train.runs import EXPERIMENTS, assert_same_run, layout, plain_loop, results, train, values

pytestmark = pytest.mark.gpu
WIDER = "model.hidden=96 model.context=32"  # heads of 16, the narrowest that FlexAttention takes


@pytest.mark.parametrize(
    ("experiment", "gpus", "ranks"),
    [
        ("gpt-adamw", 1, "zero=1"),
        ("bert-muon", 1, "zero=3"),
        ("gpt-adamw", 2, "tensor=2 sequence=true"),
        ("gpt-muon", 2, "data=2 zero=2"),
        ("bert-adamw", 2, "pipeline=2"),
    ],
)
def test_a_run_moved_from_gpus_to_the_cpu_matches_a_plain_loop(tmp_path, tiny, experiment, gpus, ranks):
    if gpus > torch.cuda.device_count():
        pytest.skip(f"needs {gpus} GPUs")
    settings = f"{WIDER} {EXPERIMENTS[experiment]}"
    train(tmp_path, tiny, f"{settings} {layout(f'data=1 {ranks}')} train.device=cuda train.stop_at=3")
    assert_same_run(results(train(tmp_path, tiny, settings)), plain_loop(tiny, settings), tolerance=1e-4)


@pytest.mark.parametrize("ranks", ["precision=bf16 compile=true", "precision=fp16"])
def test_16_bit_runs_follow_fp32(tmp_path, tiny, ranks):
    run, expected = (
        train(tmp_path, tiny, f"{WIDER} {layout(f'data=1 {ranks}')} train.device=cuda"),
        plain_loop(tiny, WIDER),
    )
    assert values(run) == pytest.approx(expected["loss"], abs=5e-3)
    assert values(run, "grad_norm") == pytest.approx(expected["grad_norm"], rel=2e-2)
