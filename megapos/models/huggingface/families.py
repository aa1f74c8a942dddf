"""The model types that megapos imports and exports. A new one needs only an entry here."""

from dataclasses import replace
from typing import Any

from megapos.models.huggingface.family import Config, Family

_GELU = dict.fromkeys(["gelu", "gelu_python"], "gelu")
_TANH_GELU = dict.fromkeys(
    ["gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"], "gelu_tanh"
)
_OFF = [False, None]


def _mistral_window(config: Config) -> Any:
    layer_types = config.get("layer_types")
    if isinstance(layer_types, list) and "sliding_attention" not in layer_types:
        return None
    return config.get("sliding_window", 4096)


def _qwen3_window(config: Config) -> Any:
    """Without `layer_types`, the layers from `max_window_layers` on have the window."""
    first, layers = config.get("max_window_layers", 28), config.get("num_hidden_layers", 32)
    beyond_the_last = config.get("layer_types") is None and type(first) is int and first >= layers
    return _mistral_window(config) if config.get("use_sliding_window") and not beyond_the_last else None


GPT2 = Family(
    model_type="gpt2",
    model_class="GPT2LMHeadModel",
    settings={
        "vocab_size": ("vocab_size", 50257),
        "n_positions": ("max_positions", 1024),
        "n_layer": ("layers", 12),
        "n_embd": ("hidden", 768),
        "n_head": ("heads", 12),
        "n_inner": ("mlp_hidden", None),
        "layer_norm_epsilon": ("norm_eps", 1e-5),
        "tie_word_embeddings": ("tied", True),
    },
    training={"embd_pdrop": "dropout", "resid_pdrop": "dropout", "attn_pdrop": "attention_dropout"},
    activation_key="activation_function",
    activations={**_TANH_GELU, **_GELU, "relu2": "relu2"},
    implied={"kind": "gpt", "position": "learned", "norm": "layer"},
    required={
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": _OFF,
        "add_cross_attention": _OFF,
        "is_causal": [True],
    },
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    prefix="transformer.",
    modules={
        "embeddings.tokens": "transformer.wte",
        "embeddings.positions": "transformer.wpe",
        "norm": "transformer.ln_f",
        "head": "lm_head",
    },
    block="transformer.h",
    block_modules={
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    ties={"lm_head.weight": "transformer.wte.weight"},
    transposed=True,
)

BERT = Family(
    model_type="bert",
    model_class="BertForMaskedLM",
    settings={
        "vocab_size": ("vocab_size", 30522),
        "max_position_embeddings": ("max_positions", 512),
        "num_hidden_layers": ("layers", 12),
        "hidden_size": ("hidden", 768),
        "num_attention_heads": ("heads", 12),
        "intermediate_size": ("mlp_hidden", 3072),
        "layer_norm_eps": ("norm_eps", 1e-12),
        "type_vocab_size": ("token_types", 2),
    },
    training={"hidden_dropout_prob": "dropout", "attention_probs_dropout_prob": "attention_dropout"},
    activation_key="hidden_act",
    activations={**_GELU, **_TANH_GELU, "relu2": "relu2"},
    implied={"kind": "bert", "position": "learned", "norm": "layer", "post_norm": True},
    required={
        "position_embedding_type": ["absolute"],
        "is_decoder": _OFF,
        "is_causal": _OFF,
        "add_cross_attention": _OFF,
        "tie_word_embeddings": [True],
    },
    prefix="bert.",
    modules={
        "embeddings.tokens": "bert.embeddings.word_embeddings",
        "embeddings.positions": "bert.embeddings.position_embeddings",
        "embeddings.types": "bert.embeddings.token_type_embeddings",
        "embeddings.norm": "bert.embeddings.LayerNorm",
        "pooler": "bert.pooler.dense",
        "transform.dense": "cls.predictions.transform.dense",
        "transform.norm": "cls.predictions.transform.LayerNorm",
        "head": "cls.predictions",
    },
    block="bert.encoder.layer",
    block_modules={
        "attention.qkv": "attention.self.query attention.self.key attention.self.value",
        "attention.output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "mlp.up": "intermediate.dense",
        "mlp.down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    },
    ties={
        "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
    optional=("pooler", "transform", "head"),
)

MEGATRON_BERT = replace(  # BERT with pre-norm
    BERT,
    model_type="megatron-bert",
    model_class="MegatronBertForMaskedLM",
    settings=BERT.settings
    | {
        "vocab_size": ("vocab_size", 29056),
        "num_hidden_layers": ("layers", 24),
        "hidden_size": ("hidden", 1024),
        "num_attention_heads": ("heads", 16),
        "intermediate_size": ("mlp_hidden", 4096),
    },
    implied=BERT.implied | {"post_norm": False},
    modules=BERT.modules | {"norm": "bert.encoder.ln"},
    block_modules=BERT.block_modules | {"attention_norm": "attention.ln", "mlp_norm": "ln"},
)

_LLAMA_SETTINGS = {
    "vocab_size": ("vocab_size", 32000),
    "max_position_embeddings": ("max_positions", 2048),
    "num_hidden_layers": ("layers", 32),
    "hidden_size": ("hidden", 4096),
    "num_attention_heads": ("heads", 32),
    "num_key_value_heads": ("kv_heads", None),
    "head_dim": ("head_dim", None),
    "intermediate_size": ("mlp_hidden", 11008),
    "rope_theta": ("position_base", 10000.0),
    "rms_norm_eps": ("norm_eps", 1e-6),
    "tie_word_embeddings": ("tied", False),
}

LLAMA = Family(
    model_type="llama",
    model_class="LlamaForCausalLM",
    settings=_LLAMA_SETTINGS | {"attention_bias": ("bias", False), "mlp_bias": ("bias", False)},
    training={"attention_dropout": "attention_dropout"},
    activation_key="hidden_act",
    activations={"silu": "swiglu", "swish": "swiglu"},
    implied={"kind": "gpt", "position": "rotary", "norm": "rms"},
    required={"partial_rotary_factor": [1.0, None], "rope_interleaved": _OFF, "is_causal": [True]},
    prefix="model.",
    modules={"embeddings.tokens": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    block="model.layers",
    block_modules={
        "attention_norm": "input_layernorm",
        "attention.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "attention.output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.gate_proj mlp.up_proj",
        "mlp.down": "mlp.down_proj",
    },
    ties={"lm_head.weight": "model.embed_tokens.weight"},
)

MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    model_class="MistralForCausalLM",
    settings=_LLAMA_SETTINGS
    | {
        "max_position_embeddings": ("max_positions", 131072),
        "num_key_value_heads": ("kv_heads", 8),
        "intermediate_size": ("mlp_hidden", 14336),
    },
    implied=LLAMA.implied | {"bias": False},
    written={"sliding_window": None},
    window=_mistral_window,
)

QWEN3 = replace(  # Llama with QK-norm
    LLAMA,
    model_type="qwen3",
    model_class="Qwen3ForCausalLM",
    settings=_LLAMA_SETTINGS
    | {
        "vocab_size": ("vocab_size", 151936),
        "max_position_embeddings": ("max_positions", 32768),
        "num_key_value_heads": ("kv_heads", 32),
        "head_dim": ("head_dim", 128),
        "intermediate_size": ("mlp_hidden", 22016),
    },
    implied=LLAMA.implied | {"bias": False, "qk_norm": True},
    required=LLAMA.required | {"attention_bias": _OFF},
    window=_qwen3_window,
    block_modules=LLAMA.block_modules
    | {"attention.query_norm": "self_attn.q_norm", "attention.key_norm": "self_attn.k_norm"},
)

FAMILIES = {family.model_type: family for family in (GPT2, BERT, MEGATRON_BERT, LLAMA, MISTRAL, QWEN3)}
"""Export takes the first that can express a model."""
