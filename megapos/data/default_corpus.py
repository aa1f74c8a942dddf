"""The corpus that needs no download: Python's language reference and its standard library's docstrings."""

import inspect
import json
import re
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path

from .content import cached_text

# Packages that every distribution of Python includes, unlike `tkinter` or `test`.
PACKAGES = "asyncio collections email http importlib json logging multiprocessing unittest urllib xml"
DOCSTRING = re.compile(r'(?:\A|:\n)\s*r?"""(.*?)"""', re.DOTALL)
DOCUMENT_SIZE = 1000  # characters, at least


def default_corpus(cache: Path) -> Path:
    """A JSON Lines file of about 1.5 MB, the same for every installation of one version of Python."""

    def json_lines() -> str:
        # Shuffled, so that the held-out end resembles the rest.
        documents = sorted(_documents(), key=lambda text: zlib.crc32(text.encode()))
        return "".join(json.dumps({"text": text}) + "\n" for text in documents)

    return cached_text(cache / f"python-{sys.hexversion:x}-docs.jsonl", json_lines)


def _documents() -> Iterator[str]:
    """Runs of paragraphs. Each paragraph comes once, or its repeats would leak into the held-out end."""
    seen = set()
    document = ""
    for passage in _passages():
        for paragraph in re.split(r"\n\s*\n", passage):
            words = tuple(paragraph.split())
            if words and words not in seen:
                seen.add(words)
                document += paragraph.rstrip() + "\n\n"
            if len(document) >= DOCUMENT_SIZE:
                yield document
                document = ""


def _passages() -> Iterator[str]:
    from pydoc_data.topics import topics

    yield from (topics[name] for name in sorted(topics))
    library = Path(sysconfig.get_path("stdlib"))
    for package in ["", *PACKAGES.split()]:
        for path in sorted((library / package).glob("*.py")):
            if package or path.stem in sys.stdlib_module_names:  # not what a distribution adds
                yield from map(inspect.cleandoc, DOCSTRING.findall(path.read_text("utf-8")))
