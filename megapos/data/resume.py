"""Whether data is still what a run began with.

A checkpoint stores `describe_data(data)`. A resume, a restart and `eval` open the data again, and refuse it
if `data_differences(stored, data)` lists anything. The settings of a run of version 1 must first go through
`migration.migrate_data_config`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .cache import cache_folder
from .corpus import Corpus, joint_hash
from .dataset import Dataset, Validation
from .formats import BIN, META
from .indexed import IndexedFile, Metadata

Record = Mapping[str, Any]

VERSION = 2
MOST_NAMED_FILES = 1000  # a larger corpus is named only as a whole, to keep the manifest small
# The settings that decide which tokens a corpus has.
READING = ("tokenizer", "end_of_text", "text_key", "format", "special_tokens", "start_token", "token_dtype")


def describe_data(data: Dataset) -> dict[str, Any]:
    """What a checkpoint records: `data.identity`, with the files and settings that a difference can name."""

    def names(corpus: Corpus) -> dict[str, Any]:
        files = {str(path): digest for path, digest in corpus.origins.items()}
        return {"name": corpus.name, "files": files if len(files) <= MOST_NAMED_FILES else {}}

    record = {"version": VERSION, **data.identity}
    for key, corpora in {"train": data.corpora, "val": data.validation.corpora}.items():
        if record[key] is not None:
            record[key] = [c.identity | names(c) | {"indexes": _indexes(c)} for c in corpora]
    return record | {"settings": {key: getattr(data.config, key) for key in (*READING, "val_fraction")}}


def data_differences(recorded: Record, data: Dataset) -> list[str]:
    """How `data` differs from a checkpoint's record of any version, as phrases. Moving files is no change."""
    if "class" in recorded:
        return [f"the run trained on data._target_={recorded['class']}, and not on files"]
    now, settings = describe_data(data), recorded.get("settings", {})
    is_version_1, found = "version" not in recorded, []
    if now["tokenizer"] is None:
        same_tokenizer = recorded["tokenizer"] is None or is_version_1  # which recorded `bytes` for none
    else:  # naming the tokenizer of token files later changes no token
        unknown = recorded["tokenizer"] is None
        same_tokenizer = unknown or data.tokenizer.has_identity(recorded["tokenizer"])
    if not same_tokenizer:
        found.append(f"the tokenizer, {data.tokenizer.name}, is not the one that the run began with")
    for key in ("isolate_documents", "mask_rate"):
        if recorded[key] != now[key]:
            found.append(f"data.{key} was {recorded[key]} and is {now[key]}")
    if not found and recorded["end_of_text_id"] != now["end_of_text_id"]:
        found.append(f"the end-of-text id was {recorded['end_of_text_id']} and is {now['end_of_text_id']}")
    if recorded["weights"] != now["weights"]:
        found.append(f"the weights of data.train were {recorded['weights']} and are {now['weights']}")

    changed = _corpus_differences("data.train", recorded, recorded["train"], data.corpora)
    if not is_version_1:  # which did not record validation data
        val = None if now["val"] is None else data.validation.corpora
        changed += _corpus_differences("data.val", recorded, recorded["val"], val)
    elif changed:
        changed += _kept_tokens(recorded["train"], cache_folder(data.config))
    if found or changed:
        was = {key: value for key, value in settings.items() if value != now["settings"].get(key)}
        found += [f"data.{key} was {value} and is {now['settings'].get(key)}" for key, value in was.items()]
    return found + changed


def validation_differences(recorded: Record, validation: Validation) -> list[str]:
    """The same for a run's `data.val` alone, opened with `Validation.open`."""
    if "version" not in recorded:
        return []
    return _corpus_differences("data.val", recorded, recorded["val"], validation.corpora)


def _corpus_differences(
    setting: str, recorded: Record, before: Sequence[Record] | None, corpora: Sequence[Corpus] | None
) -> list[str]:
    if before is None or corpora is None or len(before) != len(corpora):
        was = " and ".join(old.get("name", "another corpus") for old in before or ()) or f"{setting}=null"
        now = " and ".join(corpus.name for corpus in corpora or ()) or f"{setting}=null"
        return [] if before is None and corpora is None else [f"the run had {was}, and now has {now}"]
    found = []
    for old, corpus in zip(before, corpora, strict=True):
        content = corpus.identity["content"] if "version" in recorded else _version_1_content(corpus)
        if old["content"] != content:
            found.append(
                f"{corpus.name} has other tokens than the run began with{_changed_files(old, corpus)}"
            )
        elif old["stop"] != corpus.stop:
            found.append(
                f"the run used {old['stop']:,} tokens of {corpus.name}, and data.val, data.val_fraction and "
                f"data.token_dtype now give {corpus.stop:,}"
            )
        elif recorded["isolate_documents"] and old.get("indexes") not in (None, _indexes(corpus)):
            found.append(f"the index of {corpus.name} has other documents than the run began with")
    return found


def _changed_files(old: Record, corpus: Corpus) -> str:
    before, now = old.get("files", {}), {str(path): digest for path, digest in corpus.origins.items()}
    old_hashes, new_hashes = set(before.values()), set(now.values())
    changes = [f"{path} has changed" for path in before if now.get(path, before[path]) != before[path]]
    changes += [f"{path} is missing" for path in before if path not in now and before[path] not in new_hashes]
    if before:
        changes += [f"{path} is new" for path in now if path not in before and now[path] not in old_hashes]
    more = [f"and {len(changes) - 3} more"] if len(changes) > 3 else []
    return f" ({', '.join(changes[:3] + more)})" if changes else ""


def _indexes(corpus: Corpus) -> str:
    return joint_hash(file.index_digest or "" for file in corpus.files)


def _version_1_content(corpus: Corpus) -> str:
    """Version 1 hashed every token of its own files, and some stretches of those of other tools."""
    return joint_hash(
        file.digest if isinstance(file, IndexedFile) and file.metadata else file.fingerprint()
        for file in corpus.files
    )


def _kept_tokens(before: Sequence[Record], cache: Path) -> list[str]:
    """Version 1 read some text wrongly, and its tokens are the only way to go on with such a run."""
    wanted, found = {old["content"] for old in before}, []
    for path in cache.glob(f"*{META}"):
        tokens = path.with_name(path.name.removesuffix(META) + BIN)
        record = Metadata.load(tokens)
        if record and record.index_digest is None and joint_hash([record.digest]) in wanted:
            found.append(f"to go on with the tokens that it began with, name {tokens} in data.train")
    return found
