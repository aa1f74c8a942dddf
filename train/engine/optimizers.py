"""The torch optimizers of a run, built over the pieces of the masters that this rank updates."""

from collections.abc import Sequence
from typing import Any

import torch

from megapos.optim.muon import Muon
from megapos.parallel.grid import Group

from ..settings.config import Config, load_target
from .buckets import Piece

Assignment = tuple[torch.optim.Optimizer, list[Piece]]
"""An optimizer, and the piece behind each of its parameters in their order."""


def build_optimizers(pieces: Sequence[Piece], config: Config, group: Group) -> list[Assignment]:
    """Every group of the optimizers has `peak_lr`, of which the schedule sets a share as `lr`."""
    optim = config.optim

    def grouped(members: list[Piece], lr: float) -> tuple[list[dict[str, Any]], list[Piece]]:
        alike: dict[tuple[float, float], list[Piece]] = {}
        for piece in members:
            is_untied_table = piece.description.is_token_table and len(piece.description.names) == 1
            peak = lr * optim.embedding_lr_scale if is_untied_table else lr
            alike.setdefault((peak, optim.weight_decay if piece.description.decays else 0.0), []).append(
                piece
            )
        groups = [
            {"params": [p.in_kept(p.bucket.master) for p in same], "peak_lr": peak, "weight_decay": decay}
            for (peak, decay), same in alike.items()
        ]
        return groups, [piece for same in alike.values() for piece in same]

    assignments: list[Assignment] = []
    groups, ordered = grouped([piece for piece in pieces if piece.description.takes_muon], optim.peak_lr)
    if groups:
        muon = Muon(
            groups,
            optim.peak_lr,
            optim.momentum,
            shards=[piece.description.shard for piece in ordered],
            holdings=[piece.holdings() for piece in ordered],
            group=group,
            dtype=torch.bfloat16 if config.train.precision == "bf16" else torch.float32,
        )
        assignments.append((muon, ordered))

    lr = optim.peak_lr * optim.adamw_lr_scale
    groups, ordered = grouped([piece for piece in pieces if not piece.description.takes_muon], lr)
    if groups and optim._target_ is None:
        betas = optim.betas[0], optim.betas[1]
        assignments.append((torch.optim.AdamW(groups, lr, betas, optim.eps, fused=True), ordered))
    elif groups and optim._target_ is not None:
        assignments.append((load_target(optim._target_)(groups, lr=lr, **optim.args), ordered))
    return assignments
