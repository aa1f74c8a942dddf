"""A user's model with each kind of embedding, for `model._target_`."""

from torch import nn

import megapos
from megapos.layers.parts import own_tokens
from megapos.parallel.collectives import gather_from_group


class Table(nn.Module):
    """With `splits`, each tensor rank looks up its own share of the tokens."""

    def __init__(self, architecture, *, group, sparse=False, replicated_ids=True, splits=False, tied=False):
        super().__init__()
        sizes, self.group, self.splits = (architecture.vocab_size, architecture.hidden), group, splits
        self.table = megapos.VocabParallelEmbedding(
            *sizes, sparse=sparse, group=group, replicated_ids=replicated_ids
        )
        self.norm = nn.LayerNorm(architecture.hidden)
        self.head = megapos.VocabParallelHead(*sizes, group=group, tied_to=self.table if tied else None)

    def forward(self, tokens):
        if not self.splits:
            return self.head(self.norm(self.table(tokens)))
        rows = self.norm(self.table(own_tokens(tokens.flatten(), self.group)))
        return self.head(gather_from_group(rows, self.group, 0)[: tokens.numel()].view(*tokens.shape, -1))
