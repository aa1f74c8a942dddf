"""Runs an `init_method` on a tensor that is too large to hold, and keeps one rank's shard of the result.

The method is given a stand-in that has the full shape, and so the true fan-in and fan-out, but no memory.
When it fills the stand-in, say with `normal_`, the values are drawn a block of rows at a time. Torch's CPU
generator gives the blocks the very values that it would give the whole, and ends in the same state.

Whatever else the method does, such as indexing or the QR decomposition in `orthogonal_`, first turns the
stand-in into an ordinary tensor with the values so far. So any method is right, and is called only once.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from megapos.parallel.shard import Shard

BLOCK_ELEMENTS = 2**18
NORMAL_BATCH = 16  # `normal_` makes its values in batches, so a block must not end inside one

# Methods of a tensor that overwrite every element, and ones that change each element on its own.
RANDOM_FILLS = ("normal_", "uniform_")
CONSTANT_FILLS = ("fill_", "zero_")
CHANGES = ("add_", "sub_", "mul_", "div_", "clamp_", "clip_", "fmod_", "erfinv_")

# Functions that read only the shape and the type, or that reach the values only through the methods above.
NEEDS_NO_VALUES = {
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "nelement", "ndimension", "__len__")),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_meta")),
    *(nn.init.normal_, nn.init.uniform_, nn.init.constant_, nn.init.kaiming_uniform_),
}
GIVES_SAME_VALUES = {Tensor.detach, Tensor.data.__get__}  # type: ignore[attr-defined]


def fill_shard(parameter: Tensor, shard: Shard, init_method: Callable[[Tensor], object]) -> None:
    """Give `parameter` its shard of what `init_method` makes of an fp32 tensor of the full shape."""
    if math.prod(shard.shape) <= BLOCK_ELEMENTS or isinstance(parameter, FakeTensor):
        full = _empty(shard.shape)
    else:
        full = _empty(()).expand(shard.shape).as_subclass(_StandIn)
        full.recipe = _Recipe(parameter, shard)
    init_method(full)
    if isinstance(full, _StandIn):
        full.recipe.finish()
    else:
        shard.copy_rows(parameter, full, first_row=0)


def _empty(shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


class _Recipe:
    """The last fill of the full tensor and the changes since, from which its values can be made again."""

    def __init__(self, parameter: Tensor, shard: Shard) -> None:
        self.parameter, self.shard = parameter, shard
        self.steps: list[Callable[[Tensor], Tensor]] = []
        self.generator = torch.Generator()  # in the state that the last random fill began with

    def record(self, name: str, arguments: tuple, options: dict[str, Any]) -> None:
        """A fill happens at once, since the method may go on to use its generator. Changes wait."""
        method = getattr(Tensor, name)

        def step(tensor: Tensor, **more: Any) -> Tensor:
            return method(tensor, *arguments, **(options | more))

        if name in CHANGES:
            self.steps.append(step)
            return
        self.steps = [step]
        if name in RANDOM_FILLS:
            self.generator.set_state((options.get("generator") or torch.default_generator).get_state())
        self._write_shard()
        if name in RANDOM_FILLS:
            self.steps = [partial(step, generator=self.generator)]

    def finish(self) -> None:
        """Changes are made to the values drawn again, because the parameter may have rounded them."""
        if len(self.steps) > 1:
            self._write_shard()

    def apply(self, tensor: Tensor) -> Tensor:
        for step in self.steps:
            step(tensor)
        return tensor

    def _write_shard(self) -> None:
        for rows in _row_blocks(self.shard.shape):
            block = self.apply(_empty((len(rows), *self.shard.shape[1:])))
            self.shard.copy_rows(self.parameter, block, rows.start)


def _row_blocks(shape: tuple[int, ...]) -> Iterator[range]:
    """The last block takes the rows that are left over: `normal_` draws a very short tensor another way."""
    width = math.prod(shape[1:])
    multiple = NORMAL_BATCH // math.gcd(NORMAL_BATCH, width)
    height = multiple * max(1, BLOCK_ELEMENTS // (multiple * width))
    starts = [height * index for index in range(max(1, shape[0] // height))]
    return map(range, starts, [*starts[1:], shape[0]])


class _StandIn(Tensor):
    recipe: _Recipe

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in GIVES_SAME_VALUES:
            return args[0]
        if func not in NEEDS_NO_VALUES:
            for argument in tree_leaves((args, kwargs)):
                if isinstance(argument, cls):
                    argument.become_ordinary()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def become_ordinary(self) -> None:
        recipe = self.__dict__.pop("recipe")
        self.__class__ = Tensor  # type: ignore[assignment]
        self.data = recipe.apply(_empty(recipe.shard.shape))

    def elementwise(self, name: str, *arguments: Any, **options: Any) -> Tensor:
        # A tensor among the arguments would have to be cut into blocks too. And an argument, as in
        # `t.div_(t.norm().item())`, may have made `self` ordinary since this method was looked up.
        has_tensor = any(isinstance(value, Tensor) for value in (*arguments, *options.values()))
        if has_tensor or not isinstance(self, _StandIn):
            return getattr(Tensor, name)(self, *arguments, **options)
        self.recipe.record(name, arguments, options)
        return self


for _name in (*RANDOM_FILLS, *CONSTANT_FILLS, *CHANGES):
    setattr(_StandIn, _name, partialmethod(_StandIn.elementwise, _name))
