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

    def __init__(
        self, architecture: Architecture, *, group: torch.distributed.ProcessGroup, window: int
    ) -> None:
        super().__init__()
        self.embedding = VocabParallelEmbedding(architecture.vocab_size, architecture.hidden, group=group)
        self.mix = nn.Conv1d(architecture.hidden, architecture.hidden, window, padding=window - 1)
        self.up = ColumnParallelLinear(architecture.hidden, architecture.mlp_hidden, group=group)
        self.down = RowParallelLinear(architecture.mlp_hidden, architecture.hidden, group=group)
        self.head = VocabParallelHead(architecture.vocab_size, architecture.hidden, tied_to=self.embedding)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.mix(self.embedding(ids).mT)[..., : ids.shape[1]].mT
        return self.head(x + self.down(self.up(x).relu()))
