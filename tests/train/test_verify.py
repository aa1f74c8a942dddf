"""`megapos verify` passes what is right and names what is wrong."""

from pathlib import Path

import pytest
import torch.distributed as dist
from megapos.train import cli
from megapos.train.launch.agent import launch
from megapos.train.run.resolve import resolve
from megapos.train.settings.compose import compose

from tests.train.faults import Faulty, planted
from tests.train.runs import MUON, ROOT, layout


def test_a_right_layout_passes(tiny, capsys):
    cli.main(["verify", *tiny, *f"{MUON} {layout('tensor=2 pipeline=2 sequence=true')}".split()])
    output = capsys.readouterr().out
    assert all(text in output for text in ("gradient norm", "weights", "Replicas are bit-equal", "OK"))


def test_the_example_mixture_passes_on_tensor_data_and_zero_ranks(tiny, capsys, monkeypatch):
    monkeypatch.chdir(ROOT / "examples/custom")
    assert len(Path("mixture.py").read_text().splitlines()) < 60
    config = ["--config-dir", ".", "--config-name", "mixture"]
    cli.main(["verify", *config, *tiny, *layout("tensor=2 data=2 zero=3 micro_batch=2").split()])
    assert "OK" in capsys.readouterr().out


def test_the_gradient_that_goes_wrong_first_is_named_though_clipping_spoils_every_update(tiny):
    faulty = f"{planted(Faulty, fault='gradient')} {layout('tensor=2')} --steps 1"
    with pytest.raises(SystemExit, match=r"MISMATCH: blocks\.1\.mlp\.down\.\w+ is the first .* gradient"):
        cli.main(["verify", *tiny, *faulty.split()])


def test_a_loss_that_mixes_the_samples_of_a_micro_batch_is_seen(tiny):
    mixing = "+model.parts.mlp._target_=tests.train.own_models.BatchMean"
    with pytest.raises(SystemExit, match="MISMATCH: the auxiliary differs in step 1"):
        cli.main(["verify", *tiny, mixing, "--steps", "1"])


def drifted_replicas(device, config, folder, sums_copies):
    from megapos.train.engine.buckets import Bucket
    from megapos.train.tools.trial_run import trial_run

    if not sums_copies:
        Bucket.copy_groups = []
    drifted = trial_run(device, config, folder).drifted
    dist.barrier()
    return drifted


@pytest.mark.parametrize(
    ("ranks", "sums_copies"),
    [("tensor=2 pipeline=2", True), ("tensor=2 data=3 zero=1 sequence=true", True), ("tensor=2", False)],
)
def test_replicas_stay_bit_equal_in_bf16_and_drift_is_seen(tmp_path, tiny, ranks, sums_copies):
    config = resolve(compose([*tiny, *layout(f"{ranks} precision=bf16").split(), "train.steps=20"]))
    drifted = launch(
        drifted_replicas, (config, tmp_path, sums_copies), ranks=config.parallel.ranks, device="cpu"
    )
    assert drifted[:1] == ([] if sums_copies else ["blocks.0.attention_norm.weight"])
