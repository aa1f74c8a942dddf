"""Whole training steps. Ours are timed by `megapos train` itself; the peers get their batches for free."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from megapos.train import cli
from megapos.train.launch.allocator import tuned_allocator
from megapos.train.run.opening import open_data
from megapos.train.run.resolve import resolve
from megapos.train.settings import costs, hardware
from megapos.train.settings.compose import compose

from megapos.data.batch import IGNORE, Batch
from megapos.data.indexed import write_index

from . import peers
from .harness import Result, Setup, compare, now, spawn, train

WINDOW = 3  # steps to warm up, and then as many that are timed
# A long run, stopped early, so that `train.compile=auto` decides as it would for a real one.
RUN = (
    f"train.steps=100000 train.stop_at={2 * WINDOW} train.log_every={WINDOW} data.val_samples=1 "
    "train.sample_tokens=0 model.dropout=0 optim.lr=3e-4 optim.warmup=0 optim.schedule=constant"
)
SHAPE = "model.layers=6 model.hidden=384 model.heads=6 model.context=256"
OVER_GLOO = "launch.shared_memory=false"
SMALL = "model.layers=1 model.hidden=32 model.heads=2 model.vocab_size=1024 train.compile=false"


def write_documents(prefix: Path, vocabulary: int) -> list[np.ndarray]:
    """Words drawn by Zipf's law, in documents of 32 to 256 of them."""
    draw = np.random.default_rng(0)
    ends = draw.integers(32, 257, 20_000).cumsum()
    tokens = (draw.zipf(1.2, ends[-1]) % (vocabulary - 1)).astype("<u2")
    tokens.tofile(prefix.with_suffix(".bin"))
    write_index(prefix.with_suffix(".bin"), tokens.dtype, io.BytesIO(ends.astype("<i8").tobytes()))
    return np.split(tokens.astype(np.int64), ends[:-1])


def padded_batches(documents: list[np.ndarray], mask_id: int) -> list[Batch]:
    """Eight documents a step, padded to the longest, as transformers' collator does. -1 is padding."""
    batches, draw = [], torch.Generator().manual_seed(0)
    for start in range(0, 16 * WINDOW, 8):
        rows = [torch.from_numpy(document) for document in documents[start : start + 8]]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        chosen = (torch.rand(tokens.shape, generator=draw) < 0.15) & (tokens >= 0)
        inputs = tokens.clamp(min=0).masked_fill(chosen, mask_id)
        batches.append(Batch(inputs, tokens.where(chosen, IGNORE), document_ids=tokens.clamp(max=0)))
    return batches


def ours(setup: Setup, overrides: list[str], masked: bool) -> Result:
    run, _ = train(setup, overrides)
    first, second = [line for line in run.read_metrics() if "loss" in line]
    shutil.rmtree(run.path)
    seconds = second["tokens"] / second["step"] / second["tokens_per_second"]
    return Result(seconds, second["peak_memory"], (first["loss"], second["loss"])[: 1 if masked else 2])


def peer(setup: Setup, build: Callable, work: peers.Work, padded: list[Batch]) -> Result:
    """A masked-LM peer shows that it agrees on our packed batches, and is timed on its own padded ones."""
    step, data, size = build(work), open_data(work.config)[1], work.config.train.global_batch
    batches = [
        data.train_batch(index * size, size) for index in range(WINDOW if padded else 2 * WINDOW)
    ] + padded
    batches = [batch.map(lambda tensor: tensor.to(setup.device)) for batch in batches]
    losses = [step(batch) for batch in batches[:-WINDOW]]
    start = now(setup.device)
    losses += [step(batch) for batch in batches[-WINDOW:]]
    seconds = (now(setup.device) - start) / WINDOW
    if padded:  # the time for as many real tokens as one of our steps has
        seconds *= (
            WINDOW * work.config.step_tokens / sum(int((b.document_ids == 0).sum()) for b in padded[-WINDOW:])
        )
    checks = tuple(loss.item() for loss in losses[WINDOW - 1 :: WINDOW][: 1 if padded else 2])
    return Result(seconds, hardware.peak_memory(torch.device(setup.device)), checks)


def contest(
    setup: Setup, title: str, settings: str, builders: Mapping[str, Callable], variants: Sequence[str] = ("",)
) -> None:
    """Ours runs once with each of `variants`, over gloo as the peers do, and the peers get our allocator."""
    folder = Path(tempfile.mkdtemp(dir=setup.scratch))
    overrides = [*f"{RUN} {settings} {SMALL * setup.small}".split(), f"data.train={folder / 'tokens'}"]
    config = compose([*overrides, f"train.device={setup.device}"])
    if not setup.has_ranks(config.parallel.ranks):
        return
    documents = write_documents(folder / "tokens", config.model.vocab_size)
    config = resolve(config)
    masked, ranks = config.model.kind == "bert", config.parallel.ranks
    initial, _ = train(setup, [*overrides, "train.stop_at=1", "optim.lr=0", "train.compile=false"])
    work = peers.Work(config, initial.path, folder / "exported")
    if any("transformers" in name for name in builders):
        with contextlib.redirect_stdout(None):
            cli.main(["export", str(initial.path), str(work.exported)])
    padded = padded_batches(documents, config.model.vocab_size - 1) if masked else []
    contestants = {
        f"megapos {variant}": partial(ours, setup, [*overrides, OVER_GLOO, *variant.split()], masked)
        for variant in variants
    }
    for name, build in builders.items():
        contestants[name] = tuned_allocator()(partial(spawn, setup, ranks, peer, build, work, padded))
    if setup.device == "cpu" and ranks > 1:
        shared = partial(ours, setup, [*overrides, *variants[-1].split()], masked)
        contestants[f"megapos {variants[-1]}".strip() + ", in shared memory"] = shared
    title = f"{title}: {config.step_tokens:,} tokens, {config.train.precision}"
    compare(setup, title, contestants, flops=costs.token_flops(config) * config.step_tokens, ranks=ranks)


GPT = f"model=gpt2 {SHAPE} model.vocab_size=50304 train.global_batch=8"
BERT = f"model=bert_base {SHAPE} model.vocab_size=30522 train.global_batch=4"
GPT2 = "model=gpt2 model.vocab_size=50304 train.global_batch=128 train.micro_batch=32"
LLAMA = (
    "model=gpt_modern model.qk_norm=false model.zero_init=false model.layers=8 model.hidden=1024 "
    "model.heads=8 model.context=256 model.vocab_size=258 train.global_batch=8 train.compile=false"
)
TENSOR, DATA, SINGLE = (
    " parallel.tensor=2 parallel.data=1",
    " parallel.tensor=1 parallel.data=2",
    " parallel=single",
)
TRANSFORMERS = {"transformers + DeepSpeed": peers.transformers_with_deepspeed}
COMPILED = {"compiled plain PyTorch": peers.compiled_pytorch}
TORCH = {
    "transformers + DDP": peers.torch_ddp,
    "transformers + FSDP2": peers.torch_fsdp2,
    "our model + FSDP2": partial(peers.torch_fsdp2, our_model=True),
}
CONTESTS = {
    "tensor": ("step, tensor=2", GPT + TENSOR, {"Megatron-Core (local spec)": peers.megatron_core}),
    "data": ("step, data=2", GPT + DATA, TRANSFORMERS),
    "single": ("step, one process", GPT + SINGLE, COMPILED),
    "masked": ("masked LM, data=2", BERT + DATA, TRANSFORMERS),
    "zero": ("ZeRO, data=2", LLAMA + DATA, TORCH, [f"parallel.zero={zero}" for zero in range(4)]),
    "gpt2": ("GPT-2 124M", GPT2 + SINGLE, COMPILED),
}
