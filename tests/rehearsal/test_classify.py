"""A classifier on fake GPUs, where every micro-batch has another length."""

import pytest

from tests.rehearsal.test_layouts import SMALL
from tests.train.runs import layout


@pytest.mark.parametrize(
    ("model", "settings", "ranks"),
    [
        ("model=bert_tiny model.mean_pooling=true", "tensor=1 data=1", 1),
        ("", "tensor=2 sequence=true data=1 pipeline=2", 4),
    ],
)
def test_a_step_makes_the_host_wait_for_nothing(rehearse, tmp_path, model, settings, ranks):
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"{'a' * n},{n % 3}\n" for n in range(1, 30)))
    data = f"task=classify data.train={tmp_path}/a.csv data.cache_dir={tmp_path}/cache"
    second = rehearse(f"{model} {SMALL} {data} {layout(settings)}", ranks).record.steps[2]
    assert second.kernels
    assert not second.host_waits
