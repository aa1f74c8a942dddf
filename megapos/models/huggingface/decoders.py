"""The families that are a `GPT`."""

from dataclasses import replace

from megapos.models.huggingface import rotary, windows
from megapos.models.huggingface.family import GELU, OFF, TANH_GELU, Family

_TIED_HEAD = {"lm_head.weight": "embeddings.tokens.weight"}

GPT2 = Family(
    model_type="gpt2",
    class_prefix="GPT2",
    language_model="LMHeadModel",
    base_model_prefix="transformer",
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
    activations={**TANH_GELU, **GELU, "relu2": "relu2"},
    implied={"kind": "gpt", "position": "learned", "norm": "layer"},
    required={
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": OFF,
        "add_cross_attention": OFF,
        "is_causal": [True],
    },
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    modules={"embeddings.tokens": "wte", "embeddings.positions": "wpe", "norm": "ln_f"},
    head_modules={"head": "lm_head", "classifier.output": "score"},
    block="h",
    block_modules={
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    ties=_TIED_HEAD,
    transposed=True,
)

GPT_NEOX = Family(  # Pythia too
    model_type="gpt_neox",
    class_prefix="GPTNeoX",
    language_model="ForCausalLM",
    base_model_prefix="gpt_neox",
    settings={
        "vocab_size": ("vocab_size", 50432),
        "max_position_embeddings": ("max_positions", 2048),
        "num_hidden_layers": ("layers", 44),
        "hidden_size": ("hidden", 6144),
        "num_attention_heads": ("heads", 64),
        "intermediate_size": ("mlp_hidden", 24576),
        "layer_norm_eps": ("norm_eps", 1e-5),
        "use_parallel_residual": ("parallel_residual", True),
        "tie_word_embeddings": ("tied", False),
    },
    rotary=rotary.PART_OF_HEADS,
    training={"hidden_dropout": "dropout", "attention_dropout": "attention_dropout"},
    activation_key="hidden_act",
    activations={**GELU, **TANH_GELU, "relu2": "relu2"},
    implied={"kind": "gpt", "position": "rotary", "norm": "layer"},
    required={"attention_bias": [True], "is_causal": [True]},
    modules={"embeddings.tokens": "embed_in", "norm": "final_layer_norm"},
    head_modules={"head": "embed_out", "classifier.output": "score"},
    block="layers",
    block_modules={
        "attention_norm": "input_layernorm",
        "attention.qkv": "attention.query_key_value",
        "attention.output": "attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.dense_h_to_4h",
        "mlp.down": "mlp.dense_4h_to_h",
    },
    ties={"embed_out.weight": "embeddings.tokens.weight"},
    spellings={"lm_head.": "embed_out."},
    qkv_by_head=True,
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
    "rms_norm_eps": ("norm_eps", 1e-6),
    "tie_word_embeddings": ("tied", False),
}

LLAMA = Family(
    model_type="llama",
    class_prefix="Llama",
    language_model="ForCausalLM",
    base_model_prefix="model",
    settings=_LLAMA_SETTINGS | {"attention_bias": ("bias", False), "mlp_bias": ("bias", False)},
    rotary=rotary.WHOLE_HEADS,
    training={"attention_dropout": "attention_dropout"},
    activation_key="hidden_act",
    activations={"silu": "swiglu", "swish": "swiglu"},
    implied={"kind": "gpt", "position": "rotary", "norm": "rms"},
    required={"rope_interleaved": OFF, "is_causal": [True]},
    accepts={"heads": lambda architecture: architecture.hidden % architecture.heads == 0},
    modules={"embeddings.tokens": "embed_tokens", "norm": "norm"},
    head_modules={"head": "lm_head", "classifier.output": "score"},
    block="layers",
    block_modules={
        "attention_norm": "input_layernorm",
        "attention.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "attention.output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.gate_proj mlp.up_proj",
        "mlp.down": "mlp.down_proj",
    },
    ties=_TIED_HEAD,
)

MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    class_prefix="Mistral",
    settings=_LLAMA_SETTINGS
    | {
        "max_position_embeddings": ("max_positions", 131072),
        "num_key_value_heads": ("kv_heads", 8),
        "intermediate_size": ("mlp_hidden", 14336),
    },
    implied=LLAMA.implied | {"bias": False},
    translations=(windows.MISTRAL,),
    accepts={"window_pattern": windows.has_one_layer_type},
)

MINISTRAL = replace(  # Mistral with a window in only some layers
    MISTRAL, model_type="ministral", class_prefix="Ministral", translations=(windows.MINISTRAL,), accepts={}
)

_QWEN_SETTINGS = _LLAMA_SETTINGS | {
    "vocab_size": ("vocab_size", 151936),
    "max_position_embeddings": ("max_positions", 32768),
    "num_key_value_heads": ("kv_heads", 32),
    "intermediate_size": ("mlp_hidden", 22016),
}

QWEN2 = replace(  # Llama with a bias on queries, keys and values
    LLAMA,
    model_type="qwen2",
    class_prefix="Qwen2",
    settings=_QWEN_SETTINGS,
    translations=(windows.QWEN,),
    implied=LLAMA.implied | {"bias": False, "qkv_bias": True},
    accepts={},
)

QWEN3 = replace(  # Llama with QK-norm
    QWEN2,
    model_type="qwen3",
    class_prefix="Qwen3",
    settings=_QWEN_SETTINGS | {"head_dim": ("head_dim", 128)},
    implied=LLAMA.implied | {"bias": False, "qk_norm": True},
    required=LLAMA.required | {"attention_bias": OFF},
    block_modules=LLAMA.block_modules
    | {"attention.query_norm": "self_attn.q_norm", "attention.key_norm": "self_attn.k_norm"},
)
