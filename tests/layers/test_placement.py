"""`device=` and `dtype=`."""

import pytest
import torch
from torch.nn.utils import skip_init
from torch.testing import assert_close

import megapos
from megapos import VocabParallelEmbedding, VocabParallelHead
from megapos.layers.named_draws import named_draws
from tests.parallel.harness import on_ranks

ARCHITECTURE = megapos.Architecture(vocab_size=7, hidden=8, heads=2, layers=1, qk_norm=True)
LAYERS = {
    "VocabParallelEmbedding": (7, 5, 1),
    "VocabParallelHead": (7, 5, True),
    "ColumnParallelLinear": (5, 7),
    "RowParallelLinear": (5, 7),
    "SinePositionalEmbedding": (7, 5),
    "Attention": (ARCHITECTURE,),
    "MLP": (ARCHITECTURE,),
}


def tensors(layer):
    return [*layer.parameters(), *layer.buffers()]


@pytest.mark.parametrize("name", LAYERS)
@on_ranks(None, 2)
def test_a_layer_is_built_where_and_as_it_is_asked_with_the_same_values(group, name):
    cls, arguments = getattr(megapos, name), LAYERS[name]
    expected = tensors(cls(*arguments, group=group))
    for dtype in (torch.bfloat16, torch.float64):
        torch.manual_seed(0)
        with torch.device("meta"):
            layer = cls(*arguments, group=group, device="cpu", dtype=dtype)
        assert_close(tensors(layer), [tensor.to(dtype) for tensor in expected], atol=0, rtol=0)

    torch.manual_seed(0)
    state = torch.get_rng_state()
    assert all(tensor.is_meta for tensor in tensors(cls(*arguments, group=group, device="meta")))
    blank = skip_init(cls, *arguments, group=group)
    assert torch.equal(torch.get_rng_state(), state)
    for module in blank.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    assert_close(tensors(blank), expected, atol=0, rtol=0)


def test_a_device_does_not_change_weights_that_are_drawn_by_name():
    with named_draws(1):
        expected = megapos.MLP(ARCHITECTURE)
    with named_draws(1):
        assert_close(tensors(megapos.MLP(ARCHITECTURE, device="cpu")), tensors(expected))


def test_a_pretrained_table_is_cast_or_moved_on_request():
    table = torch.randn(7, 4)
    assert_close(VocabParallelEmbedding.from_pretrained(table, dtype=torch.float64).weight, table.double())
    assert VocabParallelEmbedding.from_pretrained(table, device="meta").weight.is_meta


def test_a_tied_head_follows_its_embedding_and_never_wipes_it():
    embedding = VocabParallelEmbedding(7, 4, dtype=torch.float64)
    table = embedding.weight.detach().clone()
    for head in (
        VocabParallelHead(7, 4, True, tied_to=embedding),
        skip_init(VocabParallelHead, 7, 4, True, tied_to=embedding),
    ):
        assert head.weight is embedding.weight
        assert torch.equal(embedding.weight, table)
        assert (head.bias.dtype, head.bias.device.type) == (torch.float64, "cpu")
    with pytest.raises(ValueError, match=r"torch\.float32 on cpu cannot be tied .* torch\.float64"):
        VocabParallelHead(7, 4, tied_to=embedding, dtype=torch.float32)
