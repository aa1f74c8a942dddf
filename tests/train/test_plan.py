"""What the planner picks and what `megapos plan` prints. tests/rehearsal checks its bytes."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from megapos.train import cli
from megapos.train.engine.footprint import Footprints
from megapos.train.run.capacity import resolve_to_fit
from megapos.train.run.planner import Planner
from megapos.train.run.resolve import resolve
from megapos.train.settings import hardware
from megapos.train.settings.compose import compose

from megapos import GPT
from tests.commands import own_models

GIB = 2**30
GPT2_SIZED = "data.train=null data.tokenizer=bytes model.vocab_size=50257"
LLAMA_8B = (
    "model=gpt_modern model.layers=32 model.hidden=4096 model.heads=32 model.kv_heads=8 model.context=4096 "
    "model.qk_norm=false model.mlp_hidden=14336 model.vocab_size=128256 train.global_batch=128"
)
LLAMA_70B = (
    "model=gpt_modern model.layers=80 model.hidden=8192 model.heads=64 model.kv_heads=8 model.context=4096 "
    "model.activation=swiglu model.mlp_hidden=28672 model.vocab_size=32000 train.global_batch=1024"
)


@pytest.fixture
def on_gpus(monkeypatch):
    """Resolves overrides on a machine with that many GPUs, or as that many ranks of an outside launcher."""

    def resolved(gpus, overrides="", launched=0, gib=80):
        properties = SimpleNamespace(total_memory=gib * GIB, major=9, minor=0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        return resolve(compose(["train.precision=bf16", *overrides.split()]), launched=launched)

    return resolved


def memory(config):
    return max(stage.memory for stage in Footprints(config).of(config))


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        (0, "", ("cpu", 2, 1, 1)),
        (1, "", ("cuda", 1, 1, 1)),
        (3, "", ("cuda", 1, 3, 1)),
        (8, f"experiment=gpt2_124m {GPT2_SIZED}", ("cuda", 1, 8, 1)),
        (8, "parallel.tensor=2", ("cuda", 2, 4, 1)),
        (8, "parallel.pipeline=2 parallel.tensor=1", ("cuda", 1, 4, 2)),
        (8, "parallel=single", ("cuda", 1, 1, 1)),
        (8, "train.device=cpu", ("cpu", 2, 1, 1)),
    ],
)
def test_the_default_layout_fits_the_machine(on_gpus, gpus, overrides, expected):
    config = on_gpus(gpus, overrides)
    assert (
        config.train.device,
        config.parallel.tensor,
        config.parallel.data,
        config.parallel.pipeline,
    ) == expected


@pytest.mark.parametrize("ranks", [1, 8, 16])
@pytest.mark.parametrize("name", ["gpt2_124m", "gpt_1b3", "bert_base"])
def test_every_gpu_recipe_gets_a_layout_that_fits(on_gpus, name, ranks):
    config = on_gpus(8, f"experiment={name} {GPT2_SIZED}", launched=ranks)
    assert config.parallel.ranks == ranks
    assert config.micro_batches * config.train.micro_batch * config.parallel.data == config.train.global_batch
    assert memory(config) < 0.9 * 80 * GIB


@pytest.mark.parametrize("name", ["layouts", "speedrun", "speedrun_adamw"])
def test_a_cpu_recipe_ignores_the_gpus(on_gpus, name):
    assert on_gpus(8, f"experiment={name}") == on_gpus(0, f"experiment={name}")


def test_less_memory_gets_a_leaner_plan_and_then_a_refusal(on_gpus):
    roomy, tight = (on_gpus(8, f"{LLAMA_8B} parallel.zero=3", gib=gib) for gib in (80, 32))
    assert memory(tight) < 0.9 * 32 * GIB < memory(roomy) < 0.9 * 80 * GIB
    with pytest.raises(ValueError, match=r"needs \d+\.\d GiB on each of 8 GPUs, which have 8\.0"):
        on_gpus(8, LLAMA_8B, gib=8)


def test_a_batch_that_the_ranks_cannot_share_is_named(on_gpus):
    with pytest.raises(ValueError, match=r"no layout has 7 ranks.*train\.global_batch=24"):
        on_gpus(8, "", launched=7)


def test_the_plan_fits_80_columns_and_its_choice_can_be_pasted(capsys, on_gpus):
    cli.main(["plan", *LLAMA_70B.split(), "--gpus", "1024", "--memory", "80"])
    output = capsys.readouterr().out
    assert max(map(len, output.splitlines())) <= 80
    assert all(text in output for text in ("68,976,668,672 parameters", "tokens/s", "GiB", " run"))
    pasted = output.partition("As overrides:")[2].replace("\\", "")
    config = on_gpus(8, f"{LLAMA_70B} {pasted}", launched=1024)
    assert config == on_gpus(8, LLAMA_70B, launched=1024)
    assert 16 * 69e9 / 1024 < memory(config) < 80 * GIB


@pytest.mark.parametrize(
    ("gpus", "message"),
    [("2", r"needs at least \S+ GiB of memory, and the 2 GPUs have 160"), ("12", "no layout fits")],
)
def test_it_says_when_nothing_fits(gpus, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(["plan", *LLAMA_70B.split(), "--gpus", gpus])


OWN = own_models.__name__
BIGRAM = f"model._target_={OWN}.Bigram +model.args.width=1000"
CONVOLUTION = f"+model.parts.mlp._target_={OWN}.Convolution +model.parts.mlp.args.window=5"


def plan(capsys, overrides):
    cli.main(["plan", *overrides.split()])
    return " ".join(capsys.readouterr().out.split())


def test_the_plan_counts_the_real_parameters_and_says_what_stands_in(capsys, on_gpus):
    output = plan(capsys, BIGRAM)
    assert output.startswith(f"{258 * 1000 + 1000 * 258 + 258:,} parameters")
    assert "activations and times of a plain GPT stand in" in output
    model = GPT(on_gpus(0).model, parts={"mlp": partial(own_models.Convolution, window=5)})
    output = plan(capsys, f"{CONVOLUTION} model.freeze=[embeddings.*]")
    assert output.startswith(f"{sum(p.numel() for p in model.parameters()):,} parameters")
    assert f"{258 * 96:,} of the parameters are frozen" in output
    for preset in ("gpt_tiny", "gpt_modern", "bert_base"):
        assert "stand in" not in plan(capsys, f"model={preset} model.layers=1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{BIGRAM} model.freeze=[embeddings.*]", "matches no parameter"),
        (f"{BIGRAM} +model.args.depth=2", "Bigram does not take model.args.*'depth'"),
        (BIGRAM.split()[0], r"add \+model\.args\.width=VALUE"),
        (CONVOLUTION.replace("mlp", "ffn"), "there is no part 'ffn'"),
        (f"model._target_={OWN}.Negated parallel.pipeline=2", "a pipeline cannot cut"),
    ],
    ids=["pattern", "unknown argument", "missing argument", "part", "layout"],
)
def test_a_mistake_is_refused_and_not_planned_by_the_stock_model(capsys, overrides, message):
    with pytest.raises(SystemExit, match=message):
        plan(capsys, overrides)


def test_each_pipeline_stage_has_the_bytes_of_its_own_blocks(on_gpus):
    layout = "parallel.tensor=1 parallel.data=1 parallel.pipeline=2 train.precision=fp32 model.layers=2"
    configs = on_gpus(2, layout), on_gpus(2, f"{layout} model.freeze=[blocks.1.*]")
    trained, frozen = (Footprints(config).of(config) for config in configs)
    block = sum(p.numel() for p in GPT(configs[0].model).blocks["1"].parameters())
    assert [whole.optimizer - part.optimizer for whole, part in zip(trained, frozen, strict=True)] == [
        0,
        8 * block,
    ]
    assert [stage.weights for stage in trained] == [stage.weights for stage in frozen]


EVERYTHING = {"tensor", "sequence", "pipeline", "zero 3", "recompute"}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (f"model._target_={OWN}.Unchanged", EVERYTHING),
        (f"model._target_={OWN}.OwnInit", {"pipeline", "zero 3"}),  # it takes no `recompute=`
        (f"model._target_={OWN}.Negated", set()),
        (f"model._target_={OWN}.SecondHalf", set()),
        (CONVOLUTION, set()),
        (BIGRAM, set()),
        (f"{CONVOLUTION} parallel.pipeline=2", {"pipeline"}),
    ],
)
def test_a_model_is_offered_only_what_its_code_is_known_to_suit(on_gpus, overrides, expected):
    config = on_gpus(4, overrides)
    on_cpu = on_gpus(0, overrides)
    assert on_cpu.parallel.tensor == (2 if "tensor" in expected else 1)
    config.parallel, config.train.recompute = compose(overrides.split()).parallel, None
    offered = set()
    for one in Planner(config, 80 * GIB).ranked(4):
        parallel = one.config.parallel
        used = {
            "tensor": parallel.tensor > 1,
            "sequence": parallel.sequence,
            "pipeline": parallel.pipeline > 1,
            "zero 3": parallel.zero == 3,
            "recompute": one.config.train.recompute,
        }
        offered |= {name for name, is_used in used.items() if is_used}
    assert offered == expected


def test_a_forward_of_ones_own_is_planned_with_room_for_all_the_logits(on_gpus):
    recipe = f"experiment=gpt2_124m {GPT2_SIZED} parallel=single train.micro_batch=8 train.recompute=false"
    stock, own = on_gpus(1, recipe), on_gpus(1, f"{recipe} model._target_={OWN}.Negated")
    assert memory(own) - memory(stock) > 8 * 1024 * 50257 * (2 + 4)


def test_a_constructor_that_needs_real_values_is_planned_by_the_stock_model(capsys, on_gpus):
    overrides = f"model._target_={OWN}.NeedsValues"
    assert "could not be built on the meta device" in plan(capsys, overrides)
    assert on_gpus(4, overrides).parallel.data == 4
    assert resolve_to_fit(on_gpus(0, overrides)).parallel.ranks == 1


def test_the_capacity_check_goes_by_the_real_parameters(on_gpus, monkeypatch):
    monkeypatch.setattr(hardware, "host_memory", lambda: 2 * GIB)
    with pytest.raises(ValueError, match="most is for weights, optimizer"):
        resolve_to_fit(on_gpus(0, f"{BIGRAM} ++model.args.width=1000000"))
    wide = "model.hidden=2400 parallel=single train.micro_batch=1"
    with pytest.raises(ValueError, match="most is for weights, optimizer"):
        resolve_to_fit(on_gpus(0, wide))
    assert resolve_to_fit(on_gpus(0, f"{wide} model.freeze=[blocks.*]")).parallel.ranks == 1
