"""Models and parts as researchers write them, for `model._target_` and `model.parts`."""

import torch
import torch.nn.functional as F
from torch import nn

from megapos import BERT, GPT, MLP, Attention, ColumnParallelLinear, Loss, RowParallelLinear, add_to_loss
from megapos.parallel.collectives import copy_to_group


class Unchanged(GPT):
    def __init__(self, architecture, **options):
        super().__init__(architecture, **options)


class UnchangedMLP(MLP):
    pass


class UnchangedAttention(Attention):
    pass


class OwnStart(GPT):
    def __init__(self, architecture, **options):
        super().__init__(architecture, **options)
        self.blocks["0"].mlp.up.weight.data.mul_(3)
        nn.init.constant_(self.norm.weight, 0.5)


class OwnDraws(GPT):
    """Draws every matrix itself, as nanoGPT does, and then a replicated weight and a buffer."""

    def __init__(self, architecture, **options):
        super().__init__(architecture, **options)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.xavier_normal_(parameter)
        nn.init.normal_(self.norm.weight)
        self.register_buffer("noise", torch.randn(3))


class Capped(GPT):
    def forward(self, tokens):
        return 0.2 * torch.tanh(super().forward(tokens) / 0.2)


class Masked(GPT):
    """Only odd tokens are learned. Its metrics would count a padded row."""

    def loss(self, batch):
        logits, keep = self(batch.tokens), batch.targets % 2 == 1
        total = F.cross_entropy(logits[keep], batch.targets[keep], reduction="sum")
        metrics = {"accuracy": (logits.argmax(-1) == batch.targets)[keep].sum(), "rows": len(batch.tokens)}
        return Loss(total, keep.sum(), auxiliary=0.01 * logits.logsumexp(-1).square().sum(), metrics=metrics)


class Pooling(BERT):
    def loss(self, batch):
        loss = super().loss(batch)
        loss.auxiliary = self.pool(self.hidden_states(batch.tokens)).square().sum()
        return loss


class Gated(nn.Module):
    """Wraps a stock module. `summed` is the way to sum its gradient that works in any training loop."""

    def __init__(self, inner, summed=None):
        super().__init__()
        self.inner, self.gate, self.summed = inner, nn.Parameter(torch.tensor(0.7)), summed

    def forward(self, *arguments):
        return copy_to_group(self.gate, self.summed) * self.inner(*arguments)


class Plain(GPT):
    """Has torch's parameters on the stream, on a rank's heads, on the output, and shared by two blocks."""

    def __init__(self, architecture, **options):
        super().__init__(architecture, **options)
        first, second, third = self.blocks.values()
        for block in (first, second, third):
            block.mlp_norm = nn.RMSNorm(architecture.hidden)
            block.attention.query_norm = nn.RMSNorm(architecture.head_dim)
        second.attention_norm = first.attention_norm
        third.mlp.up.weight = second.mlp.up.weight
        first.mlp, third.mlp = Gated(first.mlp), Gated(third.mlp, summed=self.sequence_group)
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.mix = nn.Linear(architecture.hidden, architecture.hidden)

    def predict(self, hidden, target=None, reduction="mean"):
        return super().predict(self.mix(hidden) * self.temperature, target, reduction)


class Extended(GPT):
    def __init__(self, architecture, **options):
        super().__init__(architecture, **options)
        self.shift = ColumnParallelLinear(architecture.hidden, architecture.hidden)

    def predict(self, hidden, target=None, reduction="mean"):
        return super().predict(hidden + self.shift(hidden), target, reduction)


class ShiftedAttention(nn.Module):
    """Mixes each token with the one before it, which needs whole sequences."""

    def __init__(self, architecture, *, group, layer):
        super().__init__()
        self.width, self.share = architecture.head_dim, nn.Parameter(torch.tensor(0.1 * (layer + 1)))
        self.query, self.key, self.value = (
            ColumnParallelLinear(architecture.hidden, architecture.hidden, bias=False, group=group)
            for _ in range(3)
        )
        self.sharpness = nn.Parameter(torch.ones(()))
        self.output = RowParallelLinear(architecture.hidden, architecture.hidden, group=group)

    def forward(self, x, sequences):
        x = x + self.share * F.pad(x, (0, 0, 1, -1))
        q, k, v = (layer(x).unflatten(-1, (-1, self.width)) for layer in (self.query, self.key, self.value))
        q, k = sequences.rotate(q * self.sharpness), sequences.rotate(k)
        return self.output(
            sequences.attend(*(part.transpose(1, 2) for part in (q, k, v))).transpose(1, 2).flatten(2)
        )


class Mistaken(GPT):
    """Each `mistake` would go wrong in silence on some tensor layout."""

    def __init__(self, architecture, *, mistake, **options):
        super().__init__(architecture, **options)
        block = self.blocks["1"]
        if mistake == "whole_tokens":
            block.mlp = MLP(architecture, options["group"])
        elif mistake == "sum_over_slice":
            block.mlp_norm.register_forward_hook(lambda _, x, y: add_to_loss(metrics={"size": y.abs().sum()}))
        elif mistake == "own_heads":
            block.attention.register_buffer(
                "slopes", torch.ones(architecture.heads // options["group"].size())
            )
        elif mistake == "replaced_data":
            block.mlp_norm.register_forward_hook(lambda norm, *_: setattr(norm.bias, "data", norm.bias + 0))
        elif mistake == "unsummed_input":
            inputs, block.gate = [], nn.Linear(architecture.hidden, 1)
            block.mlp.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
            block.mlp.down.register_forward_pre_hook(lambda _, x: x[0] * block.gate(inputs.pop()))


class Wrapping(GPT):
    """Builds a new `Loss` from the stock one, and in training reads a block's weight from outside."""

    def loss(self, batch):
        stock = super().loss(batch)
        penalty = self.blocks["0"].attention.qkv.weight.square().mean() if self.training else 0
        return Loss(stock.total + penalty * stock.count, stock.count)


class Late(MLP):
    """A branch that joins in after the first pass, and a scalar."""

    def __init__(self, architecture, *, group):
        super().__init__(architecture, group)
        self.extra, self.scale = (
            nn.Linear(architecture.hidden, architecture.hidden),
            nn.Parameter(torch.tensor(1.0)),
        )
        self.register_buffer("has_run", torch.tensor(False), persistent=False)

    def forward(self, x):
        y = super().forward(x) * self.scale + (self.extra(x) if self.has_run else 0)
        self.has_run.fill_(True)
        return y


class Noisy(MLP):
    def forward(self, x):
        y = F.dropout(super().forward(x), 0.5, self.training)
        add_to_loss(metrics={"size": y[..., :3].sum()})  # tensor ranks that disagree on it are refused
        return y


class BatchMean(MLP):
    def forward(self, x):
        add_to_loss(auxiliary=x.mean((0, 1)).square().sum() * x.shape[0] * x.shape[1])
        return super().forward(x)


class WithCriterion(nn.Embedding):
    def __init__(self, architecture, *, group):
        super().__init__(architecture.vocab_size, architecture.vocab_size)

    def loss(self, logits, targets):
        return F.cross_entropy(logits, targets)
