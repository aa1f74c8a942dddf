"""Writes what `megapos eval --predictions` has found, in the format that the file's name asks for."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

DELIMITERS = {".csv": ",", ".tsv": "\t"}


def check_new_file(name: str) -> None:
    """Refuse it before the work is done."""
    path = Path(name).expanduser()
    if path.exists():
        raise ValueError(f"--predictions {name} exists, and eval never overwrites; name a new file")
    if not path.parent.is_dir():
        raise ValueError(f"--predictions {name} is in a folder that does not exist; make that first")


def write_predictions(name: str, records: Sequence[dict[str, Any]]) -> None:
    """A table for `.csv` and `.tsv`, an array for `.json`, and otherwise JSON Lines."""
    path = Path(name).expanduser()
    suffix = path.suffix.lower()
    with path.open("x", encoding="utf-8", errors="backslashreplace", newline="") as file:
        if suffix in DELIMITERS:
            table = csv.DictWriter(file, list(records[0]), delimiter=DELIMITERS[suffix], lineterminator="\n")
            table.writeheader()
            table.writerows(records)
        elif suffix == ".json":
            json.dump(records, file, ensure_ascii=False, indent=1)
        else:
            file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
