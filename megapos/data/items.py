"""Reads what a user's dataset returns for an index, in any of the forms that docs/data.md lists."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor

from megapos.layers.architecture import Architecture

from .batch import IGNORE
from .samples import Sample

Arrays = dict[str, np.ndarray]
FORMS = "return token ids, a pair (inputs, targets), or a dict with `tokens` or `input_ids`"


class ItemError(ValueError):
    """What is wrong with an item, as a phrase that follows its name."""


@dataclass(frozen=True)
class Item(Sample):
    """A sample whose targets the task has yet to settle.

    Attributes:
        targets_from: `targets`, which say what each position predicts; Hugging Face's `labels`, which
            stand under the tokens that they name; or `ids` if it had neither, and they are a copy of those.
    """

    targets_from: Literal["targets", "labels", "ids"] = "ids"


@dataclass(frozen=True)
class Column:
    """What a further key holds in every item. The shape of one that is `per_token` is that of an entry."""

    per_token: bool
    shape: tuple[int, ...]
    dtype: np.dtype


def to_arrays(returned: Any) -> Arrays:
    """An item's numbers by key, with its ids under `tokens`. Other keys, such as a text, are left out."""
    named = _named(returned)
    arrays = {key: array for key, value in named.items() if (array := _numbers(value)) is not None}
    for key in ("tokens", "targets", "labels"):
        if key in named and key not in arrays:
            raise ItemError(f"has a {type(named[key]).__name__} that is not token ids as its {key}; {FORMS}")
    if arrays["tokens"].ndim == 2 and len(arrays["tokens"]) == 1:  # a tokenizer's batch of one text
        arrays = {key: x[0] if x.ndim > 1 and len(x) == 1 else x for key, x in arrays.items()}
    if arrays["tokens"].ndim != 1:
        raise ItemError(f"has tokens of shape {arrays['tokens'].shape}; return one sequence of ids")
    if "targets" in arrays and "labels" in arrays:
        raise ItemError("has both `targets` and `labels`; give one")
    return arrays


def _named(returned: Any) -> dict[str, Any]:
    if isinstance(returned, Mapping):
        named = {str(key): value for key, value in returned.items()}
        if ("tokens" in named) == ("input_ids" in named) and _numbers(named.get("tokens", 0)) is not None:
            raise ItemError(f"has the keys {list(named)}; it needs either `tokens` or `input_ids`")
        if "input_ids" in named:  # `tokens` may be the words that these came from
            named["tokens"] = named.pop("input_ids")
        return named
    if isinstance(returned, tuple | list) and returned and _is_sequence(returned[0]):
        if len(returned) > 2:
            raise ItemError(f"has {len(returned)} parts; to give more than (inputs, targets), return a dict")
        return dict(zip(("tokens", "targets"), returned, strict=False))
    return {"tokens": returned}


def _is_sequence(value: Any) -> bool:
    return (array := _numbers(value)) is not None and array.ndim > 0


def _numbers(value: Any) -> np.ndarray | None:
    """A copy as bool, int64 or float32, or None if it is not an array of numbers."""
    if isinstance(value, Tensor):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    try:
        array = np.asarray(list(value) if isinstance(value, bytes) else value)
    except ValueError:  # its rows differ in length
        return None
    dtype = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}.get(array.dtype.kind)
    return None if dtype is None else array.astype(dtype)


def _further_keys(arrays: Arrays, architecture: Architecture) -> set[str]:
    known = {"tokens", "targets", "labels", "attention_mask", "document_ids"}
    return arrays.keys() - known - ({"token_type_ids"} if architecture.token_types else set())


def find_columns(examples: Sequence[Arrays], architecture: Architecture) -> dict[str, Column]:
    """Settle once what each further key holds, so that its tensor is alike in all batches."""
    columns = {}
    for key in sorted(_further_keys(examples[0], architecture)):
        having = [arrays for arrays in examples if key in arrays]
        per_token = all(arrays[key].shape[:1] == arrays["tokens"].shape for arrays in having)
        shape = having[0][key].shape[1:] if per_token else having[0][key].shape
        dtypes = [arrays[key].dtype for arrays in having]
        columns[key] = Column(per_token, shape, max(dtypes, key=lambda dtype: "bif".index(dtype.kind)))
    return columns


def to_item(arrays: Arrays, columns: Mapping[str, Column], architecture: Architecture) -> Item:
    """Check an item, and take out any padding that its `attention_mask` marks."""
    if not len(arrays["tokens"]):
        raise ItemError("is empty; leave it out of the dataset")
    kept = np.ones(len(arrays["tokens"]), bool)
    if "attention_mask" in arrays:
        kept = _along_tokens(arrays, "attention_mask") != 0
        if not kept.any():
            raise ItemError("is empty, as its attention_mask is all 0; leave it out of the dataset")

    def ids(key: str, setting: str | None) -> np.ndarray:
        values = _along_tokens(arrays, key)[kept]
        if values.dtype != np.int64:
            raise ItemError(f"has {key} of type {values.dtype}; they must be integers")
        if setting is not None:
            _check_range(values, key, setting, getattr(architecture, setting))
        return values

    targets_from: Any = next((key for key in ("targets", "labels") if key in arrays), "ids")
    tokens = ids("tokens", "vocab_size")
    targets = tokens if targets_from == "ids" else ids(targets_from, "vocab_size")
    if "loss_mask" in arrays:
        targets = np.where(_along_tokens(arrays, "loss_mask")[kept] != 0, targets, IGNORE)
    has_types = "token_type_ids" in arrays and architecture.token_types > 0
    extras = _extras(arrays, columns, architecture)
    return Item(
        tokens,
        targets,
        document_ids=ids("document_ids", None) if "document_ids" in arrays else None,
        token_type_ids=ids("token_type_ids", "token_types") if has_types else None,
        per_token={key: values[kept] for key, values in extras.items() if columns[key].per_token},
        per_sample={key: values for key, values in extras.items() if not columns[key].per_token},
        targets_from=targets_from,
    )


def _along_tokens(arrays: Arrays, key: str) -> np.ndarray:
    values, length = arrays[key], len(arrays["tokens"])
    if values.shape != (length,):
        raise ItemError(
            f"has {length} tokens and {key} of shape {values.shape}; give one for each token, or use "
            "another key of a dict, which a model's own loss finds in batch.extras"
        )
    return values


def _check_range(values: np.ndarray, key: str, setting: str, limit: int) -> None:
    may_ignore = key in ("targets", "labels")
    is_wrong = (values < 0) | (values >= limit)
    if may_ignore:
        is_wrong &= values != IGNORE
    if is_wrong.any():
        value = values[is_wrong][0]
        if value >= limit:
            raise ItemError(f"has the id {value} in its {key}, beyond model.{setting}={limit}; raise that")
        rule = f"only {IGNORE} marks a position with nothing to predict" if may_ignore else "ids start at 0"
        raise ItemError(f"has the id {value} in its {key}; {rule}")


def _extras(arrays: Arrays, columns: Mapping[str, Column], architecture: Architecture) -> Arrays:
    if odd := _further_keys(arrays, architecture) ^ columns.keys():
        raise ItemError(f"and item 0 differ in whether they have `{min(odd)}`; give all items the same keys")
    extras = {}
    for key, column in columns.items():
        values = arrays[key]
        shape = (len(arrays["tokens"]), *column.shape) if column.per_token else column.shape
        if values.shape != shape:
            raise ItemError(
                f"has `{key}` of shape {values.shape}, not {shape}; give it an entry for each token in "
                "all items, or one shape in all"
            )
        if not np.can_cast(values.dtype, column.dtype, "same_kind"):
            raise ItemError(f"has `{key}` of type {values.dtype}, and others {column.dtype}; use one type")
        extras[key] = values.astype(column.dtype, copy=False)
    return extras
