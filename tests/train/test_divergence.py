"""A run that diverges fails, keeps its last healthy checkpoint, and recovers when its advice is followed."""

import json
import math
import re
import shlex

import pytest

from megapos.checkpoint import manifest_checksum
from megapos.models.pretrained import open_source
from tests.train.faults import Faulty, planted
from tests.train.runs import metrics, train, values


def diverge(folder, overrides, more, cause):
    """The overrides that the error advises."""
    with pytest.raises(ChildProcessError, match=cause) as failure:
        train(folder, overrides, more)
    _, _, *advice = shlex.split(str(failure.value).splitlines()[-1])
    return advice


def checkpoints(folder):
    return sorted(re.sub(r"-\w+$", "", path.name) for path in folder.glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("saving", "stays_in_fp16"),
    [("checkpoint.every=1 checkpoint.keep=1", False), ("checkpoint.every=4", True)],
)
def test_fp16_that_overflows_for_good_recovers_as_advised(tmp_path, tiny, saving, stays_in_fp16):
    settings = f"train.precision=fp16 optim.lr=6 optim.warmup=30 optim.clip=0 train.steps=60 {saving}"
    advice = diverge(tmp_path, tiny, settings, r"lower optim\.lr, or use train\.precision=bf16")
    last_update = max(step for step, norm in metrics(tmp_path, "grad_norm") if norm is not None)
    healthy = open_source(tmp_path).checkpoint.step
    assert last_update - 4 <= healthy < last_update
    train(tmp_path, advice[:-1] if stays_in_fp16 else advice, f"train.stop_at={healthy + 6}")
    assert f"Resuming from step {healthy}" in (tmp_path / "train.log").read_text()
    assert [step for step, _ in metrics(tmp_path)] == list(range(1, healthy + 7))
    assert None not in values(tmp_path, "grad_norm")[-3:]
    assert math.isfinite(values(tmp_path, "val_loss")[-1])


def test_fp16_that_overflows_in_every_other_step_does_not_finish_as_if_it_had_learned(tmp_path, tiny):
    model = planted(Faulty, fault="infinite", period=24)
    small = "model.layers=1 data.val_samples=1"
    diverge(tmp_path, tiny, f"{model} {small} train.precision=fp16 train.steps=34", "loss scale fell below 1")


@pytest.mark.parametrize("saving", ["checkpoint.every=400", "checkpoint.every=1"])
def test_a_run_that_was_never_healthy_fails_has_nothing_to_export_and_starts_again(
    tmp_path, tiny, capsys, saving
):
    advice = diverge(tmp_path, tiny, f"optim.lr=1e30 launch.restarts=1 {saving}", "No healthy checkpoint")
    assert "Restarting" not in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"no good checkpoint|no checkpoints"):
        open_source(tmp_path)
    train(tmp_path, advice)
    assert len(values(tmp_path)) == 4
    assert values(tmp_path, "val_loss")[-1] < values(tmp_path)[0]


@pytest.mark.parametrize(
    ("fault", "settings", "cause", "healthy", "set_aside"),
    [
        ("infinite", "train.max_skipped=3", "3 steps in a row", 2, range(3, 6)),
        ("nan_loss", "train.max_skipped=2", "2 steps in a row", 2, range(3, 5)),
        ("infinite", "train.stop_at=14", "11 steps in a row", 2, range(3, 13)),
        ("nan_weight", "model.tied=false", "weights are not finite after step 4", 3, []),
    ],
)
def test_whatever_is_not_finite_from_step_4_on_a_healthy_checkpoint_stays(
    tmp_path, tiny, fault, settings, cause, healthy, set_aside
):
    model = planted(Faulty, fault=fault, rank=1, start=36)
    common = "train.steps=20 checkpoint.every=1 checkpoint.keep=1 parallel.data=2 data.val_samples=1"
    diverge(tmp_path, tiny, f"{model} {common} {settings}", cause)
    assert checkpoints(tmp_path) == sorted([f"step_{healthy}", *(f"step_{n}.diverged" for n in set_aside)])
    assert (tmp_path / "latest").read_text() == f"step_{healthy}\n"


def test_the_only_checkpoint_of_a_resumed_run_is_never_set_aside(tmp_path, tiny):
    train(tmp_path, tiny, f"{planted(Faulty, fault='infinite', start=24)} train.stop_at=2")
    diverge(tmp_path, [], "train.max_skipped=2", "No step has worked since step 2")
    assert checkpoints(tmp_path) == ["step_2"]


def test_a_run_that_was_saved_while_stuck_goes_back_past_every_checkpoint_with_those_weights(tmp_path, tiny):
    model = planted(Faulty, fault="infinite", start=24)
    train(tmp_path, tiny, f"{model} train.steps=9 train.stop_at=4 checkpoint.every=1 checkpoint.keep=0")
    diverge(tmp_path, [], "train.max_skipped=1", "goes on from step 1,")
    assert checkpoints(tmp_path) == ["step_1", "step_2.diverged", "step_3.diverged", "step_4.diverged"]


def test_a_checkpoint_that_was_saved_with_a_validation_loss_of_nan_is_not_resumed(tmp_path, tiny):
    losses = values(train(tmp_path, tiny, "checkpoint.every=2"))
    path = tmp_path / "checkpoints/step_4/manifest.json"
    manifest = json.loads(path.read_text()) | {"val_loss": math.nan}  # as version 1 would have
    path.write_text(json.dumps(manifest | {"checksum": manifest_checksum(manifest)}))
    train(tmp_path, [])
    assert "step_4 has diverged" in (tmp_path / "train.log").read_text()
    assert values(tmp_path) == losses
