"""The torch optimizers of a run, built over the pieces that this rank updates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from megapos.layers.block import Block
from megapos.models.transformer import Embeddings
from megapos.optim.muon import Muon
from megapos.parallel.grid import Group

from ..settings.config import Config, load_target
from .zero import Piece

Assignment = tuple[torch.optim.Optimizer, list[Piece]]
"""An optimizer, and the piece behind each of its parameters in their order."""


def build_optimizers(
    model: nn.Module, pieces: Sequence[Piece], decayed: set[str], config: Config, group: Group
) -> list[Assignment]:
    """Every group of the optimizers has `peak_lr`, of which the schedule sets a share as `lr`."""
    optim = config.optim
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    in_blocks = {parameter for block in blocks for parameter in block.parameters()}
    embeddings = {module.tokens.weight for module in model.modules() if isinstance(module, Embeddings)}

    def grouped(members: list[Piece], lr: float) -> tuple[list[dict[str, Any]], list[Piece]]:
        alike: dict[tuple[float, float], list[Piece]] = {}
        for piece in members:
            scale = optim.embedding_lr_scale if piece.parameter in embeddings and not config.model.tied else 1
            alike.setdefault((lr * scale, optim.weight_decay * (piece.name in decayed)), []).append(piece)
        groups = [
            {"params": [piece.owned(piece.held) for piece in same], "peak_lr": peak, "weight_decay": decay}
            for (peak, decay), same in alike.items()
        ]
        return groups, [piece for same in alike.values() for piece in same]

    def takes_muon(piece: Piece) -> bool:
        return optim.name == "muon" and piece.parameter in in_blocks and len(piece.shard.shape) == 2

    assignments: list[Assignment] = []
    groups, ordered = grouped([piece for piece in pieces if takes_muon(piece)], optim.peak_lr)
    if groups:
        muon = Muon(
            groups,
            optim.peak_lr,
            optim.momentum,
            shards=[piece.shard for piece in ordered],
            spans=[piece.span for piece in ordered],
            group=group,
            dtype=torch.bfloat16 if config.train.precision == "bf16" else torch.float32,
        )
        assignments.append((muon, ordered))

    lr = optim.peak_lr * optim.adamw_lr_scale
    groups, ordered = grouped([piece for piece in pieces if not takes_muon(piece)], lr)
    if groups and optim._target_ is None:
        betas = optim.betas[0], optim.betas[1]
        assignments.append((torch.optim.AdamW(groups, lr, betas, optim.eps, fused=True), ordered))
    elif groups and optim._target_ is not None:
        assignments.append((load_target(optim._target_)(groups, lr=lr, **optim.args), ordered))
    return assignments
