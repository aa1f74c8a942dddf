"""A top-1 mixture of experts in place of each block's MLP, with its own balance loss. From this folder:

megapos train --config-dir . --config-name mixture
megapos verify --config-dir . --config-name mixture parallel.tensor=2 parallel.data=2 parallel.zero=3
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megapos import MLP, Architecture, add_to_loss


class Mixture(nn.Module):
    """Sends each token to one expert. It takes and returns `[batch, length, hidden]`."""

    def __init__(
        self,
        architecture: Architecture,
        *,
        group: torch.distributed.ProcessGroup,
        experts: int,
        balance: float,
    ) -> None:
        super().__init__()
        if architecture.labels:
            raise ValueError(
                "Mixture balances each row, and under task=classify a row is a whole micro-batch"
            )
        self.router = nn.Linear(architecture.hidden, experts, bias=False)
        self.experts = nn.ModuleList(MLP(architecture, group) for _ in range(experts))
        self.balance, self.layers = balance, architecture.layers

    @torch.compiler.disable  # its shapes change with every batch, and each would be compiled anew
    def forward(self, x: Tensor) -> Tensor:
        probabilities = self.router(x).float().softmax(-1)
        gate, choice = probabilities.max(-1)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            chosen = choice == index
            y[chosen] = (gate[chosen, None] * expert(x[chosen])).to(y.dtype)

        # Each sequence is balanced on its own, so that it does not matter which others share its micro-batch.
        load = F.one_hot(choice, len(self.experts)).float().mean(1)
        imbalance = len(self.experts) * (load * probabilities.mean(1)).sum(-1)  # 1 if the load is even
        # The trainer divides by the step's number of tokens, so a sequence counts once for each of its own.
        length = x.shape[1]
        add_to_loss(
            auxiliary=self.balance * imbalance.sum() * length,
            metrics={"largest_load": load.amax(-1).sum() * length / self.layers},
        )
        return y
