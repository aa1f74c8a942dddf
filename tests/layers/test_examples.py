import runpy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.parallel.harness import assert_same_grads, on_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


@on_ranks(2)
def test_the_own_loop_learns_as_one_process_does(group):
    train = runpy.run_path(str(EXAMPLES / "own_loop.py"))["train"]
    losses = train(group)
    assert losses == pytest.approx(train(None), abs=1e-5)
    assert losses[-1] < losses[0] / 2


@on_ranks(2)
def test_gpt2_keeps_its_logits_loss_and_gradients_after_the_swap(group):
    example = runpy.run_path(str(EXAMPLES / "swap_gpt2.py"))
    dense, model, ids = example["small_gpt2"](), example["small_gpt2"](), torch.randint(50257, (2, 8))
    example["split_vocabulary"](model, group)
    loss, expected = example["fused_loss"](model, ids), dense(ids, labels=ids)
    assert_close((loss, model(ids).logits), (expected.loss, expected.logits))
    (loss + expected.loss).backward()
    assert_same_grads(model, dense)
