"""A plain torch model and loop on two tensor-parallel ranks.

torchrun --standalone --nproc-per-node 2 examples/own_loop.py
"""

import gc

import torch
import torch.distributed as dist
import torch.distributed.nn  # torch would import it later, and then it keeps the default group alive
from torch import Tensor, nn

import megapos

TEXT = torch.tensor(list(b"the layout changes the speed and the memory, never the result"))


class NextByte(nn.Module):
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.embedding = megapos.VocabParallelEmbedding(256, 32, group=group)
        self.mlp = nn.Sequential(
            nn.LayerNorm(32),
            megapos.ColumnParallelLinear(32, 128, group=group),
            nn.GELU(),
            megapos.RowParallelLinear(128, 32, group=group),
        )
        self.head = megapos.VocabParallelHead(256, 32, tied_to=self.embedding)

    def forward(self, ids: Tensor, target: Tensor) -> Tensor:
        x = self.embedding(ids)
        return self.head(x + self.mlp(x), target)


def train(group: dist.ProcessGroup | None) -> list[float]:
    torch.manual_seed(0)  # the same seed and the same batch on every rank of the group
    model = NextByte(group)
    optimizer = torch.optim.AdamW(megapos.weight_decay_groups(model, 0.1), lr=0.003)
    losses = []
    for _ in range(40):
        loss = model(TEXT[:-1], TEXT[1:])
        loss.backward()
        megapos.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    losses = train(dist.group.WORLD)
    print(f"rank {dist.get_rank()}: the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    gc.collect()  # a group that a model still holds keeps its threads, and they can abort Python's exit
    dist.destroy_process_group()
