"""GPT-2 in plain PyTorch, as the one-process baseline. Run as a script, it is nanoGPT's CPU recipe."""

import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int, bias: bool, gelu: str) -> None:
        super().__init__()
        self.heads, self.gelu = heads, gelu
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.qkv, self.output = nn.Linear(width, 3 * width, bias), nn.Linear(width, width, bias)
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.up, self.down = nn.Linear(width, 4 * width, bias), nn.Linear(4 * width, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        x = x + self.output(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.down(F.gelu(self.up(self.mlp_norm(x)), approximate=self.gelu))


class PlainGPT(nn.Module):
    def __init__(
        self, vocabulary: int, context: int, layers: int, width: int, heads: int, bias: bool, gelu: str
    ) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, bias, gelu) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=bias)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        hidden = self.norm(self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]))
        return F.cross_entropy(F.linear(hidden, self.tokens.weight).flatten(0, 1), targets.flatten())


def decay_groups(parameters: list[Tensor], decay: float) -> list[dict]:
    return [
        {"params": [p for p in parameters if (p.dim() > 1) == matrix], "weight_decay": decay * matrix}
        for matrix in (True, False)
    ]


def character_recipe(corpus: Path, steps: int) -> float:
    """4 layers of width 128, batch 12, fp32 AdamW. Its eight interim validations are left out."""
    torch.manual_seed(1337)
    alphabet, ids = torch.frombuffer(bytearray(corpus.read_bytes()), dtype=torch.uint8).unique(
        return_inverse=True
    )
    training, held_out = ids.tensor_split([int(0.9 * len(ids))])
    model = PlainGPT(len(alphabet), 64, 4, 128, 4, bias=False, gelu="none")
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            nn.init.normal_(weight, std=0.02 / (8**0.5 if "output" in name or "down" in name else 1))
    optimizer = torch.optim.AdamW(decay_groups(list(model.parameters()), 0.1), betas=(0.9, 0.99), fused=True)
    for step in range(steps):
        cosine = (1 + math.cos(math.pi * (step - 100) / max(steps - 100, 1))) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * ((step + 1) / 101 if step < 100 else 0.1 + 0.9 * cosine)
        windows = training.unfold(0, 65, 1)[torch.randint(len(training) - 64, (12,))]
        model(windows[:, :-1], windows[:, 1:]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        windows = held_out.unfold(0, 65, 64)
        return sum(model(part[:, :-1], part[:, 1:]).item() * len(part) for part in windows.split(64)) / len(
            windows
        )


if __name__ == "__main__":
    print(character_recipe(Path(sys.argv[1]), int(sys.argv[2])))
