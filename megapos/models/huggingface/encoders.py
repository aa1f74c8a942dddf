"""The families that are a `BERT`."""

from dataclasses import replace

from megapos.layers.architecture import Architecture
from megapos.models.huggingface import rotary, windows
from megapos.models.huggingface.family import (
    GELU,
    OFF,
    TANH_GELU,
    ConfigJson,
    Family,
    Translation,
    Values,
    show,
    typed,
)

BERT = Family(
    model_type="bert",
    class_prefix="Bert",
    language_model="ForMaskedLM",
    base_model_prefix="bert",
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
    activations={**GELU, **TANH_GELU, "relu2": "relu2"},
    implied={"kind": "bert", "position": "learned", "norm": "layer", "post_norm": True},
    required={
        "position_embedding_type": ["absolute"],
        "is_decoder": OFF,
        "is_causal": OFF,
        "add_cross_attention": OFF,
        "tie_word_embeddings": [True],
    },
    accepts={"token_types": lambda architecture: architecture.token_types > 0},
    modules={
        "embeddings.tokens": "embeddings.word_embeddings",
        "embeddings.positions": "embeddings.position_embeddings",
        "embeddings.types": "embeddings.token_type_embeddings",
        "embeddings.norm": "embeddings.LayerNorm",
        "pooler": "pooler.dense",
    },
    head_modules={
        "transform.dense": "cls.predictions.transform.dense",
        "transform.norm": "cls.predictions.transform.LayerNorm",
        "head": "cls.predictions",
        "classifier.output": "classifier",
    },
    block="encoder.layer",
    block_modules={
        "attention.qkv": "attention.self.query attention.self.key attention.self.value",
        "attention.output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "mlp.up": "intermediate.dense",
        "mlp.down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    },
    ties={
        "cls.predictions.decoder.weight": "embeddings.tokens.weight",
        "cls.predictions.decoder.bias": "head.bias",
    },
    spellings={"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"},
    optional=("pooler", "transform", "head"),
)

MEGATRON_BERT = replace(  # BERT with pre-norm
    BERT,
    model_type="megatron-bert",
    class_prefix="MegatronBert",
    settings=BERT.settings
    | {
        "vocab_size": ("vocab_size", 29056),
        "num_hidden_layers": ("layers", 24),
        "hidden_size": ("hidden", 1024),
        "num_attention_heads": ("heads", 16),
        "intermediate_size": ("mlp_hidden", 4096),
    },
    implied=BERT.implied | {"post_norm": False},
    modules=BERT.modules | {"norm": "encoder.ln"},
    block_modules=BERT.block_modules | {"attention_norm": "attention.ln", "mlp_norm": "ln"},
)


def _read_position_offset(config: ConfigJson, values: Values) -> Values:
    """RoBERTa's positions start after its padding id. `max_position_embeddings` counts all the rows."""
    padding_id, rows = config.get("pad_token_id", 1), values["max_positions"]
    if type(padding_id) is not int or not 0 <= padding_id < rows - 1:
        raise ValueError(
            f"{show('pad_token_id', padding_id)} must be an id that leaves some of {rows} positions"
        )
    return {"position_offset": padding_id + 1, "max_positions": rows - (padding_id + 1)}


def _write_position_offset(architecture: Architecture) -> ConfigJson:
    offset = architecture.position_offset
    return {"pad_token_id": offset - 1, "max_position_embeddings": offset + architecture.max_positions}


ROBERTA = replace(
    BERT,
    model_type="roberta",
    class_prefix="Roberta",
    base_model_prefix="roberta",
    settings=BERT.settings | {"vocab_size": ("vocab_size", 50265)},
    translations=(
        Translation(("position_offset",), ("pad_token_id",), _read_position_offset, _write_position_offset),
    ),
    activations=GELU,  # its head has GELU whatever the blocks have, and ours follows the blocks
    accepts=BERT.accepts | {"position_offset": lambda architecture: architecture.position_offset > 0},
    head_modules={
        "transform.dense": "lm_head.dense",
        "transform.norm": "lm_head.layer_norm",
        "head": "lm_head",
        "classifier.dense": "classifier.dense",
        "classifier.output": "classifier.out_proj",
    },
    ties={"lm_head.decoder.weight": "embeddings.tokens.weight", "lm_head.decoder.bias": "head.bias"},
)

XLM_ROBERTA = replace(ROBERTA, model_type="xlm-roberta", class_prefix="XLMRoberta", settings=BERT.settings)


def _read_head_bias(config: ConfigJson, values: Values) -> Values:
    has_bias = typed("decoder_bias", config.get("decoder_bias", True), "head_bias")
    if values["bias"] and not has_bias:
        raise ValueError("decoder_bias=false is not supported where all other layers have a bias")
    return {"head_bias": has_bias and not values["bias"]}


def _write_head_bias(architecture: Architecture) -> ConfigJson:
    return {"decoder_bias": architecture.has_head_bias}


def _read_pooling(config: ConfigJson, values: Values) -> Values:
    if (pooling := config.get("classifier_pooling", "cls")) not in ("cls", "mean"):
        raise ValueError(f"{show('classifier_pooling', pooling)} is not supported, only cls or mean")
    return {"mean_pooling": pooling == "mean"}


def _write_pooling(architecture: Architecture) -> ConfigJson:
    return {"classifier_pooling": "mean" if architecture.mean_pooling else "cls"}


MODERNBERT = Family(
    model_type="modernbert",
    class_prefix="ModernBert",
    language_model="ForMaskedLM",
    base_model_prefix="model",
    settings={
        "vocab_size": ("vocab_size", 50368),
        "max_position_embeddings": ("max_positions", 8192),
        "num_hidden_layers": ("layers", 22),
        "hidden_size": ("hidden", 768),
        "num_attention_heads": ("heads", 12),
        "intermediate_size": ("mlp_hidden", 1152),
        "norm_eps": ("norm_eps", 1e-5),
        "tie_word_embeddings": ("tied", True),
        **dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], ("bias", False)),
    },
    rotary=rotary.BY_LAYER,
    translations=(
        windows.MODERNBERT,
        Translation(("head_bias",), ("decoder_bias",), _read_head_bias, _write_head_bias),
        Translation(("mean_pooling",), ("classifier_pooling",), _read_pooling, _write_pooling),
    ),
    training={
        "embedding_dropout": "dropout",
        "mlp_dropout": "dropout",
        "attention_dropout": "attention_dropout",
    },
    activation_key="hidden_activation",
    activations=dict.fromkeys(GELU, "geglu"),
    implied={"kind": "bert", "position": "rotary", "norm": "layer", "embedding_norm": True},
    required={"classifier_activation": list(GELU), "is_causal": OFF},
    modules={
        "embeddings.tokens": "embeddings.tok_embeddings",
        "embeddings.norm": "embeddings.norm",
        "norm": "final_norm",
    },
    head_modules={
        "transform.dense": "head.dense",
        "transform.norm": "head.norm",
        "head": "decoder",
        "pooler": None,
        "classifier.output": "classifier",
    },
    block="layers",
    block_modules={
        "attention_norm": "attn_norm",
        "attention.qkv": "attn.Wqkv",
        "attention.output": "attn.Wo",
        "mlp_norm": "mlp_norm",
        "mlp.up": "mlp.Wi",
        "mlp.down": "mlp.Wo",
    },
    ties={"decoder.weight": "embeddings.tokens.weight"},
    optional=BERT.optional,
)
