"""Runs a test's body on real ranks, and compares sharded modules with dense ones."""

import functools
import inspect

import pytest
import torch
from torch.testing import assert_close

from megapos import named_shards


def on_ranks(*sizes):
    """Run the test on every rank, with its group as the first argument. A size of None is no group."""

    def decorate(body):
        def test(ranks, size, **arguments):
            if size is None:
                body(None, **arguments)
            else:
                ranks(size, functools.partial(body, **arguments))

        names = ["ranks", "size", *list(inspect.signature(body).parameters)[1:]]
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate


def own(full, group, dim=0):
    return full if group is None else full.tensor_split(group.size(), dim)[group.rank()]


def full_grads(module):
    shards = named_shards(module)
    return {
        name: shards[name].gather(parameter.grad, shards[name].dim)
        for name, parameter in module.named_parameters()
        if parameter.grad is not None
    }


def assert_same_grads(module, dense, **tolerances):
    expected = {name: p.grad for name, p in dense.named_parameters() if p.grad is not None}
    assert expected
    assert_close(full_grads(module), expected, **tolerances)


def randomized(module, std=0.3):
    """Zero biases and unit norms would hide faults."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(std=std)
    return module


def relative_error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


def compiled(function, backend="aot_eager", fullgraph=True):
    torch.compiler.reset()  # ranks are shared, and earlier tests count towards the limit on recompiling
    return torch.compile(function, backend=backend, fullgraph=fullgraph)
