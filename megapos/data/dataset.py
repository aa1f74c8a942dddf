"""From a `DataConfig` to the batches of a run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .batch import Batch
from .cache import cache_folder
from .config import DataConfig
from .corpus import Corpus
from .formats import is_token_file
from .framing import Frame
from .indexed import Metadata
from .masking import Masking
from .objectives import CausalObjective, FramedMaskedObjective, MaskedObjective, Objective
from .opening import (
    corpus_notes,
    open_corpus,
    refuse_copies,
    refuse_unused_settings,
    tokenizer_is_known,
    train_sources,
    val_sources,
)
from .order import keyed_hash, sample_order, seed_key
from .sources import CorpusFiles, find_sources, refuse_repeats
from .tokenizer import Tokenizer, load_tokenizer

DEFAULT_VAL_FRACTION, DEFAULT_VAL_TOKENS = 0.02, 1_000_000


def tokenizer_for(config: DataConfig) -> Tokenizer:
    """The tokenizer that `config` states, or else the one that prepared its files, or else `bytes`."""
    settings = {"data.train": config.train, "data.val": config.val}
    sources = [s for key, value in settings.items() if value is not None for s in find_sources(key, value)]
    if config.tokenizer is None:
        for path in (path for source in sources for path in source.paths):
            if is_token_file(path) and (record := Metadata.load(path)):
                try:
                    return load_tokenizer(record.tokenizer, config.end_of_text or record.end_of_text)
                except ValueError as error:
                    raise ValueError(f"{error}; it wrote {path}, so set data.tokenizer to a copy") from None
    return load_tokenizer(config.tokenizer or "bytes", config.end_of_text)


def knows_tokenizer(config: DataConfig) -> bool:
    """False for token files, or a dataset of the user's, whose tokenizer is neither recorded nor named."""
    if config._target_ is not None:
        return config.tokenizer is not None
    return tokenizer_is_known(train_sources(config), config)


def known_tokenizer(config: DataConfig) -> Tokenizer | None:
    """The tokenizer to keep with a model that trains on this data, or None if its ids are not text."""
    return tokenizer_for(config) if knows_tokenizer(config) else None


class Validation:
    """One pass over some corpora, in order, with the same masks every time and for every seed.

    Attributes:
        samples: the number of windows, the last partial one of each corpus included.
    """

    def __init__(self, corpora: Sequence[Corpus], objective: Objective, cap: int | None = None) -> None:
        self.corpora = corpora
        self._objective = objective
        self._edges = np.cumsum([0, *(objective.count(corpus, partial=True) for corpus in corpora)])
        self._windows = int(self._edges[-1])
        if not self._windows:
            raise ValueError(f"{corpora[0].name} has too few tokens to predict any; give it more text")
        self.samples = min(self._windows, cap or self._windows)

    @classmethod
    def open(
        cls, config: DataConfig, tokenizer: Tokenizer, *, context: int, masked: bool, vocab_size: int
    ) -> "Validation":
        """All of `config.val`, or all of `config.train` if that is unset, with nothing kept for training."""
        config.check()
        sources = train_sources(config) if config.val is None else val_sources(config)
        objective = _objective(sources, config, tokenizer, context, masked, vocab_size)
        corpora = [open_corpus(source, config, tokenizer, vocab_size) for source in sources]
        return cls(corpora, objective, config.val_samples)

    def batch(self, first_sample: int, count: int) -> Batch:
        """`count` rows, or fewer at the end."""
        stop = min(first_sample + count, self.samples)
        numbers = np.array([i * self._windows // self.samples for i in range(first_sample, stop)], np.int64)
        owners = np.searchsorted(self._edges, numbers, side="right") - 1
        windows = [
            (self.corpora[owner], int(number - self._edges[owner]))
            for owner, number in zip(owners, numbers, strict=True)
        ]
        return self._objective.batch(windows, keyed_hash(seed_key(0), numbers), first_sample)


class Dataset:
    """The endless training stream of a run, and its validation split.

    Making one opens and checks every file, and tokenizes raw text that is not in the cache yet.

    Attributes:
        config, tokenizer: what it was made with.
        corpora: the part of each corpus that is trained on.
        identity: describes by content, in JSON's types, all that the batches take from the data. Its
            `tokenizer` is None for token files with no known tokenizer. `resume.describe_data` adds names.
        notes: sentences for the user, such as how many special tokens the text spells.
        validation_samples: how many rows one validation has.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as cache:
    ...     config = DataConfig(cache_dir=cache)
    ...     data = Dataset(config, tokenizer_for(config), context=64, masked=False, seed=0, vocab_size=258)
    ...     data.train_batch(first_sample=10**12, count=4).tokens.shape
    torch.Size([4, 64])
    """

    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        *,
        context: int,
        masked: bool,
        seed: int,
        vocab_size: int,
    ) -> None:
        config.check()
        train = train_sources(config)
        val = val_sources(config)
        refuse_repeats(train + val)
        refuse_unused_settings(train + val, config)
        self._objective = objective = _objective(train + val, config, tokenizer, context, masked, vocab_size)
        self.corpora = [open_corpus(source, config, tokenizer, vocab_size) for source in train]
        held_out = [open_corpus(source, config, tokenizer, vocab_size) for source in val]
        refuse_copies(self.corpora, held_out)
        opened = self.corpora + held_out
        self.notes = [note for corpus in opened for note in corpus_notes(corpus, config, tokenizer, masked)]
        if not val:
            splits = [corpus.split(_held_out(len(corpus), config.val_fraction)) for corpus in self.corpora]
            self.corpora, held_out = [rest for rest, _ in splits], [end for _, end in splits]
        for corpus in self.corpora:
            if len(corpus) < objective.width:
                raise ValueError(
                    f"{corpus.name} is too short: it has {len(corpus)} tokens to train on, and "
                    f"model.context={context} needs {objective.width}; give more text or a shorter context"
                )
        self._sizes = np.array([objective.count(corpus, partial=False) for corpus in self.corpora])
        self._weights = [source.weight for source in train]
        self.config, self.tokenizer, self._seed = config, tokenizer, seed
        self.validation = Validation(held_out, objective, config.val_samples)
        self.validation_samples = self.validation.samples
        self.identity: dict[str, Any] = {
            "tokenizer": None if objective.end_of_text_id is None else tokenizer.identity,
            "train": [corpus.identity for corpus in self.corpora],
            "val": [corpus.identity for corpus in held_out] if val else None,
            "weights": [round(weight / sum(self._weights), 12) for weight in self._weights],
            "isolate_documents": objective.isolate,
            "end_of_text_id": objective.end_of_text_id if masked or objective.isolate else None,
            "mask_rate": config.mask_rate if masked else None,
        }

    def train_batch(self, first_sample: int, count: int) -> Batch:
        """Samples `first_sample` onwards. Any split into calls gives the same rows, at the same cost."""
        positions = np.arange(first_sample, first_sample + count)
        sources, samples, keys = sample_order(positions, self._sizes, self._weights, self._seed)
        corpora = [self.corpora[source] for source in sources.tolist()]
        return self._objective.batch(list(zip(corpora, samples.tolist(), strict=True)), keys, first_sample)

    def validation_batch(self, first_sample: int, count: int) -> Batch:
        """`count` rows of the validation split, or fewer at its end."""
        return self.validation.batch(first_sample, count)


def _held_out(tokens: int, fraction: float | None) -> int:
    default = min(DEFAULT_VAL_FRACTION * tokens, DEFAULT_VAL_TOKENS)
    return max(round(default if fraction is None else fraction * tokens), 2)


def _objective(
    sources: list[CorpusFiles],
    config: DataConfig,
    tokenizer: Tokenizer,
    context: int,
    masked: bool,
    vocab_size: int,
) -> Objective:
    isolate = masked if config.isolate_documents is None else config.isolate_documents
    known = tokenizer_is_known(sources, config)
    end_of_text_id = tokenizer.end_of_text_id if known else None
    if not masked:
        return CausalObjective(context, isolate, end_of_text_id)
    masking = Masking.of(tokenizer if known else None, config.mask_rate, vocab_size)
    frame = Frame(tokenizer.opening_ids, tokenizer.closing_ids, tokenizer.end_of_text_id)
    if not known or not len(frame):
        return MaskedObjective(context, isolate, end_of_text_id, masking)
    if context <= len(frame):
        raise ValueError(
            f"model.context={context} leaves no room for text within the {len(frame)} tokens that "
            f"{tokenizer.name} puts around it; use {len(frame) + 1} or more"
        )
    return FramedMaskedObjective(context, isolate, end_of_text_id, masking, frame, cache_folder(config))
