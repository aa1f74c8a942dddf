"""What the values in a column of labels mean: the names of classes, or numbers to regress on."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")
NO_NUMBER = {
    "nan",
    "na",
    "n/a",
    "#n/a",
    "null",
    "none",
    "inf",
    "-inf",
}  # what programs write for a missing number
MANY_CLASSES = 100
FLOAT32_MAX = float(np.finfo(np.float32).max)


def label_name(value: object) -> str:
    """One spelling for a label, whichever format it was saved in. It is empty if the label is missing.

    >>> [label_name(value) for value in (1, 1.0, " 1.0", True, "TRUE", "Spam ", 0.5, None, math.nan)]
    ['1', '1', '1', 'true', 'true', 'Spam', '0.5', '', '']
    """
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"the label {value!r:.40} is not one name or one number")
    name = unicodedata.normalize("NFC", str(value)).strip()
    if name.lower() in ("true", "false"):
        return name.lower()
    return name.partition(".")[0] if re.fullmatch(r"-?\d+\.0+", name) else name


def _is_number(name: str) -> bool:
    return NUMBER.fullmatch(name) is not None


@dataclass(frozen=True)
class Labels:
    """The `label_name` of each example, and its place in the files. `key` is their column."""

    names: list[str]
    places: list[str]
    key: str

    @cached_property
    def counts(self) -> Counter[str]:
        """In the order in which they first appear."""
        return Counter(self.names)

    def classes(self, label_type: str | None) -> list[str] | None:
        """The names in sorted order, or None if they are numbers to regress on."""
        self._require_all()
        if label_type == "number" or (label_type is None and self._are_measurements()):
            return None
        if label_type is None:
            self._refuse_doubtful_classes()
        if len(self.counts) < 2:
            raise ValueError(
                f"every label from {self.places[0]} on is {self.names[0]!r}; a classifier needs two or more"
            )
        if self.are_numbers:
            return sorted(self.counts, key=lambda name: (float(name), name))
        return sorted(self.counts, key=lambda name: (name.casefold(), name))

    def targets(self, known: Sequence[str]) -> np.ndarray:
        """Each label's index among the `known` ones of a model, or its value if the model regresses.

        Where the model's labels are all words and these are all numbers, the numbers are the indices.
        """
        self._require_all()
        if len(known) == 1:
            return self._numbers()
        indices = {label_name(name): index for index, name in enumerate(known)}
        if self.are_numbers and not any(map(_is_number, indices)):
            indices = {str(index): index for index in range(len(known))}
        for name in self.counts:
            if name not in indices:
                raise self._error(
                    name,
                    f"the label {name!r} is not among those that the model is trained on, "
                    f"{list(indices)!r:.300}; correct it, or train on examples of it",
                )
        return np.array([indices[name] for name in self.names], np.int64)

    @property
    def are_numbers(self) -> bool:
        return all(map(_is_number, self.counts))

    def require_among(self, trained: "Labels") -> None:
        """Numbers beside the training file's words could be in any order, so they are no indices."""
        unknown = [name for name in self.counts if name not in trained.counts]
        if unknown and self.are_numbers and not trained.are_numbers:
            raise self._error(
                unknown[0],
                f"the label {unknown[0]!r} is not among those of the training data, "
                f"{sorted(trained.counts)!r:.300}; spell the labels alike in both",
            )

    def _numbers(self) -> np.ndarray:
        for name in self.counts:
            if not _is_number(name) or abs(float(name)) > FLOAT32_MAX:
                raise self._error(
                    name,
                    f"the label {name!r} is not a number to regress on, such as 3.5; correct it, or for "
                    "classes train with data.label_type=class",
                )
        return np.array(list(map(float, self.names)), np.float32)

    def _error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{self.places[self.names.index(name)]}: {problem}")

    def _require_all(self) -> None:
        words = [name for name in self.counts if not _is_number(name)]
        only_gaps = len(words) < len(self.counts) and all(name.lower() in NO_NUMBER for name in words)
        if missing := [name for name in words if not name or only_gaps]:
            count = sum(self.counts[name] for name in missing)
            raise self._error(
                missing[0],
                f"there is no label under {self.key!r} ({count:,} of {len(self.names):,} records have "
                "none); give each a label, or remove it",
            )

    def _are_measurements(self) -> bool:
        return any(
            DECIMAL_COMMA.fullmatch(name) or (_is_number(name) and not float(name).is_integer())
            for name in self.counts
        )

    def _refuse_doubtful_classes(self) -> None:
        if len(self.counts) > max(MANY_CLASSES, len(self.names) / 2):
            raise ValueError(
                f"the {len(self.names):,} records have {len(self.counts):,} different labels under "
                f"{self.key!r}; check data.label_key, or set data.label_type to number or class"
            )
        spellings: dict[str, str] = {}
        for name in self.counts:
            plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
            if (first := spellings.setdefault(plain, name)) != name:
                raise self._error(
                    name,
                    f"the label {name!r} is spelled {first!r} elsewhere; use one spelling, or keep the two "
                    "apart with data.label_type=class",
                )

    def refuse_header(self) -> None:
        """Raise if the first row of a table that is said to have no header looks like one."""
        first = self.names[0]
        others_are_usual = all(
            count > 1 or _is_number(name) for name, count in self.counts.items() if name != first
        )
        is_alone = self.counts[first] == 1 and len(self.counts) > 2
        if first and is_alone and not _is_number(first) and others_are_usual:
            raise ValueError(
                f"{self.places[0]} looks like a header, since no other row has the label {first!r}; "
                "give the columns' names in place of their numbers, or move the row down"
            )
