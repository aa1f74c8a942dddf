"""The output projection and its loss, forward and backward. Memory is what that adds, gradients included."""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megapos.train.settings import hardware
from torch import Tensor

from megapos import VocabParallelHead

from .harness import Result, Setup, compare, held_memory, median_seconds, spawn

Loss = Callable[[Tensor, Tensor], Tensor]


def sizes(setup: Setup) -> tuple[int, int, int]:
    """Tokens, width and vocabulary."""
    return (256, 64, 1024) if setup.small else (4096 if setup.device == "cpu" else 32768, 768, 50304)


def ours(weight: Tensor, vocabulary: int) -> Loss:
    with torch.device("meta"):
        head = VocabParallelHead(vocabulary, weight.shape[1], group=dist.group.WORLD, compiled=weight.is_cuda)
    head.load_state_dict({"weight": weight}, assign=True)
    return head


def megatron(weight: Tensor, vocabulary: int) -> Loss:
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.model_parallel_config import ModelParallelConfig

    parallel_state.initialize_model_parallel(dist.get_world_size())
    config = ModelParallelConfig(
        dist.get_world_size(), params_dtype=weight.dtype, use_cpu_initialization=True
    )
    layer = tensor_parallel.ColumnParallelLinear(
        weight.shape[1],
        vocabulary,
        config=config,
        init_method=None,
        bias=False,
        skip_weight_param_allocation=True,
    )

    def loss(hidden: Tensor, target: Tensor) -> Tensor:
        logits = layer(hidden[:, None], weight)[0]
        return tensor_parallel.vocab_parallel_cross_entropy(logits, target[:, None]).mean()

    return loss


def compiled(weight: Tensor, vocabulary: int) -> Loss:
    return torch.compile(
        lambda x, target: F.cross_entropy(F.linear(x, weight).float(), target), dynamic=False
    )


def liger(weight: Tensor, vocabulary: int) -> Loss:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return partial(LigerFusedLinearCrossEntropyLoss(), weight)


def cut(weight: Tensor, vocabulary: int) -> Loss:
    from cut_cross_entropy import linear_cross_entropy

    return lambda hidden, target: linear_cross_entropy(hidden, weight, target, filter_eps=None)


def measure(setup: Setup, build: Callable[[Tensor, int], Loss]) -> Result:
    tokens, width, vocabulary = sizes(setup)
    torch.manual_seed(0)
    shard = (0.05 * torch.randn(vocabulary, width)).chunk(dist.get_world_size())[dist.get_rank()]
    weight = torch.nn.Parameter(shard.to(setup.device, setup.dtype, copy=True))
    hidden = torch.randn(tokens, width).to(setup.device, setup.dtype).requires_grad_()
    target, loss = torch.randint(vocabulary, (tokens,)).to(setup.device), build(weight, vocabulary)
    del shard

    def run(count: int = tokens) -> list[Tensor]:
        value = loss(hidden[:count], target[:count])
        return [value, *torch.autograd.grad(value, [hidden, weight])]

    run(16)  # loads the libraries, but leaves no buffer of the real size
    before = held_memory(setup.device)
    run()
    memory = hardware.peak_memory(torch.device(setup.device)) - before
    checks = tuple(tensor.double().norm().item() for tensor in run())
    return Result(median_seconds(setup.device, run, 3), memory, checks)


def benchmark(setup: Setup) -> None:
    tokens, width, vocabulary = sizes(setup)
    alone: dict[str, Callable] = {"megapos": ours, "torch.compile of the plain loss": compiled}
    for package, build in {"liger_kernel": liger, "cut_cross_entropy": cut}.items():
        if setup.device == "cuda" and importlib.util.find_spec(package):
            alone[package] = build
    for ranks, builds in {2: {"megapos": ours, "Megatron-Core": megatron}, 1: alone}.items():
        if setup.has_ranks(ranks):
            contestants = {
                name: partial(spawn, setup, ranks, measure, build) for name, build in builds.items()
            }
            title = (
                f"head, {ranks} rank{'s' * (ranks > 1)}: {tokens} tokens, width {width}, {vocabulary} words"
            )
            compare(setup, title, contestants, flops=6 * tokens * width * vocabulary, ranks=ranks)
