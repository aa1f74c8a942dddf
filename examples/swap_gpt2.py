"""Transformers' GPT-2 with its embedding and head split over two ranks.

torchrun --standalone --nproc-per-node 2 examples/swap_gpt2.py
"""

import gc

import torch
import torch.distributed as dist
import torch.distributed.nn  # torch would import it later, and then it keeps the default group alive
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel

from megapos import VocabParallelEmbedding, VocabParallelHead


def small_gpt2() -> nn.Module:
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=16, n_head=2)).eval()


def split_vocabulary(model: GPT2LMHeadModel, group: dist.ProcessGroup) -> None:
    table = model.transformer.wte.weight
    embedding = VocabParallelEmbedding.from_pretrained(table, freeze=False, group=group)
    model.transformer.wte = embedding
    model.lm_head = VocabParallelHead(*table.shape, tied_to=embedding)


def fused_loss(model: GPT2LMHeadModel, ids: Tensor) -> Tensor:
    """What `model(ids, labels=ids).loss` gives, without ever forming the full logits."""
    hidden = model.transformer(ids).last_hidden_state
    return model.lm_head(hidden[:, :-1], ids[:, 1:])


def main() -> None:
    model, ids = small_gpt2(), torch.randint(50257, (2, 16))
    before = model(ids, labels=ids).loss
    split_vocabulary(model, dist.group.WORLD)
    print(f"rank {dist.get_rank()}: loss {before:.5f} before, {fused_loss(model, ids):.5f} after")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    gc.collect()  # a group that a model still holds keeps its threads, and they can abort Python's exit
    dist.destroy_process_group()
