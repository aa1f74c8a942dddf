"""Whatever a `config.json` says, megapos computes what transformers does or refuses it by name."""

import json
import random

import pytest
import torch

from megapos import load_pretrained
from megapos.models.pretrained import open_source
from tests.models.test_huggingface import CASES, IDS, assert_same_logits, auto_class, edit_config, saved
from tests.mutations import mutate_bytes, mutate_object

THETA = {"rope_theta": 50.0}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8} | THETA
LINEAR = {"rope_type": "linear", "factor": 2.0}
WINDOWED = {"use_sliding_window": True, "sliding_window": 4}

LOADED = [
    ("gpt2", {"num_attention_heads": 3}),
    ("gpt2", {"hidden_size": 24, "n_embd": 768, "num_hidden_layers": 1, "max_position_embeddings": 16}),
    ("gpt2", {"activation_function": "gelu_accurate", "reorder_and_upcast_attn": True}),
    ("gpt2", {"rope_theta": 3.0, "sliding_window": None}),
    ("bert", {"is_causal": False, "hidden_act": "gelu_python", "pruned_heads": {}, "pad_token_id": 3}),
    ("llama", {"rope_theta": 999.0, "pretraining_tp": 2, "partial_rotary_factor": None}),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 1}, "rope_theta": 70}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 1.0} | THETA}),
    ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 1.0} | THETA}),
    ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 1.0} | THETA | LLAMA3}),
    ("llama", {"rope_parameters": {"rope_type": "default", "rms_norm_eps": 5.0} | THETA}),
    ("mistral", {"sliding_window": 16}),
    ("mistral", {"sliding_window": 4, "layer_types": ["full_attention"] * 2}),
    ("qwen3", {"sliding_window": 4}),
    ("qwen3", WINDOWED | {"layer_types": None, "max_window_layers": 2}),
    ("qwen3", WINDOWED | {"sliding_window": 16, "layer_types": ["sliding_attention"] * 2}),
    ("llama3", {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 3}} | THETA),
    ("llama3", {"original_max_position_embeddings": 9}),
    ("llama3", {"rope_scaling": LLAMA3 | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.3}}),
    ("llama3", {"rope_parameters": YARN}),
    ("llama3", {"rope_parameters": YARN | {"factor": None}}),
    ("llama3", {"rope_parameters": YARN | {"beta_fast": 0.5, "beta_slow": 0.1}}),
    ("llama3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("llama3", {"rope_parameters": YARN | {"factor": 1.0, "attention_factor": 1.5}}),
    ("mistral", {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}),
    ("qwen3", WINDOWED | {"layer_types": None, "max_window_layers": 1}),
    ("qwen3", WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}),
    ("gpt_neox", {"use_parallel_residual": False}),
    ("gpt_neox", {"rope_parameters": None}),
    ("gpt_neox", {"rope_parameters": None, "rope_scaling": YARN, "rotary_pct": 0.75}),
    ("modernbert", {"rope_parameters": None, "layer_types": None, "global_attn_every_n_layers": 3}),
    ("modernbert", {"local_attention": 7, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}),
    ("modernbert", {"rope_scaling": LINEAR, "sliding_window": 1}),
]
REFUSED = [
    ("bert", {"is_causal": True}),
    ("megatron-bert", {"is_causal": True}),
    ("gpt2", {"is_causal": None}),
    ("qwen3", {"is_causal": False}),
    ("gpt2", {"pruned_heads": {"0": [1]}}),
    ("gpt2", {"transformers_weights": "other.safetensors"}),
    ("gpt2", {"layer_norm_epsilon": float("inf")}),
    ("gpt2", {"n_embd": 10**12 + 1}),
    ("gpt2", {"num_attention_heads": "6"}),
    ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 1.0}}}),
    ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "truncate": False}}),
    ("llama", {"rope_scaling": {"rope_type": "linear", "factor": "2"}}),
    ("llama", {"rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 2.0}}}),
    ("modernbert", {"rope_parameters": {"full_attention": LINEAR}}),
    ("modernbert", {"is_causal": True}),
]


@pytest.mark.parametrize(("case", "changes"), LOADED)
def test_an_alias_or_a_harmless_setting_gives_transformers_logits(tmp_path, case, changes):
    saved(case, tmp_path)
    edit_config(tmp_path, **changes)
    assert_same_logits(load_pretrained(tmp_path), auto_class(case).from_pretrained(tmp_path))


@pytest.mark.parametrize(("case", "changes"), REFUSED)
def test_a_setting_that_changes_the_mathematics_is_refused_by_name(tmp_path, case, changes):
    saved(case, tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=rf": {next(iter(changes))}\b"):
        open_source(tmp_path)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("adapter_config.json", "{}", "merge_and_unload"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "must be an id or a list of ids"),
        ("generation_config.json", "[" * 100_000, "generation_config.json is not valid JSON"),
        ("model.safetensors.index.json", '{"weight_map": []}', "has no weight_map"),
    ],
    ids=["adapter", "stop id", "nesting", "index"],
)
def test_a_file_beside_the_config_is_refused_by_name(tmp_path, file, text, message):
    saved("gpt2", tmp_path, max_shard_size="20KB")
    (tmp_path / file).write_text(text)
    with pytest.raises(ValueError, match=message):
        open_source(tmp_path)


@pytest.mark.parametrize(
    "case", ["gpt2", "bert", "llama3", "mistral-window", "qwen2", "gpt_neox", "roberta", "modernbert"]
)
def test_a_mutated_config_gives_a_clear_error_or_transformers_logits(tmp_path, case):
    saved(case, tmp_path)
    path, generator, compared = tmp_path / "config.json", random.Random(list(CASES).index(case)), 0
    valid = path.read_bytes()
    for turn in range(40):
        if turn % 3:
            path.write_text(json.dumps(mutate_object(json.loads(valid), generator)))
        else:
            path.write_bytes(mutate_bytes(valid, generator))
        try:
            ours = load_pretrained(tmp_path)
        except ValueError as error:
            assert str(error).startswith(f"cannot load {tmp_path}: ")
            continue
        try:
            theirs = auto_class(case).from_pretrained(tmp_path, dtype=torch.float32)
            expected = theirs(IDS).logits
        except Exception:  # transformers is strict about keys that change no result, such as id2label
            continue
        torch.testing.assert_close(ours(IDS), expected, atol=1e-4, rtol=1e-4, msg=path.read_text())
        compared += 1
    assert compared >= 5
