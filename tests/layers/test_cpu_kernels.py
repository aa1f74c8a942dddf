"""What stands in for torch's slow CPU kernels computes what they do."""

import pytest
import torch
import torch.nn.functional as F

from megapos.layers.block import gelu_tanh
from megapos.layers.kernels import _attend_by_products
from megapos.layers.norm import Norm


def assert_same_function(ours, theirs, *inputs):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    outputs = ours(*inputs), theirs(*inputs)
    upstream = torch.randn_like(outputs[1])
    torch.testing.assert_close(
        *((output, *torch.autograd.grad(output, inputs, upstream)) for output in outputs)
    )


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("mask_shape", [None, "causal", (3, 1, 1, 5), (3, 1, 5, 5)])
def test_attention_by_products_is_sdpa(kv_heads, mask_shape):
    causal, mask = mask_shape == "causal", None
    if isinstance(mask_shape, tuple):
        mask = (torch.rand(mask_shape) < 0.5).index_fill(-1, torch.tensor(2), True)
    assert_same_function(
        lambda q, k, v: _attend_by_products(q, k, v, mask, causal),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True),
        *(torch.randn(3, heads, 5, 6, dtype=torch.float64) for heads in (4, kv_heads, kv_heads)),
    )


def test_a_query_that_sees_nothing_stays_finite_in_bf16():
    q = (30 * torch.randn(1, 1, 3, 4)).bfloat16().requires_grad_()
    _attend_by_products(q, q, q, torch.zeros(1, 1, 3, 3, dtype=torch.bool), False).sum().backward()
    assert q.grad.isfinite().all()


@pytest.mark.parametrize("shape", [(7,), (0, 7), (2, 3, 7)])
def test_rms_norm_is_torchs(shape):
    norm = Norm(7, rms=True, eps=1e-3, bias=False).double()
    torch.nn.init.normal_(norm.weight)
    x = torch.randn(*shape, dtype=torch.float64) + 1
    assert_same_function(
        lambda x, _: norm(x), lambda x, weight: F.rms_norm(x, (7,), weight, 1e-3), x, norm.weight
    )


def test_the_compiled_form_of_openais_gelu_is_torchs():
    x = torch.linspace(-30, 30, 1001, dtype=torch.float64)
    assert_same_function(
        torch.compile(gelu_tanh, backend="eager"), lambda x: F.gelu(x, approximate="tanh"), x
    )
