"""Sparse embeddings, and ones that exchange ids, under the engine."""

import pytest

from tests.train.runs import layout
from tests.train.test_engine import STEADY, assert_same_steps, plain_steps, resolved, run_steps, trained


def table(*flags):
    arguments = " ".join(f"+model.args.{flag}" for flag in flags)
    return f"model._target_=tests.train.tables.Table {STEADY} {arguments}"


@pytest.mark.parametrize(
    ("tied", "flags", "settings"),
    [
        ("false", "sparse=true", "tensor=2 data=2 zero=3 micro_batch=3"),
        ("true", "sparse=true", "tensor=2"),
        ("false", "sparse=true replicated_ids=false splits=true", "tensor=2 data=2 zero=1"),
        ("true", "replicated_ids=false splits=true", "tensor=2 micro_batch=4"),
    ],
)
def test_a_table_trains_as_the_default_one_does(ranks, tiny, tied, flags, settings):
    config = resolved(tiny, f"{table(f'tied={tied}', *flags.split())} {layout(settings)}")
    expected = plain_steps(resolved(tiny, table(f"tied={tied}")))
    if tied == "true":
        del expected["weights"]["head.weight"]  # the engine lists a tied weight once
    assert_same_steps(trained(ranks, config), expected)


def test_ids_that_are_said_to_differ_but_are_used_as_replicated_are_refused(ranks, tiny):
    config = resolved(tiny, f"{table('replicated_ids=false')} parallel.tensor=2")

    def on_rank(_):
        with pytest.raises(ValueError, match=r"table\.weight's gradient wrong"):
            run_steps(config)

    ranks(2, on_rank)
