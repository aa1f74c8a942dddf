"""Models with a window, on fake GPUs."""

import pytest

from tests.rehearsal.test_layouts import SMALL

WINDOW = "model.position=rotary model.rotary_scaling=yarn model.rotary_factor=2 model.window=4"


def forbid_any_mask_but_flex_attentions():
    from megapos.models import inputs

    inputs.Band = inputs.extended_attention_mask = None


@pytest.mark.parametrize(
    ("model", "plant"),
    [
        ("model=bert_tiny model.window_pattern=GL", forbid_any_mask_but_flex_attentions),
        ("model.attention_dropout=0.1 model.context=64", None),  # FlexAttention has no dropout
    ],
)
def test_a_window_makes_the_host_wait_for_nothing(rehearse, model, plant):
    settings = f"{SMALL} {WINDOW} {model} model.layers=2 train.global_batch=2 parallel=single"
    second = rehearse(settings, 1, plant=plant).record.steps[2]
    assert second.kernels
    assert not second.host_waits
