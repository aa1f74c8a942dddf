"""The engine on the shared pool of ranks. They talk over plain gloo, whose collectives are asynchronous."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megapos.train.engine.model import construct
from megapos.train.run.opening import open_data
from megapos.train.run.resolve import resolve
from megapos.train.settings.compose import compose
from torch.testing import assert_close

from tests.train.faults import planted
from tests.train.irregular import Irregular
from tests.train.runs import EXPERIMENTS, layout, plain_loop

CPU = torch.device("cpu")


def resolved(tiny, more):
    return resolve(compose([*tiny, *more.split()]))


def run_steps(config):
    """On each rank: the engine after all its steps, and each step's loss, gradient norm and skip."""
    from megapos.train.run.feed import training_batches
    from megapos.train.run.start import start_engine

    engine, steps = start_engine(config, CPU), range(1, config.last_step + 1)
    batches = training_batches(open_data(config)[1], config, engine.grid, CPU, steps)
    return engine, [engine.train_step(*step).tolist() for step in zip(steps, batches, strict=True)]


def trained(ranks, config):
    def on_rank(_):
        engine, outcomes = run_steps(config)
        return outcomes, {name: tensor for kind, name, tensor in engine.full_tensors() if kind == "model"}

    found = ranks(config.parallel.ranks, on_rank)
    loss, norm, skipped = map(list, zip(*found[0][0], strict=True))
    weights = {name: tensor for _, own in found for name, tensor in own.items()}
    return {"loss": loss, "grad_norm": norm, "skipped": skipped, "weights": weights}


def assert_same_steps(actual, expected):
    keys = "loss", "grad_norm", "weights"
    assert_close(
        {key: actual[key] for key in keys}, {key: expected[key] for key in keys}, atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize(
    ("experiment", "settings"),
    [
        ("gpt-adamw", "data=2 micro_batch=2"),
        ("gpt-adamw", "tensor=2 data=2 zero=1 sequence=true micro_batch=3"),
        ("gpt-muon", "data=4 zero=2 micro_batch=1"),
        ("gpt-muon", "pipeline=2 data=2 zero=2 micro_batch=2"),
        ("bert-adamw", "tensor=2 data=2 zero=3 recompute=true micro_batch=2"),
    ],
)
def test_layouts_over_gloo_match_a_plain_loop(ranks, tiny, experiment, settings):
    config = resolved(tiny, f"{EXPERIMENTS[experiment]} {layout(settings)}")
    assert_same_steps(trained(ranks, config), plain_loop(tiny, EXPERIMENTS[experiment]))


STEADY = "optim.warmup=0 optim.schedule=constant"


def plain_steps(config):
    """Whole batches through torch's AdamW. A parameter that a step does not use has a gradient of zero."""
    model, data, size = construct(config, None), open_data(config)[1], config.train.global_batch
    groups = [{"params": [p], "weight_decay": 0.1 * (p.dim() == 2)} for p in model.parameters()]
    adamw = torch.optim.AdamW(groups, config.optim.lr, tuple(config.optim.betas))
    found = {"loss": [], "grad_norm": []}
    for step in range(config.train.steps):
        batch = data.train_batch(step * size, size)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        loss = F.cross_entropy(model(batch.tokens).flatten(0, 1), batch.targets.flatten())
        loss.backward()
        found["loss"].append(loss.item())
        found["grad_norm"].append(
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip).item()
        )
        adamw.step()
    return found | {"weights": model.state_dict()}


@pytest.mark.parametrize(
    ("habit", "zero"),
    [
        *(("routes", zero) for zero in range(4)),
        *((habit, zero) for habit in ("loops", "reverses", "borrows", "checkpoints") for zero in (2, 3)),
    ],
)
def test_a_model_that_uses_its_parameters_irregularly_equals_one_process(ranks, tiny, habit, zero):
    settings = layout(f"data=2 zero={zero} micro_batch=2")
    config = resolved(tiny, f"{planted(Irregular, habit=habit)} {STEADY} {settings}")
    assert_same_steps(trained(ranks, config), plain_steps(config))


def test_zero_3_refuses_by_name_a_use_that_the_first_pass_did_not_show(ranks, tiny):
    config = resolved(tiny, f"{planted(Irregular, habit='changes_its_mind')} {layout('data=2 zero=3')}")
    with pytest.raises(
        pytest.fail.Exception, match=r"blocks\.1\.0\.weight was used while .* parallel\.zero=2"
    ):
        trained(ranks, config)


@pytest.mark.parametrize("settings", ["data=2 zero=0", "data=2 zero=1", "data=2 zero=3", "tensor=2"])
def test_updates_too_small_for_bf16_add_up_in_the_masters(ranks, tiny, settings):
    """Adam moves a weight by about the learning rate, and bf16 values near 0.02 lie 1e-4 apart."""
    start = plain_loop(tiny, "optim.lr=0")["weights"]["blocks.1.mlp.up.weight"]
    slow = f"{STEADY} optim.lr=1e-6 optim.weight_decay=0 model.dropout=0 {layout(settings)}"
    exact, narrow = (
        trained(ranks, resolved(tiny, f"{slow} train.precision={precision}"))["weights"][
            "blocks.1.mlp.up.weight"
        ]
        for precision in ("fp32", "bf16")
    )
    assert 0 < (narrow - start).abs().max() < 5e-6
    assert (narrow - exact).norm() < 0.1 * (exact - start).norm()


@pytest.mark.parametrize("settings", ["tensor=2 data=2 zero=1", "pipeline=2 data=2 zero=2", "data=2 zero=0"])
def test_the_forward_pass_gets_aligned_16_bit_casts_of_the_masters(ranks, tiny, settings):
    config = resolved(tiny, layout(f"{settings} precision=bf16"))

    def check(_):
        engine, _ = run_steps(config)
        everyones = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, {name: tensor for _, name, tensor in engine.full_tensors()})
        masters = {name: tensor for own in everyones for name, tensor in own.items()}
        for piece, parameter in engine.parameters.items():
            master = piece.description.shard.take(masters[piece.description.name])
            assert parameter.dtype == (torch.bfloat16 if parameter.dim() == 2 else torch.float32)
            assert parameter.equal(master.to(parameter.dtype))
            assert parameter.data_ptr() % 64 == 0

    ranks(config.parallel.ranks, check)


def test_fp16_skips_the_same_steps_on_every_layout(ranks, tiny):
    def skipped(settings):
        config = resolved(tiny, f"{layout(f'{settings} precision=fp16')} train.steps=10")

        def on_rank(_):
            from unittest import mock

            with mock.patch("megapos.train.engine.update.INITIAL_LOSS_SCALE", 2.0**24):
                return [skip for _, _, skip in run_steps(config)[1]]

        return ranks(config.parallel.ranks, on_rank)[0]

    alone = skipped("data=1")
    assert 0 < sum(alone) < len(alone)
    for settings in ("data=2", "data=4 zero=2 micro_batch=1", "tensor=2 data=2 zero=3", "pipeline=2"):
        assert skipped(settings) == alone, settings


def test_a_missing_private_attribute_of_deepspeed_is_named(ranks):
    def on_rank(_):
        from megapos.train.engine.backend import replace_private

        with pytest.raises(ValueError, match=r"DeepSpeed \S+ has no attribute `timers`.*pip install"):
            replace_private(object(), "timers", None)

    ranks(1, on_rank)


def test_a_signal_to_one_rank_stops_all_after_the_same_step(ranks):
    def last_step(group):
        from types import SimpleNamespace

        from megapos.train.run.stopping import StopVote

        request = SimpleNamespace(signal=0)
        vote = StopVote(request)
        for step in range(1, 1000):
            request.signal = 15 if group.rank() == 1 and step >= 20 else 0
            if signal := vote.after_step(is_due=step % 50 == 0):
                return step, signal

    (step, signal), other = ranks(2, last_step)
    assert (step, signal) == other
    assert signal == 15
    assert 20 <= step <= 50
