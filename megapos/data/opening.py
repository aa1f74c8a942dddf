"""Opens the corpora that a `DataConfig` names, and refuses files that do not go with its settings."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .cache import cache_folder, tokenized
from .config import DataConfig
from .corpus import Corpus
from .default_corpus import default_corpus
from .formats import IDX, beside, is_token_file, require_records
from .indexed import IndexedFile, Metadata, open_token_file
from .sources import CorpusFiles, find_sources
from .token_file import TokenFile
from .tokenizer import Tokenizer


def train_sources(config: DataConfig) -> list[CorpusFiles]:
    if config.train is None:
        return [CorpusFiles("the default corpus", 1, [[default_corpus(cache_folder(config))]], built_in=True)]
    return find_sources("data.train", config.train)


def val_sources(config: DataConfig) -> list[CorpusFiles]:
    return [] if config.val is None else find_sources("data.val", config.val)


def open_corpus(source: CorpusFiles, config: DataConfig, tokenizer: Tokenizer, vocab_size: int) -> Corpus:
    """Check every file, and tokenize raw text that is not in the cache yet."""
    options = config.text_options
    if source.built_in:
        options = replace(options, text_key="text", format=None)
    files: list[TokenFile] = []
    origins: dict[Path, str] = {}
    try:
        for entry in source.entries:
            if is_token_file(entry[0]):
                opened = [_open_file(path, config, tokenizer, vocab_size) for path in entry]
                hashes = [file.digest for file in opened]
            else:
                path, hashes = tokenized(entry, tokenizer, options, cache_folder(config))
                opened = [_open_file(path, config, tokenizer, vocab_size)]
            files += opened
            origins |= zip(entry, hashes, strict=True)
    except ValueError as error:
        raise ValueError(f"{source.name}: {error}") from None
    if not any(map(len, files)):
        raise ValueError(f"{source.name} has no tokens; copy or prepare it again")
    return Corpus(source.name, files, vocab_size, 0, sum(map(len, files)), origins)


def _open_file(path: Path, config: DataConfig, tokenizer: Tokenizer, vocab_size: int) -> TokenFile:
    if record := Metadata.load(path):
        if not tokenizer.has_identity(record.tokenizer_identity):
            raise ValueError(
                f"{path} was written by tokenizer {record.tokenizer} (ending documents in "
                f"{record.end_of_text}), which differs from {tokenizer.name} ({tokenizer.end_of_text}); "
                "set data.tokenizer and data.end_of_text to match, or prepare the data again"
            )
        if record.opening_ids and not config.start_token:
            raise ValueError(
                f"data.start_token=false, but {path} has start tokens; prepare it with --no-start-token"
            )
        if record.spelled_special_tokens and config.special_tokens == "text":
            raise ValueError(
                f"data.special_tokens=text, but they were parsed for {path}; "
                "prepare it with --special-tokens text"
            )
    file = open_token_file(path, config.token_dtype, cache_folder(config))
    file.check(vocab_size)
    return file


def refuse_unused_settings(sources: Sequence[CorpusFiles], config: DataConfig) -> None:
    """Raise for a stated key, format or width that applies to none of the files."""
    paths = [path for source in sources if not source.built_in for path in source.paths]
    if config.text_key != DataConfig.text_key:
        if not paths:
            raise ValueError(
                f"data.text_key={config.text_key} would go unused; name your files in data.train"
            )
        require_records(paths, f"data.text_key={config.text_key}", config.format)
    if config.format and all(map(is_token_file, paths)):
        raise ValueError(
            f"data.format={config.format} would go unused, as no raw file is named; leave it out"
        )
    if config.token_dtype:
        dtypes = {
            open_token_file(path, config.token_dtype, cache_folder(config)).dtype.name
            for path in filter(is_token_file, paths)
        }
        if config.token_dtype not in dtypes:
            raise ValueError(
                f"data.token_dtype={config.token_dtype} would go unused: it is for .bin files that have no "
                "header and no index; leave it out"
            )


def refuse_copies(train: Sequence[Corpus], val: Sequence[Corpus]) -> None:
    """Raise if validation has a copy of a training file, or the same tokens in another format."""

    def contents(corpus: Corpus) -> dict[str, Path | str]:
        tokens: dict[str, Path | str] = {file.digest: corpus.name for file in corpus.files if len(file)}
        return tokens | {digest: path for path, digest in corpus.origins.items() if path.stat().st_size}

    trained_on = {digest: name for corpus in train for digest, name in contents(corpus).items()}
    for corpus in val:
        for digest, name in contents(corpus).items():
            if digest in trained_on:
                raise ValueError(
                    f"{name}, for validation, has the same content as {trained_on[digest]}, for training; "
                    "validate on other data (data.val=null holds out the corpus's end)"
                )


def tokenizer_is_known(sources: Sequence[CorpusFiles], config: DataConfig) -> bool:
    """False for token files that nobody has named a tokenizer for. Raises if the run cannot do without."""
    paths = [path for source in sources for path in source.paths]
    tokens = list(filter(is_token_file, paths))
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


def corpus_notes(corpus: Corpus, config: DataConfig, tokenizer: Tokenizer, masked: bool) -> list[str]:
    """What the user should hear about a corpus."""
    records = [file.metadata for file in corpus.files if isinstance(file, IndexedFile) and file.metadata]
    notes = []
    if spelled := sum(record.spelled_special_tokens for record in records):
        notes.append(
            f"{corpus.name} spells {spelled:,} special token{'s' if spelled > 1 else ''}, each read as that "
            "token; data.special_tokens=text reads them as text."
        )
    wants_start = tokenizer.opening_ids and config.start_token and not masked
    if wants_start and not all(record.opening_ids for record in records):
        notes.append(
            f"{corpus.name} was prepared without {tokenizer.decode(tokenizer.opening_ids)}, which prompts "
            "begin with; prepare it again to train on that, or set data.start_token=false."
        )
    return notes
