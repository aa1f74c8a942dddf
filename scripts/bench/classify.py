"""An epoch of MiniLM on SST-2, against transformers' `Trainer`.

Both get the same precision, allocator, cores, batch, optimizer, schedule and dropout. Neither drops attention
weights. The peer pads each batch to its longest text and groups texts by length, which is its fastest way.
The clock runs from the end of step `UNTIMED_STEPS` to the end of the last, and only real tokens count.
"""

import math
import os
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from megapos.train.launch.allocator import tuned_allocator
from megapos.train.settings.compose import quoted

from .harness import Setup, now, spawn, train

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, CONTEXT, DROPOUT = 32, 128, 0.1
LEARNING_RATE, WEIGHT_DECAY = 8e-5, 0.01
UNTIMED_STEPS, SMALL_STEPS = 5, 10


@dataclass(frozen=True)
class Score:
    tokens_per_second: float
    accuracy: float


def _rows(path: Path) -> list[list[str]]:
    """The text and the label of each line. The files have no header."""
    return [line.split("\t") for line in path.read_text("utf-8").splitlines()]


def ours(setup: Setup, folder: Path, steps: int, seed: int) -> Score:
    files = [f"data.train={quoted(str(folder / 'train.tsv'))}", f"data.val={quoted(str(folder / 'dev.tsv'))}"]
    settings = (
        f"task=classify model.init_from={MODEL} data.text_key=1 data.label_key=2 model.context={CONTEXT} "
        f"model.dropout={DROPOUT} optim.lr={LEARNING_RATE} optim.weight_decay={WEIGHT_DECAY} "
        f"train.global_batch={BATCH} train.steps={steps} train.seed={seed} train.precision={setup.precision} "
        f"train.log_every={UNTIMED_STEPS} train.eval_every=0 checkpoint.every=0 log.tensorboard=false"
    )
    if setup.device == "cuda":
        settings += " parallel=single"
    lines = train(setup, [*files, *settings.split()])[0].read_metrics()
    first, *_, last = (line for line in lines if "tokens" in line)
    speed = (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"])
    return Score(speed, lines[-1]["val_accuracy"])


def trainer(setup: Setup, folder: Path, steps: int, seed: int) -> Score:
    import transformers

    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=2, hidden_dropout_prob=DROPOUT, attention_probs_dropout_prob=0.0
    )
    examples = {
        name: [
            {**tokenizer(text, truncation=True, max_length=CONTEXT), "label": int(label)}
            for text, label in _rows(folder / f"{name}.tsv")
        ]
        for name in ("train", "dev")
    }
    tokens, ends = [], []

    class Counting(transformers.Trainer):
        def training_step(self, model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
            tokens.append(inputs["attention_mask"].sum())
            return super().training_step(model, inputs, *more, **options)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **options: Any) -> None:
            if state.global_step in (UNTIMED_STEPS, steps):
                ends.append(now(setup.device))

    arguments = transformers.TrainingArguments(
        str(setup.scratch / "trainer"),
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        train_sampling_strategy="group_by_length",
        optim="adamw_torch_fused",
        learning_rate=LEARNING_RATE,
        weight_decay=WEIGHT_DECAY,
        warmup_steps=steps // 10,
        bf16=setup.precision == "bf16",
        use_cpu=setup.device == "cpu",
        seed=seed,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    peer = Counting(model, arguments, train_dataset=examples["train"], processing_class=tokenizer)
    peer.add_callback(Clock())
    peer.train()
    found = peer.predict(examples["dev"])
    accuracy = float((found.predictions.argmax(1) == found.label_ids).mean())
    return Score(int(sum(tokens[UNTIMED_STEPS:])) / (ends[1] - ends[0]), accuracy)


def _alone(setup: Setup, *arguments: Any) -> Score:
    """With no process group, which would make the `Trainer` wrap its model for several ranks."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    torch.distributed.destroy_process_group()
    score = trainer(setup, *arguments)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    return score


def benchmark(setup: Setup) -> None:
    if setup.sst2 is None:
        print("\nclassify: skipped; give the folder of SST-2's train.tsv and dev.tsv as --sst2")
        return
    folder = setup.sst2.absolute()
    steps = SMALL_STEPS if setup.small else math.ceil(len(_rows(folder / "train.tsv")) / BATCH)
    our_scores, their_scores = [], []
    for seed in range(setup.rounds):
        our_scores.append(ours(setup, folder, steps, seed))
        with tuned_allocator():
            their_scores.append(spawn(setup, 1, _alone, folder, steps, seed))

    print(f"\nMiniLM on SST-2: {steps} steps of {BATCH} texts, {setup.precision}")
    print(f"  {'':44}{'real tokens/s':>15}{'ours / it':>11}{'dev accuracy':>14}")
    our_speed = statistics.median(score.tokens_per_second for score in our_scores)
    for name, scores in {"megapos": our_scores, "Trainer, grouped by length": their_scores}.items():
        speed = statistics.median(score.tokens_per_second for score in scores)
        accuracy = statistics.mean(score.accuracy for score in scores)
        print(f"  {name:44}{speed:15,.0f}{our_speed / speed:11.2f}{accuracy:14.2%}", flush=True)
