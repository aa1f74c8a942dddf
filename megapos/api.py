"""The public names, which `megapos` exports."""

from megapos.data.batch import Batch
from megapos.layers.architecture import Architecture
from megapos.layers.attention import Attention, Sequences
from megapos.layers.block import MLP
from megapos.layers.cross_entropy import vocab_parallel_cross_entropy
from megapos.layers.embedding import VocabParallelEmbedding
from megapos.layers.head import VocabParallelHead
from megapos.layers.init import init_method_normal, scaled_init_method_normal
from megapos.layers.linear import ColumnParallelLinear, RowParallelLinear
from megapos.layers.masks import extended_attention_mask, position_ids
from megapos.layers.sinusoid import SinePositionalEmbedding, sinusoid_encoding
from megapos.models.bert import BERT
from megapos.models.classifier import Classifier
from megapos.models.generation import generate
from megapos.models.gpt import GPT
from megapos.models.lora import add_lora, merge_lora
from megapos.models.loss import Loss, add_to_loss
from megapos.models.pretrained import load_pretrained
from megapos.optim.clipping import clip_grad_norm_
from megapos.optim.decay import weight_decay_groups
from megapos.optim.hidden import hidden_matrices
from megapos.optim.muon import Muon
from megapos.parallel.grid import Grid
from megapos.parallel.shard import Shard, named_shards
from megapos.parallel.sharded_checkpoint import load_sharded, save_sharded
from megapos.parallel.state import full_state_dict, load_full_state_dict

__all__ = [
    "BERT",
    "GPT",
    "MLP",
    "Architecture",
    "Attention",
    "Batch",
    "Classifier",
    "ColumnParallelLinear",
    "Grid",
    "Loss",
    "Muon",
    "RowParallelLinear",
    "Sequences",
    "Shard",
    "SinePositionalEmbedding",
    "VocabParallelEmbedding",
    "VocabParallelHead",
    "add_lora",
    "add_to_loss",
    "clip_grad_norm_",
    "extended_attention_mask",
    "full_state_dict",
    "generate",
    "hidden_matrices",
    "init_method_normal",
    "load_full_state_dict",
    "load_pretrained",
    "load_sharded",
    "merge_lora",
    "named_shards",
    "position_ids",
    "save_sharded",
    "scaled_init_method_normal",
    "sinusoid_encoding",
    "vocab_parallel_cross_entropy",
    "weight_decay_groups",
]
