"""From a `DataConfig` to the batches of a run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .batch import Batch
from .cache import cache_folder, tokenized
from .config import DataConfig
from .corpus import Corpus
from .default_corpus import default_corpus
from .indexed import BIN, IDX, Metadata, beside, open_token_file
from .objectives import CausalLM, MaskedLM, Objective
from .order import keyed_hash, sample_order, seed_key
from .sources import Source, find_sources, refuse_repeats
from .token_file import TokenFile
from .tokenizer import Tokenizer, load_tokenizer

DEFAULT_VAL_FRACTION, DEFAULT_VAL_TOKENS = 0.02, 1_000_000


def tokenizer_for(config: DataConfig) -> Tokenizer:
    """The tokenizer that `config` states, or else the one that prepared its files, or else `bytes`."""
    settings = {"data.train": config.train, "data.val": config.val}
    sources = [s for key, value in settings.items() if value is not None for s in find_sources(key, value)]
    if config.tokenizer is None:
        for path in (path for source in sources for path in source.paths):
            if path.suffix == BIN and (record := Metadata.load(path)):
                try:
                    return load_tokenizer(record.tokenizer, config.end_of_text or record.end_of_text)
                except ValueError as error:
                    raise ValueError(f"{error}; it wrote {path}, so set data.tokenizer to a copy") from None
    return load_tokenizer(config.tokenizer or "bytes", config.end_of_text)


def knows_tokenizer(config: DataConfig) -> bool:
    """False for token files that record no tokenizer and have not been given one: their ids are not text."""
    return _tokenizer_is_known(_train_sources(config), config)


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
        sources = _train_sources(config) if config.val is None else find_sources("data.val", config.val)
        objective = _objective(sources, config, tokenizer, context, masked, vocab_size)
        corpora = [_open(source, config, tokenizer, vocab_size) for source in sources]
        return cls(corpora, objective, config.val_samples)

    def batch(self, first_sample: int, count: int) -> Batch:
        """`count` rows. What lies past the end is padding, which has no targets and is not attended to."""
        numbers = np.array(
            [i * self._windows // self.samples for i in range(first_sample, first_sample + count)]
        )
        sources = np.searchsorted(self._edges, numbers, side="right") - 1
        windows = [
            (self.corpora[source], int(number - self._edges[source]))
            for source, number in zip(sources, numbers, strict=True)
            if number < self._windows
        ]
        return self._objective.batch(windows, keyed_hash(seed_key(0), numbers), first_sample)


class Dataset:
    """The endless training stream of a run, and its validation split.

    Making one opens and checks every file, and tokenizes raw text that is not in the cache yet.

    Attributes:
        identity: describes by content, in JSON's types, all that the training batches take from the data.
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
        train = _train_sources(config)
        val = [] if config.val is None else find_sources("data.val", config.val)
        refuse_repeats(train + val)
        self._objective = objective = _objective(train + val, config, tokenizer, context, masked, vocab_size)
        self._corpora = [_open(source, config, tokenizer, vocab_size) for source in train]
        held_out = [_open(source, config, tokenizer, vocab_size) for source in val]
        if not val:
            splits = [corpus.split(_held_out(len(corpus), config.val_fraction)) for corpus in self._corpora]
            self._corpora, held_out = [rest for rest, _ in splits], [end for _, end in splits]
        for corpus in self._corpora:
            if len(corpus) < objective.width:
                raise ValueError(
                    f"{corpus.name} is too short: it has {len(corpus)} tokens to train on, and "
                    f"model.context={context} needs {objective.width}; give more text or a shorter context"
                )
        self._sizes = np.array([objective.count(corpus, partial=False) for corpus in self._corpora])
        self._weights = [source.weight for source in train]
        self._seed = seed
        self.validation = Validation(held_out, objective, config.val_samples)
        self.validation_samples = self.validation.samples
        self.identity: dict[str, Any] = {
            "tokenizer": tokenizer.identity,
            "train": [corpus.identity for corpus in self._corpora],
            "weights": [round(weight / sum(self._weights), 12) for weight in self._weights],
            "isolate_documents": objective.isolate,
            "end_of_text_id": objective.end_of_text_id if masked or objective.isolate else None,
            "mask_rate": config.mask_rate if masked else None,
        }

    def train_batch(self, first_sample: int, count: int) -> Batch:
        """Samples `first_sample` onwards. Any split into calls gives the same rows, at the same cost."""
        positions = np.arange(first_sample, first_sample + count)
        sources, samples, keys = sample_order(positions, self._sizes, self._weights, self._seed)
        corpora = [self._corpora[source] for source in sources.tolist()]
        return self._objective.batch(list(zip(corpora, samples.tolist(), strict=True)), keys, first_sample)

    def validation_batch(self, first_sample: int, count: int) -> Batch:
        """`count` rows of the validation split, padded past its end."""
        return self.validation.batch(first_sample, count)


def _train_sources(config: DataConfig) -> list[Source]:
    if config.train is None:
        return [Source("the default corpus", 1, [[default_corpus(cache_folder(config))]], text_key="text")]
    return find_sources("data.train", config.train)


def _held_out(tokens: int, fraction: float | None) -> int:
    default = min(DEFAULT_VAL_FRACTION * tokens, DEFAULT_VAL_TOKENS)
    return max(round(default if fraction is None else fraction * tokens), 2)


def _open(source: Source, config: DataConfig, tokenizer: Tokenizer, vocab_size: int) -> Corpus:
    text_key, cache = source.text_key or config.text_key, cache_folder(config)
    try:
        files = [
            _open_file(path, tokenizer, vocab_size)
            for entry in source.entries
            for path in (entry if entry[0].suffix == BIN else [tokenized(entry, tokenizer, text_key, cache)])
        ]
    except ValueError as error:
        raise ValueError(f"{source.name}: {error}") from None
    if not any(map(len, files)):
        raise ValueError(f"{source.name} has no tokens; copy or prepare it again")
    return Corpus(source.name, files, vocab_size, 0, sum(map(len, files)))


def _open_file(path: Path, tokenizer: Tokenizer, vocab_size: int) -> TokenFile:
    record = Metadata.load(path)
    if record and record.tokenizer_identity != tokenizer.identity:
        raise ValueError(
            f"{path} was written by tokenizer {record.tokenizer} (ending documents in {record.end_of_text}), "
            f"which differs from {tokenizer.name} ({tokenizer.end_of_text}); "
            "set data.tokenizer and data.end_of_text to match, or prepare the data again"
        )
    file = open_token_file(path)
    file.check(vocab_size)
    return file


def _objective(
    sources: list[Source],
    config: DataConfig,
    tokenizer: Tokenizer,
    context: int,
    masked: bool,
    vocab_size: int,
) -> Objective:
    isolate = masked if config.isolate_documents is None else config.isolate_documents
    known = _tokenizer_is_known(sources, config)
    end_of_text_id = tokenizer.end_of_text_id if known else None
    if not masked:
        return CausalLM(context, isolate, end_of_text_id)
    if not known:  # then the model's last id serves as [MASK]
        return MaskedLM(
            context, isolate, None, config.mask_rate, vocab_size, {vocab_size - 1}, vocab_size - 1
        )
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
    return MaskedLM(
        context,
        isolate,
        end_of_text_id,
        rate=config.mask_rate,
        vocab_size=tokenizer.vocab_size,
        special_ids=tokenizer.special_ids,
        mask_id=tokenizer.mask_id,
        start_id=tokenizer.start_id,
    )


def _tokenizer_is_known(sources: list[Source], config: DataConfig) -> bool:
    """False for token files that nobody has named a tokenizer for. Raises if the run cannot do without."""
    paths = [path for source in sources for path in source.paths]
    tokens = [path for path in paths if path.suffix == BIN]
    if config.tokenizer is not None or not tokens or any(map(Metadata.load, tokens)):
        return True
    way_out = "set data.tokenizer to the one that wrote it"
    if len(tokens) < len(paths):
        raise ValueError(
            f"{tokens[0]} records no tokenizer, and the text beside it needs the same; {way_out}"
        )
    for path in tokens:
        if config.isolate_documents and not beside(path, IDX).exists():
            raise ValueError(f"data.isolate_documents needs the end-of-text token of {path}; {way_out}")
    return False
