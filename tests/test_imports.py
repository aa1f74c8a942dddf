"""Imports point one way. The source is read, not run, so imports inside functions count too."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# From the top down. A folder imports only from later levels, and so not from another one on its own level.
TRAINER = [["commands"], ["tools"], ["run"], ["storage"], ["engine"], ["launch"], ["settings"]]
LIBRARY = [["tasks"], ["models"], ["optim", "data"], ["layers"], ["parallel"]]
LEVELS = [
    ["megapos.train"],  # the files directly in train/, which are its entry points
    *([f"megapos.train.{folder}" for folder in level] for level in TRAINER),
    ["megapos.api"],  # also what `from megapos import GPT` goes through
    *([f"megapos.{folder}" for folder in level] for level in LIBRARY),
    ["megapos"],  # the other files directly in megapos/, which every folder may use
]
DEPTH = {part: depth for depth, level in enumerate(LEVELS) for part in level}
ONLY_IN = {"deepspeed": "megapos.train.engine", "hydra": "megapos.train", "omegaconf": "megapos.train"}


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def part_of(name):
    """The entry of `LEVELS` that a dotted name belongs to."""
    part = max((part for part in DEPTH if is_within(name, part)), key=len)
    if part == "megapos":
        first = [*name.split("."), "__init__"][1]
        if first == "__init__" or not (ROOT / "megapos" / f"{first}.py").exists():
            return "megapos.api"
    return part


def imported_names(source, package):
    """Each import's line and dotted name. In a file that imports by name, such strings count too."""
    tree = ast.parse(source)
    imports_by_name = "import_module(" in source or "__import__(" in source
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)
        elif imports_by_name and isinstance(node, ast.Constant) and isinstance(node.value, str):
            words = node.value.strip(".").split(".")
            is_module = node.value.startswith((".", "megapos.")) or words[0] in ONLY_IN
            if is_module and all(word.isidentifier() for word in words):
                yield node.lineno, resolve_name(node.value, package)


def violations(module, source):
    own = part_of(module)
    for line, name in imported_names(source, module.rpartition(".")[0]):
        top = name.partition(".")[0]
        if top == "megapos":
            allowed = part_of(name) == own or DEPTH[part_of(name)] > DEPTH[own]
        else:
            allowed = is_within(module, ONLY_IN.get(top, "megapos"))
        if not allowed:
            yield f"{module}, line {line}, imports {name}"


def source_files():
    for folder, package in {"megapos": "megapos", "train": "megapos.train"}.items():
        for path in sorted((ROOT / folder).rglob("*.py")):
            yield package, path.relative_to(ROOT / folder).with_suffix("").parts, path


def test_every_folder_has_its_level():
    folders = {f"{package}.{parts[0]}" for package, parts, _ in source_files() if len(parts) > 1}
    assert folders <= DEPTH.keys()


def test_each_folder_imports_only_from_those_below_it():
    found = []
    for package, parts, path in source_files():
        found += violations(".".join([package, *parts]), path.read_text())
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("megapos.layers.x", "def f():\n    from megapos.models.gpt import GPT"),
        ("megapos.layers.x", "from megapos import GPT"),
        ("megapos.layers.x", "import megapos"),
        ("megapos.optim.x", "from ..data import batch"),
        ("megapos.hub", "import megapos.data.batch"),
        ("megapos.models.x", "from megapos import tasks"),
        ("megapos.models.x", "from megapos.train.settings import config"),
        ("megapos.data.x", "import hydra"),
        ("megapos.train.run.x", "import_module('deepspeed')"),
        ("megapos.train.launch.x", "import_module('..run.loop', __package__)"),
        ("megapos.train.commands.x", "from ..cli import main"),
        ("megapos.train.engine.x", "from .. import storage"),
    ],
)
def test_an_import_against_the_direction_is_found(module, source):
    assert len(list(violations(module, source))) == 1
