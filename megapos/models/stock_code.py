"""Whether any code of the user's runs in a model's passes.

Some shortcuts are right for the code of GPT and BERT, and may be wrong for any other: a key-value cache
assumes that attention alone mixes tokens, for one. These checks look at the code and not at the class, so a
subclass keeps the shortcuts that its changes cannot affect.
"""

import inspect
from collections.abc import Iterable

from torch import nn

from megapos.models.kinds import stock_class
from megapos.models.transformer import Transformer

# Every other method of GPT and BERT counts as a part of the forward pass.
NOT_IN_FORWARD = (
    *("__init__", "_check_architecture", "_add_head", "keep_stage", "untrained_parameters"),
    *("loss", "_loss_from_forward", "run_stage", "pool"),
)
LOSS_METHODS = ("loss", "run_stage", "forward", "predict")


def has_stock_forward(model: nn.Module) -> bool:
    """Whether the way from ids to logits has no overridden method, no hook and no module of the user's.

    >>> from megapos import GPT, Architecture
    >>> model = GPT(Architecture(vocab_size=11, layers=1))
    >>> model.training_only_head = nn.Linear(96, 1)
    >>> has_stock_forward(model)
    True
    >>> model.blocks["0"].mlp = nn.Conv1d(96, 96, 3)
    >>> has_stock_forward(model)
    False
    """
    if not isinstance(model, Transformer) or model.own_parts:
        return False
    stock = stock_class(model.architecture)
    methods = {
        name for name, member in (vars(Transformer) | vars(stock)).items() if inspect.isfunction(member)
    }
    if not _keeps(model, ["__call__", *methods.difference(NOT_IN_FORWARD)]):
        return False
    used = ("embeddings", "rotary", "window_rotary", "blocks", *stock.output_modules)
    modules = [module for name, child in model.named_children() if name in used for module in child.modules()]
    return len(model.blocks) == model.architecture.layers and all(map(_is_stock, modules))


def has_stock_loss(model: nn.Module) -> bool:
    """Whether the loss is the head's own, which never holds the logits of all the tokens."""
    return isinstance(model, Transformer) and _keeps(model, LOSS_METHODS)


def _keeps(model: Transformer, methods: Iterable[str]) -> bool:
    stock = stock_class(model.architecture)
    own = {name: getattr(getattr(model, name), "__func__", None) for name in methods}
    return not model.has_own_forward and all(method is getattr(stock, name) for name, method in own.items())


def _is_stock(module: nn.Module) -> bool:
    is_known = type(module).__module__.startswith("megapos.") or type(module) in (nn.Identity, nn.ModuleDict)
    is_patched = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return is_known and not is_patched
