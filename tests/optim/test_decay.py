import pytest
import torch
from torch import nn

from megapos import VocabParallelEmbedding, VocabParallelHead, weight_decay_groups
from tests.parallel.harness import on_ranks


def decayed(module, **options):
    groups, names = (
        weight_decay_groups(module, 0.1, **options),
        {p: name for name, p in module.named_parameters()},
    )
    listed = [names[p] for group in groups for p in group["params"]]
    assert sorted(listed) == sorted(name for p, name in names.items() if p.requires_grad)
    assert all(group["params"] for group in groups)
    return [names[p] for group in groups if group["weight_decay"] for p in group["params"]]


def tied(group=None):
    embedding = VocabParallelEmbedding(3, 2, group=group, init_method=nn.init.ones_)
    return nn.ModuleDict({"embedding": embedding, "head": VocabParallelHead(3, 2, True, tied_to=embedding)})


@on_ranks(None, 4)
def test_a_tied_weight_decays_once_even_where_its_shard_is_a_row_or_empty(group):
    model = tied(group)
    assert decayed(model) == ["embedding.weight"]
    model.head.weight.grad = torch.zeros_like(model.head.weight)
    torch.optim.AdamW(weight_decay_groups(model, 0.1), lr=0.1).step()
    torch.testing.assert_close(model.head.weight, torch.full_like(model.head.weight, 0.99))


def test_only_matrices_decay_whatever_their_names():
    model = nn.ModuleDict(
        {
            "layer": nn.LayerNorm((4, 4)),
            "rms": nn.RMSNorm(4),
            "batch": nn.BatchNorm2d(4),
            "attention": nn.MultiheadAttention(4, 2, add_bias_kv=True),
            "normal_proj": nn.Linear(4, 1),
            "table": type("NormalizedTable", (nn.Embedding,), {})(4, 4),
            "conv": type("WeightNormConv", (nn.Conv1d,), {})(4, 4, 3),
        }
    )
    model.class_token = nn.Parameter(torch.ones(1, 1, 4))
    matrices = ["attention.out_proj", "normal_proj", "table", "conv"]
    assert decayed(model) == ["attention.in_proj_weight", *(f"{name}.weight" for name in matrices)]


def test_a_transformers_model_decays_its_matrices():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = LlamaForCausalLM(
        LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True, mlp_bias=True)
    )
    assert decayed(model) == [name for name, p in model.named_parameters() if p.dim() == 2]


@pytest.mark.parametrize("exclude", [["embed*"], ["head.weight"], "*.weight"])
def test_any_name_of_a_parameter_excludes_it(exclude):
    assert decayed(tied(), exclude=exclude) == []


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match="'embed' matches no parameter"):
        weight_decay_groups(tied(), 0.1, exclude=["head.*", "embed"])


def test_frozen_parameters_are_left_out():
    layer = nn.Linear(2, 2)
    layer.weight.requires_grad_(False)
    assert decayed(layer) == []
    with pytest.raises(ValueError, match="no trainable parameter"):
        weight_decay_groups(layer.requires_grad_(False), 0.1)
