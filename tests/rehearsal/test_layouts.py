"""The real loop on fake GPUs."""

import pytest


def without_deepspeeds_checks_of_values():
    from deepspeed.runtime.zero import partitioned_param_coordinator, stage3

    partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda *_: None
    stage3.is_invalid_grad_norm = lambda *_: False
    stage3.combine_grad_norm_groups = lambda *_: 0.0


def test_the_rehearsal_sees_that_zero_3_gathers_weights_before_the_update_is_over(rehearse):
    with pytest.raises(AssertionError, match=r"allgatherbase at .* is not ordered after _fused_adamw_"):
        rehearse("parallel.tensor=1 parallel.zero=3", 2, plant=without_deepspeeds_checks_of_values)
