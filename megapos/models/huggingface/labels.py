"""The keys of a `config.json` that describe a `...ForSequenceClassification`."""

from typing import Any

CLASS_SUFFIX = "ForSequenceClassification"
KEYS = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")
MOST_LABELS = 2**20


def read_labels(config: dict[str, Any]) -> list[str]:
    """Empty unless the model gives a text one label or one number. Any other head counts as spare weights."""
    classes = config.get("architectures")
    if not isinstance(classes, list) or not any(str(name).endswith(CLASS_SUFFIX) for name in classes):
        return []
    if (by_id := config.get("id2label")) is None:
        count = config.get("num_labels", 2)
        if type(count) is not int or not 0 < count <= MOST_LABELS:
            raise ValueError(f"num_labels={count!r} must be a number from 1 to {MOST_LABELS}")
        labels = [f"LABEL_{index}" for index in range(count)]
    elif isinstance(by_id, dict) and by_id.keys() == set(map(str, range(len(by_id)))):
        labels = [str(by_id[str(index)]) for index in range(len(by_id))]
    else:
        raise ValueError("id2label must give a name to each number from 0 to the last label's")
    is_usual = config.get("problem_type") in (None, _problem_type(labels))
    return labels if is_usual and len(set(labels)) == len(labels) else []


def write_labels(labels: list[str]) -> dict[str, Any]:
    if not labels:
        return {}
    return {
        "id2label": {str(index): name for index, name in enumerate(labels)},
        "label2id": {name: index for index, name in enumerate(labels)},
        "problem_type": _problem_type(labels),
    }


def _problem_type(labels: list[str]) -> str:
    return "regression" if len(labels) == 1 else "single_label_classification"
