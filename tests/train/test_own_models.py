"""A user's model trains as it does in a plain torch loop, or is refused by name."""

import pytest
import torch
import torch.nn.functional as F
from megapos.train.engine.model import construct
from megapos.train.run.opening import open_data
from torch.testing import assert_close

from megapos.layers.dropout import numbered_samples
from megapos.layers.named_draws import children_first, fill_blank
from megapos.models.contract import loss_of
from megapos.models.loss import collecting
from tests.train import own_models as own
from tests.train.faults import planted
from tests.train.irregular import Irregular
from tests.train.runs import BERT, MUON, layout
from tests.train.test_engine import CPU, STEADY, resolved, run_steps

MIXTURE = (
    "+model.parts.mlp._target_=examples.custom.mixture.Mixture "
    "+model.parts.mlp.args.experts=3 +model.parts.mlp.args.balance=0.1"
)
PARTS = (
    f"+model.parts.attention._target_={own.__name__}.ShiftedAttention "
    "+model.parts.norm._target_=torch.nn.RMSNorm model.position=rotary"
)


def built(config):
    model = construct(config, None)
    for name, module in children_first(model):
        fill_blank(module, name, CPU, config.train.seed)
    return model


def by_hand(model, batch, seed):
    """The means of a whole batch, from the logits unless the class has a loss of its own."""
    with numbered_samples(seed, batch.first_sample), collecting() as added:
        if "loss" in vars(type(model)):
            loss = added.added_to(model.loss(batch))
            return {name: value / loss.count for name, value in loss.sums().items()}
        loss = F.cross_entropy(model(batch.tokens).flatten(0, 1), batch.targets.flatten())
    extra = added.metrics | ({} if added.auxiliary is None else {"auxiliary": added.auxiliary})
    return {"loss": loss} | {name: value / (batch.targets >= 0).sum() for name, value in extra.items()}


def plain_run(tiny, experiment):
    config = resolved(tiny, f"{STEADY} {experiment}")
    model, data, size = built(config), open_data(config)[1], config.train.global_batch
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p], "weight_decay": 0.1 * (p.dim() == 2)} for p in trained]
    adamw = torch.optim.AdamW(groups, config.optim.lr, tuple(config.optim.betas))
    for step in range(config.train.steps):
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        last = by_hand(model, data.train_batch(step * size, size), config.train.seed)
        (last["loss"] + last.get("auxiliary", 0)).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, config.optim.clip)
        adamw.step()
    validation = by_hand(model.eval(), data.validation_batch(0, data.validation_samples), 0)
    values = last | {"norm": norm} | {f"val_{name}": value for name, value in validation.items()}
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return {name: value.item() for name, value in values.items()}, weights


def engine_run(ranks, tiny, experiment, settings=""):
    config = resolved(tiny, f"{STEADY} {experiment} {layout(settings)}")

    def on_rank(_):
        from megapos.train.run.feed import validate

        engine, outcomes = run_steps(config)
        values = engine.step_metrics() | {"norm": outcomes[-1][1]} | validate(engine, open_data(config)[1])
        return values, [(name, tensor) for kind, name, tensor in engine.full_tensors() if kind == "model"]

    found = ranks(config.parallel.ranks, on_rank)
    weights = [named for _, theirs in found for named in theirs]
    assert len(weights) == len(dict(weights))
    return found[0][0], dict(weights)


@pytest.mark.parametrize(
    ("experiment", "settings"),
    [
        (planted(own.Capped), "tensor=2 data=2 sequence=true micro_batch=2"),
        (planted(own.Masked), "data=4 zero=2 micro_batch=3"),
        (planted(own.Masked), "tensor=2 recompute=true micro_batch=4"),
        (f"{BERT} {planted(own.Pooling)}", "data=2 micro_batch=3"),
        (planted(own.Plain), "tensor=2"),
        (f"{MIXTURE} {planted(own.Wrapping)}", "data=2 zero=3 micro_batch=3"),
        (f"+model.parts.mlp._target_={own.__name__}.Late", "tensor=2 sequence=true"),
        (planted(own.Plain), "tensor=2 data=2 sequence=true zero=3 micro_batch=3"),
        (planted(own.Plain), "tensor=2 pipeline=2 sequence=true micro_batch=3"),
        (planted(own.Plain), "pipeline=3 micro_batch=4"),
        (planted(own.Plain), "pipeline=2 data=2 zero=1 micro_batch=2"),
        (PARTS, "tensor=2 data=2 sequence=true recompute=true zero=1 micro_batch=3"),
        (MIXTURE, "tensor=2 data=2 zero=3 recompute=true micro_batch=1"),
        (MIXTURE, "tensor=2 pipeline=2 sequence=true micro_batch=3"),
        ("model.freeze=[embeddings.*,blocks.0.*,blocks.1.*]", "pipeline=2 data=2 zero=2 micro_batch=3"),
        ("model.freeze=[blocks.1.*]", "pipeline=3 micro_batch=4"),
        ("model.tied=false model.freeze=[blocks.2.*,norm.*,head.*]", "pipeline=3 micro_batch=4"),
    ],
    ids=lambda text: text.rpartition(".")[2] if "_target_" in text else text,
)
def test_an_own_model_equals_a_plain_loop_in_metrics_and_weights(ranks, tiny, experiment, settings):
    expected = plain_run(tiny, experiment)
    assert_close(engine_run(ranks, tiny, experiment, settings), expected, atol=2e-5, rtol=2e-5)


def test_the_oracle_sees_what_the_models_change(tiny):
    stock, start = (
        plain_run(tiny, "")[0],
        built(resolved(tiny, f"{BERT} {planted(own.Pooling)}")).pooler.weight,
    )
    assert abs(plain_run(tiny, planted(own.Capped))[0]["loss"] - stock["loss"]) > 1e-3
    assert {"auxiliary", "largest_load", "val_largest_load"} <= plain_run(tiny, MIXTURE)[0].keys()
    assert start.requires_grad
    assert not built(resolved(tiny, BERT)).pooler.weight.requires_grad


@pytest.mark.parametrize(
    "change",
    [
        planted(own.Unchanged),
        f"+model.parts.mlp._target_={own.__name__}.UnchangedMLP "
        f"+model.parts.attention._target_={own.__name__}.UnchangedAttention",
    ],
    ids=["subclass", "parts"],
)
def test_a_class_that_changes_nothing_gives_the_stock_run(ranks, tiny, change):
    assert_close(
        engine_run(ranks, tiny, change, "tensor=2"), engine_run(ranks, tiny, "", "tensor=2"), atol=0, rtol=0
    )


def test_weights_that_a_class_sets_are_kept_and_the_rest_are_the_stock_ones(ranks, tiny):
    expected = built(resolved(tiny, "")).state_dict()
    expected["blocks.0.mlp.up.weight"] *= 3
    expected["norm.weight"] *= 0.5
    _, weights = engine_run(ranks, tiny, f"{planted(own.OwnStart)} optim.lr=0", "tensor=2 pipeline=2")
    assert_close(weights, {name: expected[name] for name in weights}, atol=0, rtol=0)


def test_weights_that_a_class_draws_into_shards_are_those_of_one_process(ranks, tiny):
    expected = built(resolved(tiny, planted(own.OwnDraws))).state_dict()
    _, weights = engine_run(ranks, tiny, f"{planted(own.OwnDraws)} optim.lr=0", "tensor=2 pipeline=2")
    assert_close(
        weights, {name: expected[name] for name in expected.keys() - {"head.weight"}}, atol=0, rtol=0
    )


def test_a_loss_that_wraps_the_stock_one_keeps_what_its_parts_add(tiny):
    config = resolved(tiny, f"{MIXTURE} {planted(own.Wrapping)}")
    assert loss_of(built(config), open_data(config)[1].train_batch(0, 2)).auxiliary > 0


def test_a_method_named_loss_that_takes_no_batch_is_not_the_contracts(tiny):
    config = resolved(tiny, planted(own.WithCriterion))
    model, batch = built(config), open_data(config)[1].train_batch(0, 2)
    loss = loss_of(model, batch)
    assert_close(
        loss.total / loss.count, model.loss(model(batch.tokens).flatten(0, 1), batch.targets.flatten())
    )


def test_a_part_draws_alike_on_all_tensor_ranks_beside_attention_dropout(ranks, tiny):
    noisy = f"+model.parts.mlp._target_={own.__name__}.Noisy model.attention_dropout=0.1"
    config = resolved(tiny, f"{noisy} parallel.tensor=2 train.steps=1")
    first, second = ranks(2, lambda _: run_steps(config)[0].model.norm.weight.detach().clone())
    assert first.equal(second)


def test_a_scalar_parameter_resumes_under_zero_with_an_optimizer_that_keeps_scalars(ranks, tiny):
    config = resolved(
        tiny, f"{planted(own.Plain)} optim._target_=torch.optim.NAdam {layout('data=2 zero=1')}"
    )
    _, *halfway = state_of(ranks, config, steps=range(1, 2))
    assert halfway[1]["temperature/mu_product"] == halfway[1]["mix.weight/mu_product"]
    assert_close(
        state_of(ranks, config, *halfway, steps=range(2, 3))[1:],
        state_of(ranks, config, steps=range(1, 3))[1:],
    )


def test_experts_of_one_class_start_from_different_weights(tiny):
    model = built(resolved(tiny, MIXTURE))
    firsts = [
        expert.up.weight[0, 0].item() for block in model.blocks.values() for expert in block.mlp.experts
    ]
    assert len(set(firsts)) == 9


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        (f"{planted(own.Capped)} parallel.pipeline=2", r"cannot cut \S+Capped: it overrides forward"),
        (f"{planted(own.Masked)} parallel.pipeline=2", "it overrides loss"),
        (f"{planted(Irregular, habit='loops')} parallel.pipeline=2", "has no keep_stage"),
        (f"{planted(Irregular, habit='loops')} train.recompute=true", "takes `recompute=`"),
        ("model.freeze=[block.0.*]", r"'block\.0\.\*' matches no parameter"),
        ("model.freeze=[*]", "nothing to train"),
        ("+model.parts.mlp=torch.nn.Identity", r"\+model\.parts\.mlp\._target_="),
        ("+model.parts.ffn._target_=torch.nn.Identity", "there is no part 'ffn'"),
    ],
    ids=range(8),
)
def test_what_cannot_work_is_refused_before_ranks_start(tiny, experiment, message):
    with pytest.raises(ValueError, match=message):
        resolved(tiny, experiment)


@pytest.mark.parametrize(
    ("mistake", "sequence", "message"),
    [
        ("whole_tokens", True, r"blocks\.1\.mlp\.down\.weight.*model\.parts"),
        ("sum_over_slice", True, r"disagree on a batch's size.*parallel\.sequence=false"),
        ("own_heads", False, r"blocks\.1\.attention\.slopes has shape \(3,\) on a tensor rank"),
        ("replaced_data", False, r"`\.data` of blocks\.1\.mlp_norm\.bias"),
        ("unsummed_input", False, r"blocks\.[01]\..*copy_to_group"),
    ],
)
def test_a_model_that_would_be_wrong_on_tensor_ranks_is_refused(ranks, tiny, mistake, sequence, message):
    config = resolved(
        tiny, f"{planted(own.Mistaken, mistake=mistake)} {layout(f'tensor=2 sequence={sequence}')}"
    )

    def on_rank(_):
        with pytest.raises(ValueError, match=message):
            run_steps(config)

    ranks(2, on_rank)


def state_of(ranks, config, weights=None, optimizer_state=None, steps=range(0)):
    """The engine's notes, and its full tensors by kind after `steps`."""

    def on_rank(_):
        from megapos.train.engine.engine import Engine
        from megapos.train.run.feed import training_batches

        from megapos import Grid

        grid = Grid(config.parallel.tensor, config.parallel.pipeline)
        try:
            engine = Engine(config, grid, CPU, weights, optimizer_state)
        except ValueError as error:
            return [str(error)], []
        batches = training_batches(open_data(config)[1], config, grid, CPU, steps)
        for step in zip(steps, batches, strict=True):
            engine.train_step(*step)
        return engine.notes, list(engine.full_tensors())

    found = ranks(config.parallel.ranks, on_rank)
    tensors = [entry for _, theirs in found for entry in theirs]
    return found[0][0], *({n: t for k, n, t in tensors if k == kind} for kind in ("model", "optimizer"))


def test_plain_parameters_resume_on_another_layout(ranks, tiny):
    def config(settings):
        return resolved(tiny, f"{planted(own.Plain)} {MUON} {layout(settings)}")

    _, *halfway = state_of(ranks, config("tensor=2 pipeline=2 sequence=true"), steps=range(1, 3))
    resumed = state_of(ranks, config("data=4 zero=3"), *halfway, steps=range(3, 5))
    assert_close(resumed[1:], state_of(ranks, config("data=1"), steps=range(1, 5))[1:], atol=2e-5, rtol=2e-5)
    assert resumed[1]["temperature"].shape == ()
    assert "has no" in state_of(ranks, resolved(tiny, ""), *halfway)[0][0]


def test_new_parameters_on_top_of_loaded_ones_start_fresh_and_are_listed(ranks, tiny):
    _, source, _ = state_of(ranks, resolved(tiny, "train.seed=5"))
    config = resolved(tiny, f"{planted(own.Extended)} {layout('tensor=2 pipeline=2')}")
    notes, weights, _ = state_of(ranks, config, source)
    fresh = {f"shift.{name}": value for name, value in built(config).shift.state_dict().items()}
    assert_close(weights, source | fresh, atol=0, rtol=0)
    assert [note.partition(": ")[2] for note in notes] == ["shift.weight, shift.bias"]
    assert (
        "none of the weights"
        in state_of(ranks, resolved(tiny, planted(Irregular, habit="loops")), source)[0][0]
    )


def test_muon_takes_the_hidden_matrices_of_any_model_and_a_resumed_run_keeps_its_choice(ranks, tiny):
    def with_momentum(*start, optimizer=MUON):
        config = resolved(tiny, f"{planted(Irregular, habit='loops')} {optimizer}")
        _, *state = state_of(ranks, config, *start, steps=range(1, 2))
        return {name.partition("/")[0] for name in state[1] if name.endswith("/momentum")}, state

    assert with_momentum()[0] == {"unused.weight", *(f"blocks.{index}.0.weight" for index in range(4))}
    assert with_momentum(*with_momentum(optimizer="")[1])[0] == set()


def test_a_profile_labels_the_phases_of_a_step(ranks, tiny):
    config = resolved(tiny, "train.steps=1 parallel.data=2")

    def on_rank(_):
        with torch.profiler.profile(acc_events=True) as profile:
            run_steps(config)
        return {event.name for event in profile.events()}

    assert {"data", "forward", "backward", "reduction", "update"} <= ranks(2, on_rank)[0]
