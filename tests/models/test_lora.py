"""Adapters in a user's own loop, against torch's own layers with the update written out."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

from megapos import (
    GPT,
    Architecture,
    add_lora,
    full_state_dict,
    load_full_state_dict,
    merge_lora,
    named_shards,
)

SIZES = {
    "vocab_size": 37,
    "layers": 2,
    "hidden": 24,
    "heads": 4,
    "kv_heads": 2,
    "context": 8,
    "mlp_hidden": 21,
}
ARCHITECTURE = Architecture(**SIZES, activation="swiglu", position="rotary")
IDS = torch.randint(37, (3, 7), generator=torch.Generator().manual_seed(0))


def with_random_adapters(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.3)
    return model


def weights_by_hand(tensors, scale):
    """`W + scale * B A`, in a way that autograd follows."""
    weights = {name: tensor for name, tensor in tensors.items() if ".lora." not in name}
    for name in (name for name in tensors if ".lora.a_" in name):
        layer, _, first = name.partition(".lora.a_")
        change = scale * tensors[f"{layer}.lora.b_{first}"] @ tensors[name]
        rows_after = len(weights[f"{layer}.weight"]) - int(first) - len(change)
        weights[f"{layer}.weight"] = weights[f"{layer}.weight"] + nn.functional.pad(
            change, (0, 0, int(first), rows_after)
        )
    return weights


@pytest.mark.parametrize(
    ("targets", "sequence_parallel"), [((), True), (("q_proj", "v_proj", "down"), False)]
)
def test_sharded_adapters_give_the_loss_and_gradients_of_the_summed_weights(
    ranks, targets, sequence_parallel
):
    def check(group):
        torch.manual_seed(0)
        whole = with_random_adapters(add_lora(GPT(ARCHITECTURE), 3, 12, targets))
        plain, tensors = GPT(ARCHITECTURE), dict(whole.named_parameters())
        expected = functional_call(plain, weights_by_hand(tensors, 4), IDS, {"target": IDS})
        expected.backward()

        model = add_lora(GPT(ARCHITECTURE, group=group, sequence_parallel=sequence_parallel), 3, 12, targets)
        load_full_state_dict(model, full_state_dict(whole))
        loss = model(IDS, target=IDS)
        loss.backward()
        assert_close(loss, expected)
        shards = named_shards(model)
        for name, parameter in model.named_parameters():
            assert parameter.requires_grad == (".lora." in name)
            assert_close(parameter.grad, shards[name].take(tensors[name].grad) if ".lora." in name else None)
        assert_close(merge_lora(model)(IDS, target=IDS), expected)
        assert model.state_dict().keys() == GPT(ARCHITECTURE, group=group).state_dict().keys()

    ranks(2, check)


def test_torchs_linear_layers_are_adapted_and_merged_too():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(37, 6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 37))
    model = add_lora(copy.deepcopy(plain), 2)
    assert [name for name, p in model.named_parameters() if p.requires_grad] == ["1.lora.a_0", "1.lora.b_0"]
    assert_close(model(IDS), plain(IDS))
    expected = functional_call(
        plain, weights_by_hand(dict(with_random_adapters(model).named_parameters()), 2), IDS
    )
    assert_close(model(IDS), expected)
    assert_close(merge_lora(model)(IDS), expected)


def test_a_target_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match=r"'qproj' matches no linear layer.*blocks\.0\.attention\.qkv"):
        add_lora(GPT(ARCHITECTURE), targets=["qproj"])
