"""Each piece of the library against its baseline in torch, transformers or Megatron-Core, small and large.

The sizes are ones that nothing was tuned for. Training pieces run forward and backward under autocast.
"""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import megapos
from megapos.data.batch import Batch
from megapos.layers.norm import Norm

from .harness import Setup, median_seconds, spawn
from .plain_gpt import PlainGPT

Pair = tuple[str, Callable[[], Any], Callable[[], Any]]


def _summed_loss(model: megapos.GPT) -> Callable[[Batch], torch.Tensor]:
    return lambda batch: model.loss(batch).total


def _trained(setup: Setup, function: Callable, *inputs: Any) -> Callable[[], Tensor]:
    def run() -> Tensor:
        with torch.autocast(setup.device, torch.bfloat16, enabled=setup.precision == "bf16"):
            output = function(*inputs)
        output.backward(torch.ones_like(output))
        return output.detach()

    return run


def _floats(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def _layers(setup: Setup) -> Iterator[Pair]:
    both = partial(_trained, setup)
    for words, tokens in ((1001, 100), (1001, 20000), (32003, 1000), (250_007, 500))[
        : 1 if setup.small else None
    ]:
        ours, ids, x = (
            megapos.VocabParallelEmbedding(words, 320),
            torch.randint(words, (tokens,)),
            _floats(tokens, 320),
        )
        head, size = megapos.VocabParallelHead(words, 320, tied_to=ours), f"{tokens} tokens, {words} words"
        yield (
            f"embedding, {size}",
            both(ours, ids),
            both(nn.Embedding.from_pretrained(ours.weight, False), ids),
        )
        plain = both(lambda x, weight, ids: F.cross_entropy(F.linear(x, weight), ids), x, ours.weight, ids)
        yield f"head, {size}", both(head, x, ids), plain
        loss, logits = partial(megapos.vocab_parallel_cross_entropy, vocab_size=words), _floats(tokens, words)
        yield f"cross entropy, {size}", both(loss, logits, ids), both(F.cross_entropy, logits, ids)
    for tokens, width in ((64, 96), (3000, 1280))[: 1 if setup.small else None]:
        column, linear, x = (
            megapos.ColumnParallelLinear(width, width),
            nn.Linear(width, width),
            _floats(tokens, width),
        )
        linear.load_state_dict(column.state_dict())
        yield f"linear, {tokens} x {width}", both(column, x), both(linear, x)
        norm = Norm(width, rms=True, eps=1e-5, bias=False)
        yield f"RMSNorm, {tokens} x {width}", both(norm, x), both(nn.RMSNorm(width, 1e-5), x)
        weights = [[nn.Parameter(torch.zeros(width // 2, width)) for _ in range(4)] for _ in range(2)]
        for first, second in zip(*weights, strict=True):
            first.grad = second.grad = torch.randn_like(first)
        theirs = torch.optim.Muon(weights[1], 0.02)
        yield (
            f"Muon, 4 of {width // 2} x {width}",
            megapos.Muon(weights[0], dtype=torch.bfloat16).step,
            theirs.step,
        )


def _models(setup: Setup) -> Iterator[Pair]:
    both = partial(_trained, setup)
    for context in (64, 700, 8192)[: 1 if setup.small else None]:
        architecture = megapos.Architecture(
            vocab_size=1001, context=context, layers=2, hidden=320, heads=5, position="learned"
        )
        model, plain = megapos.GPT(architecture), PlainGPT(1001, context, 2, 320, 5, True, "none")
        torch._foreach_copy_([p.data for p in plain.parameters()], [p.data for p in model.parameters()])
        ids = torch.randint(1001, (max(1, 2048 // context), context))
        yield f"GPT, context {context}", both(partial(model, target=ids), ids), both(plain, ids, ids)
        packed = Batch(ids, ids, (torch.rand(ids.shape) < 0.01).cumsum(1))
        yield (
            "  packed / not packed",
            both(_summed_loss(model), packed),
            both(_summed_loss(model), Batch(ids, ids)),
        )
        keep = torch.ones_like(ids, dtype=torch.bool)
        plain_mask = lambda keep=keep: keep[:, None, None] & keep.new_ones(keep.shape[1:] * 2).tril()  # noqa: E731
        yield "  causal padding mask", partial(megapos.extended_attention_mask, keep, causal=True), plain_mask
        dropper = megapos.GPT(replace(architecture, dropout=0.1))
        dropping = both(_summed_loss(dropper), Batch(ids, ids))
        torchs = mock.patch("megapos.layers.block.seeded_dropout", lambda x, _, rate: F.dropout(x, rate))
        yield "  our dropout / torch's", dropping, torchs(dropping)


def _generation(setup: Setup) -> Iterator[Pair]:
    import transformers

    for layers, width in ((2, 96), (12, 768))[: 1 if setup.small else None]:
        architecture = megapos.Architecture(vocab_size=50257, layers=layers, hidden=width, position="learned")
        ours = megapos.GPT(replace(architecture, activation="gelu_tanh")).eval()
        theirs = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=6)
        ).eval()
        prompt = torch.tensor([[1, 2, 3]])
        yield (
            f"generating 30 tokens, {layers} x {width} (transformers)",
            lambda model=ours: list(megapos.generate(model, [1, 2, 3], 30, temperature=0)),
            partial(theirs.generate, prompt, min_new_tokens=30, max_new_tokens=30, do_sample=False),
        )


def _sharded(setup: Setup) -> Iterator[Pair]:
    from megatron.core import parallel_state
    from megatron.core import tensor_parallel as theirs
    from megatron.core.model_parallel_config import ModelParallelConfig

    parallel_state.initialize_model_parallel(2)
    config = ModelParallelConfig(2, use_cpu_initialization=True, params_dtype=setup.dtype)
    options, group, both = (
        {"config": config, "init_method": nn.init.normal_},
        dist.group.WORLD,
        partial(_trained, setup),
    )
    for words, tokens, width in ((1002, 100, 96), (32004, 3000, 640))[: 1 if setup.small else None]:
        ids, size = (
            torch.randint(words, (tokens, 1)),
            f"2 ranks, {tokens} x {width}, {words} words (Megatron-Core)",
        )
        ours = megapos.VocabParallelEmbedding(words, width, group=group).to(setup.dtype)
        yield (
            f"embedding, {size}",
            both(ours, ids),
            both(theirs.VocabParallelEmbedding(words, width, **options), ids),
        )
        x = _floats(tokens, 1, width).detach().to(setup.dtype).requires_grad_()
        ours = nn.Sequential(
            megapos.ColumnParallelLinear(width, 4 * width, False, group=group),
            megapos.RowParallelLinear(4 * width, width, False, group=group),
        ).to(setup.dtype)
        up = theirs.ColumnParallelLinear(width, 4 * width, bias=False, **options)
        down = theirs.RowParallelLinear(
            4 * width, width, bias=False, input_is_parallel=True, skip_bias_add=False, **options
        )
        yield f"linear pair, {size}", both(ours, x), both(lambda x, up=up, down=down: down(up(x)[0])[0], x)
        logits = torch.randn(tokens, 1, words // 2, dtype=setup.dtype, requires_grad=True)
        loss = partial(megapos.vocab_parallel_cross_entropy, vocab_size=words, group=group, reduction="none")
        yield (
            f"cross entropy, {size}",
            both(loss, logits, ids),
            both(theirs.vocab_parallel_cross_entropy, logits, ids),
        )


def _measure(setup: Setup, pairs: Callable[[Setup], Iterator[Pair]]) -> list[str]:
    torch.manual_seed(0)
    if setup.device == "cuda":
        torch.set_default_device(setup.device)
    lines = []
    for name, *works in pairs(setup):
        for work in works:
            work()
        rounds = [[median_seconds(setup.device, work, 3) for work in works] for _ in range(setup.rounds)]
        ours, baseline = map(statistics.median, zip(*rounds, strict=True))
        lines.append(f"  {name:64}{ours * 1e3:10.2f}{baseline * 1e3:10.2f}{baseline / ours:8.2f}")
    return lines


def benchmark(setup: Setup) -> None:
    print(f"\n{'baselines':66}{'ours ms':>10}{'theirs ms':>10}{'/ ours':>8}")
    for ranks, pairs in ((1, _layers), (1, _models), (1, _generation), (2, _sharded)):
        if setup.has_ranks(ranks):
            print(*spawn(setup, ranks, _measure, pairs), sep="\n", flush=True)
