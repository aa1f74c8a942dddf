"""F1 and Pearson's correlation, from sums that add up over batches and ranks.

The functions that end in `_sums` give entries for `Loss.metrics`, and `scores` turns those into the metrics.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from megapos.models.loss import Number

PREFIX = "label_sums/"


def class_sums(predicted: Tensor, targets: Tensor, labels: int) -> dict[str, Number]:
    """For each label: its true positives, and how often it is the prediction plus how often the target."""
    every_label = torch.arange(labels, device=targets.device)[:, None]
    is_predicted, is_target = predicted == every_label, targets == every_label
    by_label = {"hits": (is_predicted & is_target).sum(1), "uses": is_predicted.sum(1) + is_target.sum(1)}
    return {
        f"{PREFIX}{name}/{label}": count
        for name, counts in by_label.items()
        for label, count in enumerate(counts.unbind())
    }


def regression_sums(predictions: Tensor, targets: Tensor) -> dict[str, Number]:
    x, y = predictions.detach().double(), targets.double()
    terms = {"x": x, "y": y, "xx": x * x, "yy": y * y, "xy": x * y}
    return {PREFIX + name: term.sum() for name, term in terms.items()}


def scores(means: Mapping[str, float]) -> dict[str, float]:
    """`means` with `f1` or `correlation` in place of the sums above, which have been divided by the count.

    >>> sums = class_sums(torch.tensor([1, 1, 0, 0]), torch.tensor([1, 0, 0, 0]), labels=2)
    >>> scores({"loss": 0.5} | {name: int(value) / 4 for name, value in sums.items()})
    {'loss': 0.5, 'f1': 0.6666666666666666}
    """
    ours = {name.removeprefix(PREFIX): value for name, value in means.items() if name.startswith(PREFIX)}
    others = {name: value for name, value in means.items() if not name.startswith(PREFIX)}
    if not ours:  # a model of the user's, with its own loss
        return others
    return others | ({"correlation": _correlation(ours)} if "xy" in ours else {"f1": _f1(ours)})


def _f1(means: Mapping[str, float]) -> float:
    """Of two labels, the second's. Of more, the mean over those that are a target or a prediction."""
    count = len(means) // 2
    used = [label for label in ([1] if count == 2 else range(count)) if means[f"uses/{label}"]]
    each = [2 * means[f"hits/{label}"] / means[f"uses/{label}"] for label in used]
    return sum(each) / len(each) if each else 0.0


def _correlation(means: Mapping[str, float]) -> float:
    """0 if the predictions or the targets are all the same."""
    variance_x, variance_y = means["xx"] - means["x"] ** 2, means["yy"] - means["y"] ** 2
    if variance_x <= 1e-14 * means["xx"] or variance_y <= 1e-14 * means["yy"]:  # float64's rounding
        return 0.0
    return (means["xy"] - means["x"] * means["y"]) / math.sqrt(variance_x * variance_y)
