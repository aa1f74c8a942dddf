"""Fine-tunes SmolLM2-135M on instructions, in full and with LoRA, beside trl's `SFTTrainer` with peft.

The peer gets the very conversations that our steps hold, tokenized by transformers with the same template,
and takes as many steps over them. Both sides are then scored on the same held-out conversations.
"""

import json
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from megapos.train.launch.allocator import tuned_allocator
from megapos.train.run.opening import open_data
from megapos.train.run.resolve import resolve
from megapos.train.settings import hardware
from megapos.train.settings.compose import as_override, compose, stated_keys
from megapos.train.settings.config import Config

from megapos.data.batch import IGNORE, Batch

from .harness import Setup, now, spawn, train

MODEL = "HuggingFaceTB/SmolLM2-135M"
RUN = (
    "task=chat parallel=single optim.warmup=0 data.val_fraction=0.05 train.log_every=1 train.eval_every=0 "
    "train.sample_tokens=0 log.tensorboard=false"
)
METHODS = {"in full": 0, "LoRA": 16}  # each one's rank
UNTIMED_STEPS = 2
FIRST_LOSS_TOLERANCE = 1e-3
# The ways in which trl can batch conversations and keep them apart. On a CPU, packing is the fastest.
BATCHINGS: dict[str, dict[str, Any]] = {
    "padded": {},
    "grouped": {"train_sampling_strategy": "group_by_length"},
    "padding_free": {"padding_free": True, "max_length": None},
    "packing": {"packing": True},
}

Example = dict[str, list[int]]  # `input_ids`, and `labels` that are not shifted


@dataclass(frozen=True)
class Score:
    """Tokens a second, without padding; the peak bytes; and the validation loss at the end."""

    speed: float
    memory: int
    val_loss: float


def tokenize(instructions: Path, tokenizer_folder: Path) -> dict[tuple[int, ...], Example]:
    """Each record as transformers tokenizes it, under its ids."""
    from transformers import AutoTokenizer

    tokenizer, examples = AutoTokenizer.from_pretrained(tokenizer_folder), {}
    for record in json.loads(instructions.read_text("utf-8")):
        question = "\n\n".join(filter(None, [record["instruction"], record["input"]]))
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": record["output"]}]
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        start = len(
            tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False)
        )
        end = ids.index(tokenizer.eos_token_id, start) + 1
        labels = [token if start <= position < end else IGNORE for position, token in enumerate(ids)]
        examples[tuple(ids)] = {"input_ids": ids, "labels": labels}
    return examples


def examples_in(batch: Batch, known: dict[tuple[int, ...], Example]) -> list[Example]:
    """A KeyError shows that our ids are not those of transformers."""
    assert batch.document_ids is not None and batch.attention_mask is not None
    return [
        known[tuple(tokens[documents == document].tolist())]
        for tokens, documents, is_real in zip(
            batch.tokens, batch.document_ids, batch.attention_mask, strict=True
        )
        for document in documents[is_real].unique()
    ]


@torch.no_grad()
def mean_loss(model: Any, examples: Iterable[Example]) -> float:
    """Of a transformers model, which reads one conversation at a time."""
    losses = []
    for example in examples:
        ids, labels = (torch.tensor(example[key], device=model.device) for key in ("input_ids", "labels"))
        logits = model(input_ids=ids[None]).logits[0, :-1].float()
        losses.append(F.cross_entropy(logits, labels[1:], reduction="none")[labels[1:] != IGNORE])
    return torch.cat(losses).mean().item()


def check_first_loss(setup: Setup, ours: float, examples: list[Example]) -> None:
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    theirs = mean_loss(model.to(setup.device), examples)
    print(f"\nchat, the first loss in fp32: megapos {ours:.6f}, transformers {theirs:.6f}", flush=True)
    if not abs(ours - theirs) <= FIRST_LOSS_TOLERANCE:
        sys.exit(f"they differ by more than {FIRST_LOSS_TOLERANCE}")


def ours(setup: Setup, overrides: list[str], steps: list[list[Example]]) -> Score:
    run, _ = train(setup, overrides)
    metrics = run.read_metrics()
    shutil.rmtree(run.path)
    lines = [line for line in metrics if "loss" in line]
    tokens = sum(len(example["input_ids"]) for step in steps[UNTIMED_STEPS:] for example in step)
    seconds = lines[-1]["seconds"] - lines[UNTIMED_STEPS - 1]["seconds"]
    return Score(tokens / seconds, lines[-1]["peak_memory"], metrics[-1]["val_loss"])


def peer(
    setup: Setup, config: Config, batching: str, tokenizer: Path, examples: list[Example], val: list[Example]
) -> Score:
    """As ours, it keeps fp32 masters of what trains, and a frozen base in the precision of the products."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    optim, rank = config.optim, config.lora.rank
    step_tokens: list[int] = []
    step_ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(now(setup.device))

    conversations_a_step = round(len(examples) / config.train.steps)
    settings = {
        "output_dir": str(setup.scratch / "trl"),
        "use_cpu": setup.device == "cpu",
        "bf16": setup.precision == "bf16",
        "max_steps": config.train.steps,
        "max_length": config.model.context,
        "per_device_train_batch_size": (
            config.train.global_batch if batching == "packing" else conversations_a_step
        ),
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "learning_rate": optim.lr,
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": {"min_lr_rate": optim.floor},
        "adam_beta1": optim.betas[0],
        "adam_beta2": optim.betas[1],
        "adam_epsilon": optim.eps,
        "weight_decay": optim.weight_decay,
        "max_grad_norm": optim.clip,
        "save_strategy": "no",
        "report_to": [],
    }
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=setup.dtype if rank else torch.float32)
    trainer = SFTTrainer(
        model,
        SFTConfig(**settings | BATCHINGS[batching]),
        train_dataset=Dataset.from_list(examples),
        processing_class=AutoTokenizer.from_pretrained(tokenizer),
        peft_config=LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None,
        callbacks=[Clock()],
    )
    collate = trainer.data_collator

    def count_and_collate(rows: list[Example]) -> Any:
        step_tokens.append(sum(len(row["input_ids"]) for row in rows))
        return collate(rows)

    trainer.data_collator = count_and_collate
    trainer.train()
    memory = hardware.peak_memory(torch.device(setup.device))
    seconds = step_ends[-1] - step_ends[UNTIMED_STEPS - 1]
    speed = sum(step_tokens[UNTIMED_STEPS : len(step_ends)]) / seconds
    with torch.autocast(setup.device, setup.dtype, enabled=setup.precision == "bf16"):
        return Score(speed, memory, mean_loss(trainer.model.eval(), val))


def report(title: str, scores: dict[str, list[Score]]) -> None:
    """Medians over the rounds. The first contestant is ours."""
    print(f"\n{title}\n  {'':28}{'real tokens/s':>14}{'ours / it':>11}{'peak MB':>10}{'val_loss':>10}")
    our_rounds = next(iter(scores.values()))
    for name, rounds in scores.items():
        ratio = statistics.median(our.speed / its.speed for our, its in zip(our_rounds, rounds, strict=True))
        speed, memory, loss = map(statistics.median, zip(*(vars(s).values() for s in rounds), strict=True))
        print(f"  {name:28}{speed:14,.0f}{ratio:11.2f}{memory / 1e6:10,.0f}{loss:10.4f}", flush=True)


def benchmark(setup: Setup) -> None:
    if setup.instructions is None or setup.chat_steps <= UNTIMED_STEPS:
        sys.exit(f"chat needs --instructions, and more than {UNTIMED_STEPS} --chat-steps")
    shared = [*RUN.split(), f"model.init_from={MODEL}", as_override("data.train", str(setup.instructions))]
    shared += [
        f"train.steps={setup.chat_steps}",
        as_override("data.cache_dir", tempfile.mkdtemp(dir=setup.scratch)),
    ]
    first, _ = train(setup, [*shared, "train.stop_at=1", "train.precision=fp32", "data.val_samples=1"])
    shutil.rmtree(first.checkpoints)
    known = tokenize(setup.instructions, first.tokenizer)

    for method, rank in METHODS.items():
        overrides = [*shared, f"lora.rank={rank}", f"train.precision={setup.precision}"]
        config = resolve(compose([*overrides, f"train.device={setup.device}"]), stated_keys(overrides))
        data, rows = open_data(config)[1], config.train.global_batch
        steps = [examples_in(data.train_batch(step * rows, rows), known) for step in range(setup.chat_steps)]
        examples = [example for step in steps for example in step]
        val = examples_in(data.validation_batch(0, data.validation_samples), known)
        if not rank:
            check_first_loss(setup, first.read_metrics()[0]["loss"], steps[0])

        scores: dict[str, list[Score]] = {}
        for _ in range(setup.rounds):
            scores.setdefault("megapos", []).append(ours(setup, overrides, steps))
            for batching in setup.trl_batching:
                with tuned_allocator():
                    score = spawn(setup, 1, peer, config, batching, first.tokenizer, examples, val)
                scores.setdefault(f"trl, {batching}", []).append(score)
        size = f"{len(steps)} steps of {len(examples) / len(steps):.1f} conversations"
        report(f"chat, {method}: {size}, {setup.precision}, learning rate {config.optim.lr}", scores)
