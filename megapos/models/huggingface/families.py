"""The model types that megapos imports and exports. A new one needs only a `Family`, listed here."""

from megapos.models.huggingface.decoders import GPT2, GPT_NEOX, LLAMA, MINISTRAL, MISTRAL, QWEN2, QWEN3
from megapos.models.huggingface.encoders import BERT, MEGATRON_BERT, MODERNBERT, ROBERTA, XLM_ROBERTA

_DECODERS = GPT2, LLAMA, MISTRAL, MINISTRAL, QWEN3, QWEN2, GPT_NEOX
_ENCODERS = BERT, MEGATRON_BERT, ROBERTA, XLM_ROBERTA, MODERNBERT

FAMILIES = {family.model_type: family for family in (*_DECODERS, *_ENCODERS)}
"""Export takes the first that can express a model."""
