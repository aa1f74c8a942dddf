"""Runs the real trainer, and the plain torch loop that it must match."""

import json
import math
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from megapos.train.engine.model import construct
from megapos.train.run.job import run_job
from megapos.train.run.opening import open_data
from megapos.train.run.resolve import resolve
from megapos.train.settings.compose import compose, quoted, stated_keys
from safetensors.torch import load_file

from megapos.layers.init import seeded

ROOT = Path(__file__).parents[2]
MEGAPOS = str(Path(sys.executable).with_name("megapos"))


MUON = "optim.name=muon optim.lr=0.01 optim.adamw_lr_scale=0.3"
BERT = "model=bert_tiny model.position=learned model.post_norm=true"
MODERN = (
    "model.position=rotary model.norm=rms model.qk_norm=true model.activation=swiglu model.bias=false "
    "model.tied=false model.kv_heads=2 data.isolate_documents=true"
)
EXPERIMENTS = {
    "gpt-adamw": "",
    "gpt-muon": MUON,
    "bert-adamw": BERT,
    "bert-muon": f"{BERT} {MUON}",
    "modern-muon": f"{MODERN} {MUON}",
}


def layout(text):
    """`tensor=2 micro_batch=1` as overrides."""
    groups = {"micro_batch": "train", "recompute": "train", "compile": "train", "precision": "train"}
    return " ".join(f"{groups.get(word.partition('=')[0], 'parallel')}.{word}" for word in text.split())


def train(folder, overrides, more=""):
    """Train on real ranks, as `megapos train` does once Hydra has composed."""
    overrides = [*overrides, *more.split(), f"run_dir={quoted(str(folder))}"]
    run_job(compose(overrides), stated_keys(overrides))
    return folder


def command(*words, program=(MEGAPOS,), **options):
    return subprocess.run(
        [*program, *map(str, words)], capture_output=True, text=True, timeout=240, **options
    )


def metrics(folder, key="loss"):
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [(line["step"], line[key]) for line in lines if key in line]


def values(folder, key="loss"):
    return [value for _, value in metrics(folder, key)]


def saved(folder, kind="model", step=None):
    """The tensors of a checkpoint, read with safetensors alone."""
    step = step or max(
        int(path.name[5:]) for path in folder.glob("checkpoints/step_*") if "." not in path.name
    )
    files = folder.glob(f"checkpoints/step_{step}/{kind}*.safetensors")
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def results(folder):
    series = {key: values(folder, key) for key in ("loss", "grad_norm", "lr")}
    return series | {"val_loss": values(folder, "val_loss")[-1], "weights": saved(folder)}


def assert_same_run(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def orthogonalized(matrix):
    x = matrix.double() / matrix.double().norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x - 4.7750 * gram @ x + 2.0315 * gram @ gram @ x
    return x.float()


def reset_by_name(model, seed):
    """The initial weights that a run must have, drawn on a whole model in one process."""
    for name, layer in model.named_modules():
        if hasattr(layer, "reset_parameters"):
            with seeded(torch.device("cpu"), seed, name):
                layer.reset_parameters()


def plain_loop(overrides, more=""):
    """One process, whole batches, torch's own loss, clipping and AdamW, and Muon written out."""
    config = resolve(compose([*overrides, *more.split()]))
    optim, steps, size = config.optim, config.train.steps, config.train.global_batch
    _, data = open_data(config)
    model = construct(config, None).to_empty(device="cpu")
    reset_by_name(model, config.train.seed)
    trained = {name: p for name, p in model.named_parameters() if not name.startswith("pooler")}
    muon = {p: 0 for name, p in trained.items() if optim.name == "muon" and "blocks" in name and p.dim() == 2}
    groups = [
        {"params": [p], "weight_decay": optim.weight_decay * (p.dim() == 2)}
        for p in trained.values()
        if p not in muon
    ]
    adamw = torch.optim.AdamW(groups, betas=tuple(optim.betas), eps=optim.eps)

    def loss_of(batch):
        options = {"document_ids": batch.document_ids, "first_sample": batch.first_sample}
        logits = model(batch.tokens, seed=config.train.seed, **options)
        return F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten())

    found = {"loss": [], "grad_norm": [], "lr": []}
    for step in range(1, steps + 1):
        cosine = (1 + math.cos(math.pi * (step - 1 - optim.warmup) / (steps - optim.warmup))) / 2
        lr = optim.lr * (step / optim.warmup if step <= optim.warmup else 0.1 + 0.9 * cosine)
        model.zero_grad()
        loss = loss_of(data.train_batch((step - 1) * size, size))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), optim.clip)
        for group in adamw.param_groups:
            group["lr"] = lr * optim.adamw_lr_scale
        adamw.step()
        for p in muon:
            muon[p] = optim.momentum * muon[p] + p.grad
            update = orthogonalized(p.grad + optim.momentum * muon[p]) * max(1, len(p) / p.shape[1]) ** 0.5
            p.data = p.data * (1 - lr * optim.weight_decay) - lr * update
        for key, value in zip(found, (loss.item(), norm.item(), lr), strict=True):
            found[key].append(value)
    model.eval()
    found["val_loss"] = loss_of(data.validation_batch(0, data.validation_samples)).item()
    return found | {"weights": {name: p.detach() for name, p in model.named_parameters()}}
