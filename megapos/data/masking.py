"""Chooses and hides the tokens that masked language modelling predicts."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .batch import IGNORE
from .order import keyed_hash
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class Masking:
    """BERT's rule. Of the chosen tokens, 80% become `[MASK]`, 10% a random token and 10% stay.

    Attributes:
        mask_rate: the chance that a token is chosen. As in BERT, a row has at least one.
        vocab_size: random tokens are below this.
        special_ids: are never chosen, and never put in as a random token.
        mask_id: stands in for a hidden token.
    """

    mask_rate: float
    vocab_size: int
    special_ids: Collection[int]
    mask_id: int

    @classmethod
    def of(cls, tokenizer: Tokenizer | None, mask_rate: float, vocab_size: int) -> "Masking":
        """For a model of `vocab_size` ids. With no tokenizer, its last id serves as `[MASK]`."""
        if tokenizer is None:
            return cls(mask_rate, vocab_size, {vocab_size - 1}, vocab_size - 1)
        if tokenizer.mask_id is None:
            raise ValueError(
                f"data.tokenizer={tokenizer.name} has no [MASK] token, which masked LM needs; "
                "use bytes, or a BERT tokenizer such as google-bert/bert-base-uncased"
            )
        if vocab_size < tokenizer.vocab_size:
            raise ValueError(
                f"model.vocab_size={vocab_size} is too small for masked LM, which may put in any token of "
                f"{tokenizer.name}; use {tokenizer.vocab_size} or more"
            )
        return cls(mask_rate, tokenizer.vocab_size, tokenizer.special_ids, tokenizer.mask_id)

    def hide(self, tokens: np.ndarray, allowed: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Hide some of the `[rows, length]` tokens in place, among those `allowed`, and return the targets.

        Each row's choices follow from its entry in `keys`.
        """
        bits = keyed_hash(keys[:, None], np.arange(tokens.shape[1]))
        eligible = allowed & ~self._is_special.take(tokens, mode="clip")
        score = bits / 2.0**64
        score[~eligible] = np.inf
        chosen = np.flatnonzero(eligible & (score <= np.maximum(self.mask_rate, score.min(1, keepdims=True))))

        bits, hidden = bits.take(chosen), tokens.take(chosen)
        targets = np.full_like(tokens, IGNORE)
        targets.put(chosen, hidden)
        tenth = keyed_hash(bits, 0) % 10
        random = self._ordinary_ids[keyed_hash(bits, 1) % len(self._ordinary_ids)]
        tokens.put(chosen, np.where(tenth < 8, self.mask_id, np.where(tenth == 8, random, hidden)))
        return targets

    @cached_property
    def _is_special(self) -> np.ndarray:
        """For each id. The last entry, False, stands for those of a model that has more ids."""
        return np.isin(np.arange(self.vocab_size + 1), list(self.special_ids))

    @cached_property
    def _ordinary_ids(self) -> np.ndarray:
        return np.setdiff1d(np.arange(self.vocab_size), list(self.special_ids))
