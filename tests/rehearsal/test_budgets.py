"""What a step may send and hold at full size, and the planner's figures against the tracked ones."""

import pytest
import torch
from megapos.train.engine.footprint import Footprints

from tests.rehearsal.test_layouts import SMALL
from tests.train.runs import layout

BYTES = "data.train=null data.tokenizer=bytes"
GPT_1B3 = f"experiment=gpt_1b3 {BYTES} model.vocab_size=50257"
LLAMA_8B = (
    "model=gpt_modern model.layers=32 model.hidden=4096 model.heads=32 model.kv_heads=8 model.qk_norm=false "
    "model.mlp_hidden=14336 model.vocab_size=128256 model.context=4096"
)
MICRO_BATCHES = 2
EIGHT_DATA_RANKS = layout("tensor=1 data=8 micro_batch=1 recompute=false compile=false")
EIGHT_DATA_RANKS += f" train.global_batch={8 * MICRO_BATCHES}"


def assert_as_planned(rehearsal, stage=0):
    planned = Footprints(rehearsal.config).of(rehearsal.config)[stage]
    assert planned.memory == pytest.approx(rehearsal.record.peak, rel=0.1), rehearsal.record.peak_at
    assert planned.traffic == pytest.approx(rehearsal.record.steps[1].sent, rel=0.1)


def two_steps_of_1b3(rehearse, settings):
    """The second step has the optimizer's state. Returns the rehearsal and the number of parameters."""
    rehearsal = rehearse(f"{GPT_1B3} {EIGHT_DATA_RANKS} {settings} train.steps=2", 8)
    parameters = Footprints(rehearsal.config).parameter_count
    assert parameters == pytest.approx(1.3e9, rel=0.02)
    return rehearsal, parameters


@pytest.mark.parametrize(
    ("zero", "most_sent", "most_held"),
    [(0, 7.01, 18.5), (1, 5.3, 8), (2, 3.5 * MICRO_BATCHES + 1.8, 5), (3, 7.5 * MICRO_BATCHES, 3.3)],
)
def test_bytes_sent_and_held_for_a_parameter_of_1b3(rehearse, zero, most_sent, most_held):
    """The context is short, so that activations take next to nothing."""
    rehearsal, parameters = two_steps_of_1b3(rehearse, f"parallel.zero={zero} model.context=16")
    step = rehearsal.record.steps[1]
    assert step.sent / parameters <= most_sent
    assert rehearsal.record.peak / parameters <= most_held
    assert not step.host_waits
    gradients = [m for m in step.messages if m.dtype == torch.float32 and "reduce" in m.kind]
    assert sum(m.size for m in gradients) >= 4 * parameters
    assert sum(m.sent for m in gradients if m.overlapped) >= 0.8 * sum(m.sent for m in gradients)
    assert_as_planned(rehearsal)


def test_the_planner_knows_the_activations_of_1b3(rehearse):
    assert_as_planned(two_steps_of_1b3(rehearse, "parallel.zero=1")[0])


@pytest.mark.parametrize(
    ("settings", "rank"),
    [
        ("zero=0 tensor=2 pipeline=2 data=2 sequence=true recompute=false", 0),
        ("zero=1 tensor=2 pipeline=2 data=2 sequence=false recompute=false", 4),
        ("zero=2 tensor=1 pipeline=1 data=8 recompute=false", 0),
        ("zero=3 tensor=1 pipeline=1 data=8 recompute=false", 0),
    ],
)
def test_the_planner_knows_the_memory_of_8b(rehearse, settings, rank):
    batch = 4 if "pipeline=2" in settings else 8
    overrides = f"{LLAMA_8B} {layout(f'{settings} micro_batch=1 compile=false')} train.global_batch={batch}"
    rehearsal = rehearse(f"{overrides} train.steps=2", 8, rank)
    assert_as_planned(rehearsal, stage=rank // 4)


@pytest.mark.parametrize(
    ("overrides", "ranks"),
    [
        pytest.param(
            f"experiment=gpt2_124m {BYTES} model.vocab_size=50257 train.steps=19073",
            1,
            marks=pytest.mark.slow,
        ),
        (f"experiment=gpt2_124m {BYTES} model.vocab_size=50257 train.steps=19073", 8),
        pytest.param(f"{LLAMA_8B} train.global_batch=16", 8, marks=pytest.mark.slow),
        (f"{LLAMA_8B} train.global_batch=128", 64),
    ],
    ids=["124M on 1", "124M on 8", "8B on 8", "8B on 64"],
)
def test_the_layout_that_the_planner_picks_steps_and_fits(rehearse, overrides, ranks):
    rehearsal = rehearse(f"{overrides} train.stop_at=1", ranks)
    parallel = rehearsal.config.parallel
    assert parallel.ranks == ranks
    assert rehearsal.record.peak < 0.9 * 80 * 2**30
    assert (
        f"tensor {parallel.tensor} x data {parallel.data} x pipeline {parallel.pipeline}" in rehearsal.output
    )
    assert rehearsal.saved


def test_small_gradients_travel_together_under_sequence_parallelism(rehearse):
    record = rehearse(f"{SMALL} {layout('tensor=2 data=1 sequence=true')}", 2).record
    sums = [m for m in record.steps[2].messages if m.kind == "allreduce" and m.dtype == torch.float32]
    of_vectors = 4 * 64 * (3 * (2 + 2 + 1 + 1) + 2)  # a block has two norms and two biases that are not split
    assert [m.size for m in sums].count(of_vectors) == 1
    assert min(m.size for m in sums) > 4 * 64, "a norm or a bias travels alone"


def test_a_tied_table_crosses_the_pipeline_once_a_step(rehearse):
    record = rehearse(f"{SMALL} model.vocab_size=5000 {layout('tensor=1 data=1 pipeline=2')}", 2).record
    table = 5000 * 64
    (crossing,) = [m for m in record.steps[2].messages if m.size >= 2 * table]
    assert crossing.sent == pytest.approx(4 * table, rel=0.01)
