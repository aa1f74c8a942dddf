"""A window gives the result of its dense mask, for work that grows only as the length does."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from megapos.train.settings.costs import keys_seen
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megapos import GPT, Architecture, Attention, load_pretrained
from megapos.layers import attention
from megapos.layers.band import Band
from megapos.models.inputs import Inputs
from tests.models.test_huggingface import edit_config, saved
from tests.parallel.harness import randomized

LENGTH = 150
INDEX = torch.arange(LENGTH)
PADDING = (torch.tensor([[0], [37], [0]]) <= INDEX) & (torch.tensor([[LENGTH], [LENGTH], [64]]) > INDEX)
DOCUMENTS = INDEX // torch.tensor([[LENGTH], [32], [7]])


def sequences_of(kind, window, real, documents, cached=0):
    architecture = Architecture(kind=kind, vocab_size=9, context=LENGTH).completed()
    ids = torch.zeros(3, LENGTH - cached, dtype=torch.long)
    return Inputs(architecture, ids, real, documents, cached, training=False).sequences(window, None)


def dense_attention(q, k, v, kind, window, real, documents):
    distance = INDEX[:, None] - INDEX
    visible = (distance.abs() < window) & ((distance >= 0) | (kind == "bert"))
    if real is not None:
        visible = visible & real[:, None, None]
    if documents is not None:
        visible = visible & (documents[:, None, :, None] == documents[:, None, None])
    return F.scaled_dot_product_attention(q, k, v, visible[..., -q.shape[2] :, :], enable_gqa=True)


def random_heads(cached=0):
    sizes = [(4, LENGTH - cached), (2, LENGTH), (2, LENGTH)]
    return [torch.randn(3, heads, length, 16, requires_grad=True) for heads, length in sizes]


@pytest.mark.parametrize(("kind", "cached"), [("bert", 0), ("gpt", 0), ("gpt", 3), ("gpt", 50), ("gpt", 149)])
@pytest.mark.parametrize("window", [1, 5, 33, 100])
@pytest.mark.parametrize(("real", "documents"), [(None, None), (PADDING, None), (PADDING, DOCUMENTS)])
def test_outputs_and_gradients_are_those_of_the_dense_mask(kind, cached, window, real, documents):
    heads, sequences = random_heads(cached), sequences_of(kind, window, real, documents, cached)
    assert isinstance(sequences.mask, Band) or window == 100 or cached == 149
    actual, expected = sequences.attend(*heads), dense_attention(*heads, kind, window, real, documents)
    assert_close(actual, expected)
    weights = torch.randn_like(expected)
    assert_close(torch.autograd.grad(actual, heads, weights), torch.autograd.grad(expected, heads, weights))


def test_in_bf16_the_result_differs_by_rounding():
    heads = random_heads()
    actual = sequences_of("bert", 5, None, DOCUMENTS).attend(*(x.bfloat16() for x in heads))
    assert_close(actual.float(), dense_attention(*heads, "bert", 5, None, DOCUMENTS), atol=0.05, rtol=0.02)


@pytest.mark.parametrize("kind", ["gpt", "bert"])
@pytest.mark.parametrize(("real", "documents"), [(None, None), (PADDING, DOCUMENTS)])
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@torch.no_grad()
def test_flex_attention_visits_only_the_blocks_that_the_window_touches(kind, real, documents):
    heads = [x.detach() for x in random_heads()]
    with (
        mock.patch.object(Inputs, "can_flex", True),
        mock.patch.object(attention, "_compiled", side_effect=lambda function: function),
    ):
        actual = sequences_of(kind, 5, real, documents).attend(*heads)
        visited = attention.block_mask(torch.zeros(1, 512), kind == "gpt", 5).to_dense()[0, 0]
    assert_close(actual, dense_attention(*heads, kind, 5, real, documents))
    assert torch.equal(visited.bool(), torch.ones(4, 4).triu(-1).tril(0 if kind == "gpt" else 1).bool())


@pytest.mark.parametrize("kind", ["gpt", "bert"])
def test_the_count_of_operations_follows_the_keys_that_are_seen(kind):
    architecture = Architecture(kind=kind, vocab_size=9, context=LENGTH, window=100, window_pattern="GL")
    distance = INDEX[:, None] - INDEX
    for layer, window in enumerate([LENGTH, 100]):
        visible = (distance.abs() < window) & ((distance >= 0) | (kind == "bert"))
        assert keys_seen(architecture, layer) == pytest.approx(visible.sum().item() / LENGTH, abs=1)


class Elements(TorchDispatchMode):
    """Counts those of every result, in all and in the largest."""

    total = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.total, self.largest = self.total + tensor.numel(), max(self.largest, tensor.numel())
        return result


def test_twice_the_length_takes_twice_the_work_and_no_square_tensor():
    model, totals = GPT(Architecture(vocab_size=9, context=2048, layers=1, hidden=8, heads=1, window=8)), []
    for length in (1024, 2048):
        ids = torch.ones(1, length, dtype=torch.long)
        with Elements() as elements:
            model(ids, ids, document_ids=ids, target=ids).backward()
        assert elements.largest < 64 * length
        totals.append(elements.total)
    assert totals[1] <= 2 * totals[0]


@pytest.mark.parametrize("case", ["mistral-window", "modernbert"])
@torch.no_grad()
def test_a_long_input_has_transformers_logits(tmp_path, case):
    theirs, ids = saved(case, tmp_path), torch.randint(37, (2, LENGTH))
    edit_config(tmp_path, max_position_embeddings=LENGTH)
    assert_close(load_pretrained(tmp_path)(ids), theirs(ids).logits, atol=1e-4, rtol=1e-4)


def test_a_part_gets_the_window_and_the_base_of_its_layer(tmp_path):
    theirs, ids = saved("modernbert", tmp_path), torch.randint(37, (2, 16))
    ours = load_pretrained(tmp_path, parts={"attention": Attention})
    assert_close(ours(ids), theirs(ids).logits, atol=1e-4, rtol=1e-4)


def test_a_banded_block_compiles_without_graph_breaks():
    model = randomized(GPT(Architecture(vocab_size=9, context=70, layers=1, hidden=8, heads=2, window=4)))
    ids = torch.randint(9, (2, 70))
    expected = model(ids)
    model.blocks["0"].compile(fullgraph=True, backend="aot_eager")
    assert_close(model(ids), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"window": 4, "window_pattern": "LS"}, "must be made of L"),
        ({"window_pattern": "GL"}, "need a model.window"),
        ({"window": 4, "window_position_base": 9.0}, "needs model.position=rotary"),
        ({"position": "rotary", "rotary_factor": 2.0}, "needs model.rotary_scaling=linear or llama3 or yarn"),
        ({"position": "rotary", "rotary_scaling": "yarn"}, "needs model.rotary_factor"),
        ({"position": "rotary", "rotary_share": 0.2}, "even number of a head's 16 columns"),
        ({"qkv_bias": True}, "needs model.bias=false"),
        ({"parallel_residual": True, "post_norm": True}, "needs model.post_norm=false"),
    ],
)
def test_a_setting_that_would_have_no_meaning_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Architecture(vocab_size=9, **settings).completed()
