"""A model of your own for `megapos train`. From this folder:

megapos train --config-dir . --config-name mixer
"""

import torch
from torch import Tensor, nn

from megapos import (
    Architecture,
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    VocabParallelHead,
)


class Mixer(nn.Module):
    """Predicts a token from the few before it. It takes `[batch, length]` ids and returns logits."""

    def __init__(self, shape: Architecture, *, group: torch.distributed.ProcessGroup, window: int) -> None:
        super().__init__()
        self.embedding = VocabParallelEmbedding(shape.vocab_size, shape.hidden, group=group)
        self.mix = nn.Conv1d(shape.hidden, shape.hidden, window, padding=window - 1)
        self.up = ColumnParallelLinear(shape.hidden, shape.mlp_hidden, group=group)
        self.down = RowParallelLinear(shape.mlp_hidden, shape.hidden, group=group)
        self.head = VocabParallelHead(shape.vocab_size, shape.hidden, tied_to=self.embedding)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.mix(self.embedding(ids).mT)[..., : ids.shape[1]].mT
        return self.head(x + self.down(self.up(x).relu()))
