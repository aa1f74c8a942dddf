"""The real loop on fake GPUs. Every rehearsal also fails on a race between streams or a stray host tensor."""

import pytest

from tests.train.runs import EXPERIMENTS, layout, saved, train

# Steps 1 and 2 lie between log lines. Step 3 logs, validates and saves.
SMALL = "model.layers=3 model.hidden=64 model.heads=4 model.context=32 model.dropout=0.1 train.compile=false"
SMALL += " train.global_batch=8 train.micro_batch=2"


@pytest.mark.parametrize(
    ("experiment", "ranks", "rank", "settings"),
    [
        ("gpt-adamw", 1, 0, "tensor=1 data=1"),
        ("gpt-adamw", 2, 0, "tensor=1 data=2 zero=0"),
        ("gpt-adamw", 2, 1, "tensor=1 data=2 zero=1 precision=fp16"),
        ("gpt-adamw", 4, 3, "tensor=2 data=2 zero=2 sequence=false precision=fp32"),
        ("gpt-adamw", 4, 0, "tensor=2 data=2 zero=3 sequence=true recompute=true"),
        ("gpt-adamw", 8, 0, "tensor=2 data=2 pipeline=2 zero=1 sequence=true"),
        ("gpt-adamw", 3, 1, "tensor=1 data=1 pipeline=3"),
        ("gpt-muon", 4, 1, "tensor=2 data=2 zero=0"),
        ("gpt-muon", 2, 0, "tensor=1 data=2 zero=3 precision=fp16"),
        ("gpt-muon", 8, 7, "tensor=2 data=2 pipeline=2 zero=2 sequence=false"),
        ("bert-adamw", 4, 2, "tensor=2 data=2 zero=3 sequence=true"),
        ("bert-adamw", 4, 2, "tensor=1 data=2 pipeline=2 zero=0"),
        ("bert-muon", 4, 0, "tensor=2 data=2 zero=1 sequence=false"),
        ("modern-muon", 4, 0, "tensor=2 data=2 zero=2 sequence=true"),
        ("gpt-lora", 4, 1, "tensor=2 data=2 zero=3 sequence=true"),
    ],
)
def test_the_host_waits_only_at_log_lines_and_no_group_is_first_used_late(
    rehearse, experiment, ranks, rank, settings
):
    experiments = EXPERIMENTS | {"gpt-lora": "lora.rank=4"}
    record = rehearse(f"{SMALL} {experiments[experiment]} {layout(settings)}", ranks, rank).record
    _, first, second, logged = record.steps
    assert second.kernels
    assert not second.host_waits
    if "pipeline" not in settings:  # a stage tells the next one its shapes, once
        assert len(first.host_waits) == ("tensor=2" in settings)  # tensor ranks compare the trial's loss
    assert logged.host_waits
    assert set(record.first_use.values()) <= {0}


@pytest.mark.parametrize(
    ("experiment", "ranks", "settings"),
    [
        ("gpt-adamw", 1, "tensor=1 data=1 precision=fp16"),
        ("gpt-muon", 4, "tensor=2 data=2 zero=1"),
        ("bert-adamw", 2, "tensor=1 data=2 zero=3"),
    ],
)
def test_a_cpu_checkpoint_resumes_and_is_saved_again(rehearse, tmp_path, experiment, ranks, settings):
    common = f"{SMALL} {EXPERIMENTS[experiment]} data.val_samples=1"
    run = train(
        tmp_path / "run", common.split(), "train.steps=3 train.stop_at=1 train.device=cpu parallel=single"
    )
    before = {
        name: (tuple(t.shape), t.dtype)
        for kind in ("model", "optimizer")
        for name, t in saved(run, kind).items()
    }
    rehearsal = rehearse(f"{common} {layout(settings)}", ranks, run_dir=run)
    assert "Resuming from step 1" in rehearsal.output
    assert len(rehearsal.record.steps) == 1 + 2
    after = {
        name: kind for name, kind in rehearsal.saved.items() if name not in ("loss_scale", "clean_steps")
    }
    assert len(after) >= len(before) // ranks
    assert after.items() <= before.items()


def forget_to_wait_for_the_new_weights():
    from megapos.train.engine import update

    update.publish = lambda buckets: [bucket.publish() for bucket in buckets]


def gather_on_a_stream_that_does_not_wait_for_the_update():
    """The fault that a side stream for prefetching invites."""
    from deepspeed.accelerator import get_accelerator
    from megapos.train.engine.buckets import Bucket

    def start_gather(bucket, start=Bucket.start_gather):
        with get_accelerator().stream(get_accelerator().Stream()):
            return start(bucket)

    Bucket.start_gather = start_gather


def leave_a_factor_on_the_host():
    import torch
    from megapos.train.engine.update import Update

    Update.loss_factor = property(lambda update: (update.loss_scale * torch.ones(1))[0])


def read_the_loss_in_every_step():
    from megapos.train.engine.engine import Engine

    def train_step(*arguments, step=Engine.train_step):
        outcome = step(*arguments)
        outcome[0].item()
        return outcome

    Engine.train_step = train_step


@pytest.mark.parametrize(
    ("plant", "zero", "message"),
    [
        (forget_to_wait_for_the_new_weights, 1, r"is not ordered after allgather"),
        (
            gather_on_a_stream_that_does_not_wait_for_the_update,
            3,
            r"allgather\w* at \S+ is not ordered after _fused_adamw_",
        ),
        (leave_a_factor_on_the_host, 0, r"two devices, cuda:0 and cpu|host tensors in device operations"),
    ],
)
def test_a_planted_fault_fails_the_rehearsal(rehearse, plant, zero, message):
    with pytest.raises((AssertionError, ChildProcessError), match=message):
        rehearse(f"{SMALL} {layout(f'tensor=1 data=2 zero={zero}')}", 2, plant=plant)


def test_a_planted_host_wait_is_seen(rehearse):
    record = rehearse(SMALL, 1, plant=read_the_loss_in_every_step).record
    assert len(record.steps[2].host_waits) == 1
