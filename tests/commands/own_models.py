"""Classes as a user might write them, for `model._target_` and `model.parts`."""

import torch
import torch.nn.functional as F
from torch import nn

from megapos import BERT, GPT, Loss


class Unchanged(GPT):
    pass


class OwnInit(GPT):
    def __init__(self, architecture, *, group):
        super().__init__(architecture, group=group)
        nn.init.orthogonal_(self.blocks["0"].mlp.up.weight)


class NeedsValues(GPT):
    def __init__(self, architecture, *, group):
        super().__init__(architecture, group=group)
        self.rates = [rate.item() for rate in torch.linspace(0, 1, architecture.layers)]


class Negated(GPT):
    def forward(self, ids):
        return -super().forward(ids)


class NegatedBERT(BERT):
    def forward(self, ids):
        return -super().forward(ids)


class ChangedLate(GPT):
    """Differs from a GPT only at the last position, and only a little."""

    def forward(self, ids):
        is_last = torch.arange(ids.shape[1]) == self.architecture.context - 1
        return super().forward(ids) * torch.where(is_last, 1.001, 1.0)[:, None]


class ChangedAtOneToken(GPT):
    def forward(self, ids):
        return super().forward(ids.where(ids != 256, 0))


class SecondHalf(GPT):
    """Learns from the second half of each window, and has a head that only its auxiliary loss uses."""

    def __init__(self, architecture, *, group, weight=1.0):
        super().__init__(architecture, group=group)
        self.probe, self.weight = nn.Linear(architecture.hidden, 1), weight

    def loss(self, batch):
        half = batch.tokens.shape[1] // 2
        hidden, targets = self.hidden_states(batch.tokens)[:, half:], batch.targets[:, half:]
        auxiliary = self.weight * self.probe(hidden).square().sum()
        count, metrics = (targets >= 0).sum(), {"rows": len(targets)}
        return Loss(self.predict(hidden, targets, "sum"), count, auxiliary, metrics)


class Bigram(nn.Module):
    """A plain module, with a random buffer that no checkpoint holds."""

    def __init__(self, architecture, *, group, width):
        super().__init__()
        self.table = nn.Embedding(architecture.vocab_size, width)
        self.head = nn.Linear(width, architecture.vocab_size)
        self.register_buffer("positions", torch.randn(architecture.context, width), persistent=False)

    def forward(self, ids):
        return self.head(self.table(ids) + self.positions[: ids.shape[1]])


class NoisyBigram(nn.Module):
    """It has a loss alone, which draws at random in validation too."""

    def __init__(self, architecture, *, group):
        super().__init__()
        self.table = nn.Embedding(architecture.vocab_size, architecture.vocab_size)

    def loss(self, batch):
        logits, targets = self.table(batch.tokens).flatten(0, 1), batch.targets.flatten()
        total = F.cross_entropy(logits + torch.randn_like(logits), targets, reduction="sum")
        return Loss(total, (targets >= 0).sum())


class Convolution(nn.Module):
    """An MLP that mixes tokens, which a key-value cache would get wrong."""

    def __init__(self, architecture, *, group, window):
        super().__init__()
        self.mix = nn.Conv1d(architecture.hidden, architecture.hidden, window, padding=window - 1)

    def forward(self, x):
        return self.mix(x.mT)[..., : x.shape[1]].mT
