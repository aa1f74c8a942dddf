"""Checks of a tensor's values that cost no host synchronisation."""

import torch
from torch import Tensor

INDEX_TYPES = (torch.int32, torch.int64)


def require(valid: Tensor, values: Tensor, rule: str) -> None:
    """Fail unless all of `valid` is true.

    In eager mode on CPU the `ValueError` names the first offender among `values`. Elsewhere reading it
    would stall the device or break the graph, so the check is an asynchronous assertion.
    """
    if torch.compiler.is_compiling() or valid.device.type != "cpu":
        torch._assert_async(valid.all(), rule)
    elif not valid.all():
        raise ValueError(f"{rule}, but got {values[~valid][0].item()}")


def require_indices(indices: Tensor, size: int, what: str, ignored: int | None = None) -> None:
    if indices.dtype not in INDEX_TYPES:
        raise ValueError(f"a {what} must be int32 or int64, but got {indices.dtype}")
    valid = (indices >= 0) & (indices < size)
    if ignored is not None:
        valid |= indices == ignored
    require(valid, indices, f"a {what} must be at least 0 and below the size {size}")
