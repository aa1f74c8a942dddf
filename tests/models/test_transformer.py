from unittest import mock

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megapos import Architecture
from megapos.data.batch import Batch
from megapos.layers import attention
from megapos.models.inputs import Inputs
from megapos.models.kinds import stock_class
from tests.parallel.harness import assert_same_grads, randomized

VARIANTS = {
    "gpt": {},
    "modern": {"position": "rotary", "norm": "rms", "activation": "swiglu", "qk_norm": True, "kv_heads": 2},
    "bert": {"kind": "bert", "position": "learned", "post_norm": True, "token_types": 2},
    "roberta": {"kind": "bert", "position": "learned", "position_offset": 2},
    "window": {
        "position": "rotary",
        "rotary_scaling": "yarn",
        "rotary_factor": 2.0,
        "rotary_share": 0.5,
        "window": 2,
        "parallel_residual": True,
    },
    "local-bert": {
        "kind": "bert",
        "position": "rotary",
        "window": 2,
        "window_pattern": "GL",
        "window_position_base": 9.0,
    },
}
variants = pytest.mark.parametrize("variant", VARIANTS)


def build(variant, *, dropout=0.0, **options):
    architecture = Architecture(
        vocab_size=11,
        context=256,
        layers=2,
        hidden=16,
        heads=4,
        head_dim=16,
        dropout=dropout,
        **VARIANTS[variant],
    )
    return stock_class(architecture)(architecture, **options)


@variants
@pytest.mark.parametrize("keep", [[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]])
def test_padding_does_not_change_the_real_tokens_logits(variant, keep):
    model, ids, mask = randomized(build(variant)), torch.randint(11, (1, 5)), torch.tensor([keep])
    assert_close(model(ids, mask)[mask.bool()], model(ids[mask.bool()][None])[0])


@variants
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_sample_of_nothing_but_padding_stays_finite(variant, dtype):
    model, ids = build(variant).to(dtype), torch.randint(11, (2, 4))
    logits = model(ids, torch.tensor([[0, 0, 1, 1], [0, 0, 0, 0]]))
    logits.float().square().mean().backward()
    assert logits.isfinite().all()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@variants
@pytest.mark.parametrize("flex", [False, True])
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@torch.no_grad()
def test_a_packed_document_has_the_logits_of_its_own_run(variant, flex):
    model, ids = randomized(build(variant)), torch.randint(11, (2, 5))
    with (
        mock.patch.object(Inputs, "can_flex", flex),
        mock.patch.object(attention, "_compiled", side_effect=lambda function: function) as kernels,
    ):
        packed = model(ids, document_ids=torch.tensor([[0, 0, 0, 1, 1], [0] * 5]))
    assert {call.args[0] for call in kernels.mock_calls} == (
        {create_block_mask, flex_attention} if flex else set()
    )
    assert_close(packed[:1], torch.cat([model(ids[:1, :3]), model(ids[:1, 3:])], 1))
    assert_close(packed[1:], model(ids[1:]))


@pytest.mark.gpu
@variants
def test_on_cuda_flex_attention_has_the_gradients_of_the_dense_mask(variant):
    fast, dense = randomized(build(variant)).cuda(), build(variant).cuda()
    dense.load_state_dict(fast.state_dict())
    ids, target = torch.randint(11, (2, 2, 200)).cuda()
    documents = (torch.arange(200) // torch.tensor([[70], [150]])).cuda()
    actual = fast(ids, target=target, document_ids=documents)
    with mock.patch.object(Inputs, "can_flex", False):
        expected = dense(ids, target=target, document_ids=documents)
    (actual + expected).backward()
    assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    assert_same_grads(fast, dense, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("variant", ["gpt", "modern", "window"])
@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_a_cache_gives_the_logits_of_one_pass(variant, padded):
    model, ids = randomized(build(variant)), torch.randint(11, (2, 7))
    mask, cache = torch.arange(7) >= torch.tensor([[2 * padded], [0]]), model.new_cache()
    steps = [
        model(ids[:, a:b], mask[:, :b] if padded else None, cache=cache) for a, b in [(0, 3), (3, 4), (4, 7)]
    ]
    assert_close(torch.cat(steps, 1)[mask], model(ids, mask)[mask])


class Devices(TorchDispatchMode):
    """Where tensors are made. CUDA lets a CPU scalar join in, so those do not count."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen |= {t.device.type for t in tree_leaves((args, result)) if torch.is_tensor(t) and t.dim()}
        return result


@variants
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_reads_no_value_and_makes_no_host_tensor(variant, dtype):
    model = build(variant, dropout=0.1).to("meta", dtype)
    ids, selected = torch.zeros(2, 5, dtype=torch.long, device="meta"), torch.arange(3, device="meta")
    with Devices() as devices:
        model.loss(Batch(ids, ids)).total.backward()
        model.loss(Batch(ids, ids, ids, selected)).total.backward()
        model(ids, ids).sum().backward()
    assert devices.seen == {"meta"}
    assert model.head.weight.grad.is_meta
