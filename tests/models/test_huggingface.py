"""Import and export, against tiny transformers models in which every tensor is random."""

import copy
import json
import pickle
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from megapos import GPT, Architecture, full_state_dict, load_pretrained
from megapos.data.tokenizer import load_tokenizer
from megapos.models.huggingface import files
from megapos.models.huggingface.families import FAMILIES
from megapos.models.huggingface.writer import export
from megapos.models.kinds import stock_class
from megapos.models.pretrained import open_source

SIZES = {
    "vocab_size": 37,
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 16,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
WIDE = {"intermediate_size": 20}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
GROUPED = {"num_attention_heads": 12, "num_key_value_heads": 6, "head_dim": 4, "rms_norm_eps": 0.1}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 12,
}
LOCAL_AND_GLOBAL = {
    "num_hidden_layers": 3,
    "local_attention": 4,
    "global_attn_every_n_layers": 2,
    "global_rope_theta": 90.0,
    "local_rope_theta": 7.0,
    "cls_token_id": None,
    "sep_token_id": None,
    "norm_eps": 0.1,
}
CASES = {
    "gpt2": ("gpt2", {"layer_norm_epsilon": 0.1}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False, "n_inner": 20, "activation_function": "relu2"}),
    "bert": ("bert", WIDE | {"type_vocab_size": 3, "layer_norm_eps": 0.1}),
    "megatron-bert": ("megatron-bert", WIDE | {"hidden_act": "gelu_new"}),
    "llama": ("llama", WIDE | ROPE | GROUPED),
    "llama-biased": ("llama", WIDE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "mistral": ("mistral", WIDE | GROUPED | {"sliding_window": None}),
    "qwen3": ("qwen3", WIDE | ROPE | GROUPED),
    "llama3": ("llama", WIDE | GROUPED | {"rope_parameters": LLAMA3, "head_dim": 8}),
    "mistral-window": ("mistral", WIDE | GROUPED | {"sliding_window": 3}),
    "qwen2": (
        "qwen2",
        WIDE | GROUPED | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    ),
    "gpt_neox": ("gpt_neox", WIDE | {"hidden_size": 48, "rotary_pct": 0.5, "rotary_emb_base": 50}),
    "roberta": ("roberta", WIDE | {"pad_token_id": 1}),
    "xlm-roberta": ("xlm-roberta", WIDE | {"pad_token_id": 3}),
    "modernbert": ("modernbert", WIDE | LOCAL_AND_GLOBAL),
}

IDS = torch.randint(37, (3, 9), generator=torch.Generator().manual_seed(0))
IDS[0, 2:4] = torch.tensor([1, 3])  # RoBERTa gives its padding id no position, even where no mask hides it
MASK = (torch.arange(9) < torch.tensor([[9], [5], [2]])).long()
REAL = MASK.bool()
TARGET = IDS.flip(1).masked_fill(~REAL, -100)


def randomised(model):
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model.eval()


def auto_class(name):
    return transformers.AutoModelForMaskedLM if "bert" in name else transformers.AutoModelForCausalLM


def saved(case, folder, **options):
    model_type, settings = CASES[case]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | settings))
    model = randomised(auto_class(case).from_config(config))
    model.save_pretrained(folder, **options)
    return model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def assert_same_logits(ours, theirs):
    expected = theirs(IDS, attention_mask=MASK).logits
    torch.testing.assert_close(ours(IDS, MASK)[REAL], expected[REAL], atol=1e-4, rtol=1e-4)


def logits_and_gradients(group, folder, options):
    model = load_pretrained(folder, group=group)
    model(IDS, MASK, target=TARGET, **options).backward()
    logits = model(IDS, MASK, **options).detach()
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return logits, full_state_dict(model)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients_match_transformers(ranks, tmp_path, case, size):
    theirs = saved(case, tmp_path / "in", max_shard_size="5KB")
    assert len(list(tmp_path.glob("in/*.safetensors"))) > 2
    options = {"token_type_ids": IDS % 2} if hasattr(theirs.config, "type_vocab_size") else {}
    for module in theirs.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None  # megapos trains that row as any other
    expected = theirs(IDS, attention_mask=MASK, **options).logits
    F.cross_entropy(expected.flatten(0, 1), TARGET.flatten()).backward()

    logits, gradients = ranks(size, logits_and_gradients, tmp_path / "in", options)[-1]
    torch.testing.assert_close(logits[REAL], expected[REAL], atol=1e-4, rtol=1e-4)
    export(open_source(tmp_path / "in").architecture, gradients, tmp_path / "gradients")
    gradients = load_file(tmp_path / "gradients/model.safetensors")
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path / "expected")
    for name, gradient in load_file(tmp_path / "expected/model.safetensors").items():
        torch.testing.assert_close(gradients[name], gradient, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_a_round_trip_over_three_ranks_changes_no_bit(ranks, tmp_path, case):
    theirs = saved(case, tmp_path / "in")
    state = ranks(3, lambda group: full_state_dict(load_pretrained(tmp_path / "in", group=group)))[0]
    export(open_source(tmp_path / "in").architecture, state, tmp_path / "out")
    again = auto_class(case).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert torch.equal(again(IDS).logits, theirs(IDS).logits)
    assert open_source(tmp_path / "out").architecture == open_source(tmp_path / "in").architecture


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_family_knows_the_names_of_transformers_classes(family):
    config = transformers.AutoConfig.for_model(family.model_type)
    assert auto_class(family.model_type)._model_mapping[type(config)].__name__ == family.model_class
    classifier = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    assert classifier.__name__ == f"{family.class_prefix}ForSequenceClassification"
    assert classifier.base_model_prefix == family.base_model_prefix


def test_each_rank_keeps_only_its_slice_in_the_dtype_asked_for(ranks, tmp_path):
    saved("llama", tmp_path)

    def stored_bytes(group):
        model = load_pretrained(tmp_path, group=group, dtype=torch.bfloat16)
        weights = model.blocks["0"].attention.qkv.weight, model.head.weight
        return [weight.untyped_storage().nbytes() for weight in weights]

    assert ranks(2, stored_bytes) == [[48 * 24 * 2, 19 * 24 * 2], [48 * 24 * 2, 18 * 24 * 2]]


def test_a_loaded_model_is_tied_trainable_and_in_eval_mode(tmp_path):
    saved("gpt2", tmp_path).bfloat16().save_pretrained(tmp_path)
    model = load_pretrained(pickle.loads(pickle.dumps(open_source(tmp_path))), dropout=0.2, recompute=True)
    assert model.head.weight is model.embeddings.tokens.weight
    assert all(p.requires_grad and p.dtype == torch.float32 for p in model.parameters())
    assert (model.training, model.recompute, model.architecture.dropout) == (False, True, 0.2)


@pytest.mark.parametrize("index", [..., slice(40, 80), slice(5, 5), (slice(None), slice(3, 9))])
def test_a_fused_tensor_slices_like_its_parts_stacked(tmp_path, index):
    attention = saved("llama", tmp_path).model.layers[1].self_attn
    full = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
    assert torch.equal(open_source(tmp_path).tensors()["blocks.1.attention.qkv.weight"][index], full[index])


def renamed(old, new):
    return lambda weights: {name.replace(old, new): tensor for name, tensor in weights.items()}


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("gpt2", renamed("transformer.", "")),
        ("gpt2", renamed("transformer.wte", "lm_head")),
        ("gpt2", lambda weights: weights | {"lm_head.weight": weights["transformer.wte.weight"].clone()}),
        ("gpt2", lambda weights: weights | {"transformer.h.0.attn.bias": torch.ones(1, 1, 16, 16)}),
        ("bert", renamed("LayerNorm.weight", "LayerNorm.gamma")),
        ("bert", renamed("LayerNorm.bias", "LayerNorm.beta")),
        ("bert", renamed("cls.predictions.bias", "cls.predictions.decoder.bias")),
        ("llama", renamed("model.", "")),
        ("gpt_neox", renamed("embed_out", "lm_head")),
        ("gpt_neox", lambda weights: weights | {"gpt_neox.layers.0.attention.bias": torch.ones(16, 16)}),
        ("modernbert", renamed("model.", "")),
    ],
)
def test_older_spellings_of_the_weights_load(tmp_path, caplog, case, change):
    theirs = saved(case, tmp_path)
    edit_weights(tmp_path, change)
    assert_same_logits(load_pretrained(tmp_path), theirs)
    assert "does not use" not in caplog.text


def test_a_bert_without_its_head_gets_the_same_fresh_one_on_every_layout(ranks, tmp_path, caplog):
    config = transformers.BertConfig(**SIZES, **WIDE)
    theirs = randomised(transformers.BertForMultipleChoice(config))
    theirs.save_pretrained(tmp_path)
    ours = load_pretrained(tmp_path)
    assert "start untrained: head.bias, transform.dense.weight" in caplog.text
    assert "does not use: classifier.bias, classifier.weight" in caplog.text
    expected = theirs.bert(IDS, attention_mask=MASK).pooler_output
    torch.testing.assert_close(ours.pool(ours.hidden_states(IDS, MASK)), expected)
    assert ours.transform.dense.weight.std().item() == pytest.approx(0.02, rel=0.2)
    assert ours.transform.norm.weight.eq(1).all()
    for state in ranks(2, lambda group: full_state_dict(load_pretrained(tmp_path, group=group))):
        torch.testing.assert_close(state, ours.state_dict(), atol=0, rtol=0)


def test_the_config_of_transformers_4_means_the_same(tmp_path):
    theirs = saved("llama", tmp_path)
    edit_config(tmp_path, rope_parameters=None, rope_scaling=None, rope_theta=50)
    assert_same_logits(load_pretrained(tmp_path), theirs)


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("gpt2", "model_type", "t5"),
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "activation_function", "relu"),
        ("gpt2", "n_head", "6"),
        ("gpt2", "n_layer", None),
        ("gpt2", "tie_word_embeddings", "false"),
        ("gpt2-untied", "tie_word_embeddings", True),
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "is_decoder", True),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 2.0}),
        ("llama", "rope_parameters", {"rope_type": "longrope", "factor": 8.0}),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "hidden_act", "gelu"),
        ("llama", "attention_bias", True),
        ("llama", "quantization_config", {"quant_method": "gptq"}),
        ("llama", "auto_map", {"AutoModelForCausalLM": "modeling.Model"}),
        ("mistral", "sliding_window", 0),
        ("qwen2", "layer_types", ["full_attention", "chunked_attention"]),
        ("gpt_neox", "attention_bias", False),
        ("roberta", "pad_token_id", None),
        ("roberta", "hidden_act", "gelu_new"),
        ("modernbert", "mlp_bias", True),
        ("modernbert", "classifier_activation", "silu"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(tmp_path, case, key, value):
    saved(case, tmp_path)
    edit_config(tmp_path, **{key: value})
    with pytest.raises(ValueError, match=rf": .*\b{key}\b"):
        open_source(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_config(folder, n_layer=3), "lack transformer.h.2.ln_1.weight"),
        (lambda folder: edit_config(folder, vocab_size=40), r"wte.weight has shape \(37, 24\).*\(40, 24\)"),
        (lambda folder: edit_config(folder, tie_word_embeddings=False), "lack lm_head.weight"),
        (lambda folder: edit_weights(folder, lambda w: {k: v.char() for k, v in w.items()}), "quantized"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "model.safetensors is damaged"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "no pickle"),
    ],
)
def test_a_damaged_folder_fails_as_it_is_opened(tmp_path, damage, message):
    saved("gpt2", tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match=message):
        open_source(tmp_path)


def test_a_missing_shard_is_named(tmp_path):
    saved("gpt2", tmp_path, max_shard_size="20KB")
    shard = min(tmp_path.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(ValueError, match=shard.name):
        open_source(tmp_path)


TINY = Architecture(vocab_size=37, layers=2, hidden=24, context=16)
MODERN = {"position": "rotary", "norm": "rms", "activation": "swiglu", "bias": False}
MODERN_BERT = {"kind": "bert", "position": "rotary", "activation": "geglu", "embedding_norm": True}


@pytest.mark.parametrize(
    ("settings", "model_type"),
    [
        ({}, "gpt2"),
        ({"sinusoid_amplitude": 1.0, "position_base": 30.0, "activation": "gelu_tanh"}, "gpt2"),
        (MODERN | {"kv_heads": 2, "position_base": 30.0}, "llama"),
        (MODERN | {"heads": 5, "head_dim": 4}, "mistral"),
        (MODERN | {"qk_norm": True, "tied": False}, "qwen3"),
        ({"kind": "bert", "token_types": 2, "post_norm": True}, "bert"),
        ({"kind": "bert", "token_types": 1}, "megatron-bert"),
        (MODERN | {"rotary_scaling": "yarn", "rotary_factor": 2.0, "rotary_amplitude": 1.3}, "llama"),
        (MODERN | {"rotary_scaling": "llama3", "rotary_original_positions": 8}, "llama"),
        (MODERN | {"window": 3}, "mistral"),
        (MODERN | {"window": 3, "window_pattern": "LG"}, "ministral"),
        (MODERN | {"window": 3, "window_pattern": "LG", "qk_norm": True}, "qwen3"),
        (MODERN | {"qkv_bias": True}, "qwen2"),
        ({"position": "rotary"}, "gpt_neox"),
        (
            {"position": "rotary", "rotary_share": 0.5, "rotary_scaling": "linear", "rotary_factor": 2},
            "gpt_neox",
        ),
        (
            {
                "kind": "bert",
                "token_types": 1,
                "post_norm": True,
                "position": "learned",
                "position_offset": 2,
            },
            "roberta",
        ),
        (MODERN_BERT | {"tied": False}, "modernbert"),
        (MODERN_BERT | {"bias": False, "window": 2, "window_pattern": "LG"}, "modernbert"),
        (MODERN_BERT | {"window": 3, "rotary_scaling": "yarn", "rotary_factor": 2.0}, "modernbert"),
    ],
)
def test_our_own_models_export_to_their_counterpart(tmp_path, settings, model_type):
    architecture = replace(TINY, **settings)
    ours = randomised(stock_class(architecture)(architecture))
    export(architecture, full_state_dict(ours), tmp_path)
    theirs, report = auto_class(model_type).from_pretrained(tmp_path, output_loading_info=True)
    assert (theirs.config.model_type, list(report["missing_keys"])) == (model_type, [])
    assert_same_logits(ours, theirs)
    assert_same_logits(load_pretrained(tmp_path), theirs)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"parallel_residual": True}, "parallel_residual=true"),
        ({"window": 4}, "window=4"),
        (MODERN | {"rotary_share": 0.5}, "rotary_share=0.5"),
        ({"norm": "rms"}, "norm=rms"),
        ({"post_norm": True}, "post_norm=true"),
        ({"qk_norm": True}, "qk_norm=true"),
        ({"kv_heads": 2}, "kv_heads=2"),
        ({"head_dim": 8}, "head_dim=8"),
        ({"bias": False}, "bias=false"),
        ({"token_types": 2}, "token_types=2"),
        (MODERN | {"activation": "relu2"}, "activation=relu2"),
        ({"kind": "bert"}, "token_types=0"),
        ({"kind": "bert", "token_types": 2, "tied": False}, "tied=false"),
    ],
)
def test_an_architecture_without_a_counterpart_is_refused_by_name(tmp_path, settings, named):
    with pytest.raises(ValueError, match=f"cannot express model.{named};"):
        export(replace(TINY, **settings), {}, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_export_never_overwrites(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(ValueError, match="never overwrites"):
            export(TINY, GPT(TINY).state_dict(), target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_failed_export_leaves_nothing(tmp_path, monkeypatch):
    def disk_full(*_):
        raise OSError("no space left")

    monkeypatch.setattr(files, "save_file", disk_full)
    with pytest.raises(OSError, match="no space left"):
        export(TINY, GPT(TINY).state_dict(), tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_export_keeps_the_tokenizer_and_takes_a_dtype(tmp_path):
    architecture = replace(TINY, vocab_size=258)
    export(
        architecture,
        GPT(architecture).state_dict(),
        tmp_path,
        tokenizer=load_tokenizer("bytes"),
        dtype=torch.bfloat16,
    )
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(tmp_path),
        auto_class("gpt2").from_pretrained(tmp_path),
    )
    assert tokenizer("né 東京").input_ids == list("né 東京".encode())
    assert (tokenizer.eos_token_id, model.config.eos_token_id, model.dtype) == (256, 256, torch.bfloat16)
    assert open_source(tmp_path).tokenizer == str(tmp_path)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
