"""A model on a tensor group computes what the same model computes in one process."""

import pytest
import torch

from megapos import GPT, Architecture, full_state_dict, load_full_state_dict, named_shards
from megapos.data.batch import Batch
from megapos.layers.dropout import numbered_samples
from megapos.models.kinds import stock_class

ARCHITECTURES = {
    "gpt": Architecture(vocab_size=37, layers=2, hidden=24, context=7, dropout=0.2),
    "modern": Architecture(
        vocab_size=37, layers=2, hidden=48, heads=12, kv_heads=6, mlp_hidden=31, context=7, position="rotary",
        norm="rms", activation="swiglu", qk_norm=True, bias=False, tied=False, dropout=0.2,
    ),
    "bert": Architecture(
        kind="bert", vocab_size=37, layers=2, hidden=24, context=7, position="learned", post_norm=True,
        token_types=2, dropout=0.2,
    ),
    "parallel": Architecture(
        vocab_size=37, layers=2, hidden=24, context=7, position="rotary", rotary_share=0.5, bias=False,
        qkv_bias=True, parallel_residual=True, window=3, dropout=0.2,
    ),
    "local-bert": Architecture(
        kind="bert", vocab_size=37, layers=2, hidden=24, context=7, position="rotary", activation="geglu",
        embedding_norm=True, bias=False, head_bias=True, window=2, window_pattern="GL", dropout=0.2,
    ),
}  # fmt: skip


def build(architecture, **options):
    return stock_class(architecture)(architecture, **options)


def randomized(model):
    """Zero biases and unit norms would hide a wrong split."""
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def assert_same_as_one_process(group, architecture, compiled=False, **options):
    dense, sharded = randomized(build(architecture)), build(architecture, group=group, **options)
    load_full_state_dict(sharded, full_state_dict(dense))
    for block in sharded.blocks.values() if compiled else ():
        block.compile(fullgraph=True, backend="aot_eager")
    tokens = torch.randint(37, (5, 7))
    batch = Batch(tokens, tokens.roll(1), document_ids=torch.randint(2, (5, 7)).cumsum(1))
    with numbered_samples(1, 3):
        expected = dense.loss(batch).total
    with numbered_samples(1, 3):
        loss = sharded.loss(batch).total
    torch.testing.assert_close(loss, expected)
    expected.backward()
    loss.backward()
    shards = named_shards(sharded)
    for name, parameter in dense.named_parameters():
        if not name.startswith("pooler"):
            grad = sharded.get_parameter(name).grad
            torch.testing.assert_close(grad, shards[name].take(parameter.grad), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(sharded.eval()(tokens), dense.eval()(tokens))


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(("sequence", "recompute"), [(False, False), (True, False), (True, True)])
def test_loss_gradients_and_logits_match_with_dropout_on(ranks, name, size, sequence, recompute):
    options = {"sequence_parallel": sequence, "recompute": recompute}
    ranks(size, lambda group: assert_same_as_one_process(group, ARCHITECTURES[name], **options))


@pytest.mark.parametrize(
    ("name", "sequence"), [pytest.param("gpt", False, marks=pytest.mark.slow), ("modern", True)]
)
def test_blocks_compile_without_graph_breaks(ranks, name, sequence):
    ranks(
        2,
        lambda group: assert_same_as_one_process(
            group, ARCHITECTURES[name], True, sequence_parallel=sequence
        ),
    )


def head_outputs(group, training, seed):
    """What each of this rank's heads gives when all heads have the same weights."""
    model = GPT(Architecture(vocab_size=37, layers=1, hidden=8, heads=4, attention_dropout=0.5), group=group)
    state = full_state_dict(model)
    state["blocks.0.attention.qkv.weight"] = torch.randn(3, 1, 2, 8).expand(3, 4, 2, 8).reshape(24, 8)
    load_full_state_dict(model, state)
    seen = []
    model.blocks["0"].attention.output.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    model.train(training)(torch.arange(30).view(1, 30), seed=seed)
    return [tuple(head.flatten().tolist()) for head in seen[0].split(2, -1)]


def test_attention_dropout_differs_between_heads_and_ranks_and_repeats_for_a_seed(ranks):
    def heads(training, seed):
        return [head for own in ranks(2, head_outputs, training, seed) for head in own]

    assert len(set(heads(False, 1))) == 1
    assert heads(True, 1) == heads(True, 1)
    assert len({*heads(True, 1), *heads(True, 2)}) == 8
