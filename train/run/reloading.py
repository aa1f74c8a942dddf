"""Reloads the user's modules that were edited between two calls of `fit`.

A new rank imports them from their files, while the calling process has them in memory. Without this, one
rank would train the old code and two ranks the new.
"""

import ast
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from ..settings.config import Config, load_target
from ..storage.run_folder import RunFolder
from .resume import make_request

_loaded_sources: dict[str, bytes] = {}  # by module, the text of the code that is in memory


def reload_edited(command: Config, stated: Collection[str]) -> None:
    """Bring up to date the modules of the job's own classes, and the user's modules that those import."""
    importlib.invalidate_caches()
    for target in _job_config(command, stated).targets().values():
        _refresh_all(_modules_behind(target))
        with suppress(ImportError, AttributeError, ValueError):  # preparing the job will report it
            load_target(target)
        _refresh_all(_modules_behind(target))  # this notes the sources of those that were just imported


def _job_config(command: Config, stated: Collection[str]) -> Config:
    """A run that is resumed keeps the classes for which the command names no others."""
    if command.run_dir and (run := RunFolder(Path(command.run_dir).expanduser())).holds_run():
        checkpoint, _ = run.newest_checkpoint(lambda found: [])
        return make_request(command, stated, run, checkpoint).config
    return command


def _modules_behind(target: str) -> list[str]:
    """For a class of the running script, they are the modules from which the script has taken anything."""
    names = _with_parents(target.replace(":", "."))
    if names[0] != "__main__":
        return names
    used = [value for value in vars(sys.modules["__main__"]).values() if _is_code(value)]
    return [module.__name__ for module in map(inspect.getmodule, used) if module]


def _is_code(value: object) -> bool:
    return inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value)


def _refresh_all(names: list[str]) -> None:
    reloaded: dict[str, bool] = {}

    def refresh(name: str) -> bool:
        """Reload a module if it has changed, or if one that it imports has. Returns whether it did."""
        module = sys.modules.get(name)
        if name in reloaded or module is None or not _is_users(name, module):
            return reloaded.get(name, False)
        reloaded[name] = False  # modules may import each other
        path = _source_path(name, module)
        source = path.read_bytes()
        imports_reloaded = [refresh(imported) for imported in _imports(source, path, module)]
        if any(imports_reloaded) or _has_changed(name, module, path, source):
            # Python trusts its compiled copy after an edit that keeps the size, within the same second.
            with suppress(OSError):
                Path(importlib.util.cache_from_source(str(path))).unlink()
            importlib.reload(module)
            reloaded[name] = True
        _loaded_sources[name] = source
        return reloaded[name]

    for name in names:
        refresh(name)


def _is_users(name: str, module: ModuleType) -> bool:
    """Whether it is a source file that is neither installed nor still being imported."""
    path, spec = Path(getattr(module, "__file__", None) or ""), getattr(module, "__spec__", None)
    return (
        path.suffix == ".py"
        and spec is not None
        and not getattr(spec, "_initializing", False)
        and name.partition(".")[0] not in {"megapos", "__main__", *sys.stdlib_module_names}
        and {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        and _source_path(name, module).is_file()
    )


def _source_path(name: str, module: ModuleType) -> Path:
    """The file that an import would read now, which a change of folder or of `sys.path` can make another."""
    package = sys.modules.get(name.rpartition(".")[0])
    spec = PathFinder.find_spec(name, getattr(package, "__path__", None))
    return Path(spec.origin if spec and spec.origin else str(module.__file__))


def _has_changed(name: str, module: ModuleType, path: Path, source: bytes) -> bool:
    if path.resolve() != Path(str(module.__file__)).resolve():
        return True
    if name in _loaded_sources:
        return source != _loaded_sources[name]
    compiled = Path(importlib.util.cache_from_source(str(path)))  # written when the caller imported it
    return compiled.exists() and compiled.stat().st_mtime < path.stat().st_mtime


def _imports(source: bytes, path: Path, module: ModuleType) -> Iterator[str]:
    """Every name in its import statements that could be a module."""
    for node in ast.walk(ast.parse(source, path)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _with_parents(alias.name)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package, in code that never runs
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
                for alias in node.names:
                    yield from _with_parents(f"{base}.{alias.name}")


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
