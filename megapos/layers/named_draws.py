"""Initial weights that depend on the seed and on each layer's name alone.

Then a pipeline stage can draw its own layers only, and a changed model keeps the initial weights of all that
it did not change, so that a comparison with the baseline measures the change and nothing else.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import nn

from megapos.layers.init import derive_seed, seeded

CPU = torch.device("cpu")
Constructor = TypeVar("Constructor", bound=Callable[..., None])


@dataclass
class _Scope:
    """`name` is that of the module being built. A second copy in it, such as an expert, gets another seed."""

    seed: int
    name: str
    copies: int = 0

    @property
    def current_seed(self) -> int:
        return derive_seed(self.seed, "copy", self.copies) if self.copies else self.seed


_scope: ContextVar[_Scope | None] = ContextVar("scope", default=None)


@contextmanager
def named_draws(seed: int, name: str = "") -> Iterator[None]:
    """Build the module of this name here, on the CPU. Torch's own generator is seeded for it too."""
    token = _scope.set(_Scope(seed, name))
    try:
        with CPU, seeded(CPU, seed, *([name] if name else [])):
            yield
    finally:
        _scope.reset(token)


def own_part(name: str) -> Any:
    """The context in which a `draws_by_name` constructor calls a user's, which may need real tensors."""
    scope = _scope.get()
    return nullcontext() if scope is None else named_draws(scope.current_seed, name)


def draws_by_name(constructor: Constructor) -> Constructor:
    """For an `__init__` that leaves all initial values to its layers' `reset_parameters`.

    Inside `named_draws` it returns with the weights drawn by name, and a subclass can go on to change them.
    """

    @functools.wraps(constructor)
    def construct(self: nn.Module, *arguments: Any, **options: Any) -> None:
        scope = _scope.get()
        if scope is None or torch.get_default_device().type == "meta":
            constructor(self, *arguments, **options)
            return
        device = torch.device(options.pop("device", None) or CPU)
        with torch.device("meta"):
            constructor(self, *arguments, **options)
        for name, module in children_first(self, scope.name):
            fill_blank(module, name, device, scope.current_seed)
        scope.copies += 1

    construct.works_on_meta = True  # type: ignore[attr-defined]
    return cast(Constructor, construct)


def works_on_meta(model_class: Any) -> bool:
    """Whether a class can be built with no memory, and have its weights drawn later by `fill_blank`."""
    return getattr(model_class.__init__, "works_on_meta", False)


def children_first(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    for key, child in module.named_children():
        yield from children_first(child, f"{name}.{key}" if name else key)
    yield name, module


def fill_blank(module: nn.Module, name: str, device: torch.device, seed: int | None) -> None:
    """Move a module whose children are there already to a device. With a seed, draw what was on meta."""
    is_blank = any(parameter.is_meta for parameter in module.parameters(recurse=False))
    # Not `to_empty`, which would wipe a weight that is tied to an earlier module's.
    module._apply(lambda t: torch.empty_like(t, device=device) if t.is_meta else t.to(device))
    if is_blank and seed is not None:
        with seeded(CPU, seed, name):
            cast(Any, module).reset_parameters()
