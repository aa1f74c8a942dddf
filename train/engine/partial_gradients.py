"""Finds the replicated parameters of which each tensor rank computes only a part of the gradient.

A replicated parameter that acts on replicated activations gets its whole gradient on every tensor rank. One
that acts on a rank's own heads, features or tokens gets a part, and the parts must be summed. Which of the
two holds depends on where a model uses the parameter, so it is read off the autograd graph of one pass.

The walk starts at the loss, whose gradient is the same on all ranks, and goes back. Only megapos's
collectives and sharded layers change whether the gradient differs between ranks, and each says how in its
`gradient_flow`. Where the walk contradicts one of them, or reaches a parameter in both ways, the model would
train differently in one process, and it is refused.
"""

import re
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .description import Description


class LayoutError(ValueError):
    """A model uses its tensor ranks in a way that makes the result depend on them."""

    def __init__(self, problem: str, sequence_parallel: bool) -> None:
        if sequence_parallel:
            remedy = (
                "With parallel.sequence=true a block sees only its rank's tokens. Put your module in through "
                "model.parts, where it sees all of them, or use parallel.sequence=false"
            )
        else:
            remedy = (
                "A replicated tensor must enter a rank's own heads or features through a "
                "ColumnParallelLinear or copy_to_group, and come back through a RowParallelLinear or "
                "reduce_from_group. Do that, or use parallel.tensor=1"
            )
        super().__init__(f"{problem}, so the model would not train as it does in one process. {remedy}")


def trace(
    roots: Iterable[tuple[Tensor, bool]], described: Mapping[Tensor, Description], sequence_parallel: bool
) -> dict[str, bool]:
    """For each replicated parameter that the pass has used, whether its gradient is partial.

    Args:
        roots: the results of the pass, and whether the gradient of each will differ between ranks.
    """
    found: dict[str, bool] = {}
    waiting: list[tuple[Any, bool]] = [
        (get_gradient_edge(root).node, differs) for root, differs in roots if root.requires_grad
    ]
    seen = set(waiting)
    while waiting:
        node, differs = waiting.pop()
        if flow := getattr(node, "gradient_flow", None):
            expects_difference, passes_difference_on = flow
            if differs != expects_difference:
                name = _nearest_parameter(node, described)
                raise LayoutError(f"the tensor ranks would get {name}'s gradient wrong", sequence_parallel)
            differs = passes_difference_on
        description = described.get(getattr(node, "variable", None))  # type: ignore[arg-type]
        is_replicated = description is not None and description.shard.size == 1
        if description and is_replicated and found.setdefault(description.name, differs) != differs:
            problem = f"{description.name} acts both on what the tensor ranks share and on each rank's own"
            raise LayoutError(problem, sequence_parallel)
        for earlier, _ in node.next_functions:
            if earlier is not None and (earlier, differs) not in seen:
                seen.add((earlier, differs))
                waiting.append((earlier, differs))
    return found


def _nearest_parameter(node: Any, described: Mapping[Tensor, Description]) -> str:
    waiting, seen = deque([node]), {node}
    while waiting:
        node = waiting.popleft()
        if (description := described.get(getattr(node, "variable", None))) is not None:  # type: ignore[arg-type]
            return description.name
        earlier = [one for one, _ in node.next_functions if one is not None and one not in seen]
        seen.update(earlier)
        waiting.extend(earlier)
    return "an earlier stage"


def is_partial(description: Description, traced: Mapping[str, bool], sequence_parallel: bool) -> bool:
    """A parameter that the pass did not use, such as an idle expert's, counts as its numbered siblings do."""
    if description.is_partial or description.name in traced:
        return description.is_partial or traced[description.name]
    pattern = _without_numbers(description.name)
    siblings = (partial for name, partial in traced.items() if _without_numbers(name) == pattern)
    return next(siblings, sequence_parallel and description.may_see_slices)


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)
