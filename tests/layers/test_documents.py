"""Attention within packed documents on the CPU, against torch's under the whole mask."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import config as dynamo_config
from torch.utils.flop_counter import FlopCounterMode

from megapos.layers.documents import Documents
from tests.threads import one_thread  # noqa: F401

SHORT_ONES = torch.stack(
    [
        torch.arange(12).repeat_interleave(torch.tensor([1, 70, 16, 17, 33, 5, 40, 9, 30, 29, 48, 2])),
        torch.arange(300) // 10 % 7,  # an id that comes back is the same document
    ]
)


def with_gradients(attend, ids):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(len(ids), heads, ids.shape[1], 8, generator=generator) for heads in (4, 2, 2, 4)]
    q, k, v = (x.requires_grad_() for x in inputs[:3])
    output = attend(q, k, v)
    return output, torch.autograd.grad(output, (q, k, v), inputs[3])


def expected(ids, causal):
    mask = ids[:, None, :, None] == ids[:, None, None, :]
    mask = mask.tril() if causal else mask
    return with_gradients(lambda *qkv: F.scaled_dot_product_attention(*qkv, mask, enable_gqa=True), ids)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("ids", [SHORT_ONES, torch.arange(300)[None] // 290], ids=["short", "long"])
def test_it_equals_attention_under_the_whole_mask(ids, causal):
    torch.testing.assert_close(with_gradients(Documents(ids, causal).attend, ids), expected(ids, causal))


def test_the_work_follows_the_documents_and_not_the_row():
    def flops(length):
        q = torch.zeros(1, 1, length, 8, dtype=torch.bfloat16)
        with FlopCounterMode(display=False) as counter:
            Documents(torch.arange(length)[None] // 96, causal=False).attend(q, q, q)
        return counter.get_total_flops()

    assert flops(3072) == 8 * flops(384) == 3072 * 96 * 8 * 4


@dynamo_config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_all_documents_and_lengths():
    attend = torch.compile(
        lambda mask, *qkv: mask.attend(*qkv), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for ids in (SHORT_ONES.clone(), SHORT_ONES[:, :250].clone(), SHORT_ONES[:, :200].clone()):
        found = with_gradients(lambda *qkv, ids=ids: attend(Documents(ids, True), *qkv), ids)
        torch.testing.assert_close(found, expected(ids, True))
