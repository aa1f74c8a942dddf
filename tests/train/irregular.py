"""A user's model whose blocks do not simply run in order, for `model._target_`."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Irregular(nn.Module):
    """`habit` says what it does that the engine might not expect."""

    def __init__(self, architecture, *, group, habit):
        super().__init__()
        width, self.habit, self.passes = architecture.hidden, habit, 0
        self.table = nn.Embedding(architecture.vocab_size, width)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(4))
        self.unused = nn.Linear(width, width)
        self.head = nn.Linear(width, architecture.vocab_size)

    def forward(self, tokens):
        self.passes += 1
        return self.head(getattr(self, self.habit)(self.table(tokens), tokens))

    def routes(self, x, tokens):
        """Each sample takes one block, so a rank with few samples leaves most blocks out."""
        for index, block in enumerate(self.blocks):
            chosen = (tokens.sum(1) % len(self.blocks) == index).nonzero()[:, 0]
            if len(chosen):
                x = x.index_add(0, chosen, block(x[chosen]))
        return x

    def loops(self, x, tokens):
        for index in (0, 1, 1, 2, 3, 2):
            x = x + self.blocks[index](x)
        return x

    def reverses(self, x, tokens):
        for block in reversed(self.blocks):
            x = x + block(x)
        return x

    def borrows(self, x, tokens):
        for block in self.blocks:
            x = x + block(x)
        return x @ self.blocks[1][0].weight

    def checkpoints(self, x, tokens):
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=True) if torch.is_grad_enabled() else block(x))
        return x

    def changes_its_mind(self, x, tokens):
        return self.checkpoints(x, tokens) if self.passes < 4 else self.borrows(x, tokens)
