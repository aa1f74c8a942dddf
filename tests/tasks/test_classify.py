"""`task=classify` on real ranks, from the manual's example to every layout."""

import csv
import json
import random
import re
import shlex
from functools import partial
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from megapos.train import fit
from megapos.train.cli import main
from megapos.train.settings import hardware
from torch._dynamo.testing import CompileCounterWithBackend

from megapos import Classifier, load_pretrained
from tests.commands.conftest import command  # noqa: F401
from tests.data.families import word_piece
from tests.models.test_huggingface import CASES, IDS, SIZES, auto_class, randomised
from tests.threads import one_thread  # noqa: F401
from tests.train import runs

PAGE = (runs.ROOT / "docs/classify.md").read_text()
QUICK = "train.device=cpu train.precision=fp32 train.log_every=1 log.tensorboard=false"
PAIRS = "model=bert_tiny model.position=learned data.pair_key=other"
NUMBERS = "data.label_key=length model.layers=2"


def write_examples(path, count, seed=0):
    draw = random.Random(seed)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["text", "other", "label", "length"])
        for _ in range(count):
            text, other = ("".join(draw.choices("abc ", k=draw.randint(1, 30))) + "." for _ in range(2))
            table.writerow([text, other, max("abc", key=text.count), len(text) / 8])
    return list(csv.DictReader(path.read_text().splitlines()))


def train(folder, settings, layout="tensor=1"):
    data = f"data.train={folder.parent}/train.csv data.val={folder.parent}/val.csv"
    sizes = "model.hidden=24 model.context=40 train.steps=4 train.global_batch=8 train.eval_every=0"
    words = f"task=classify {data} data.cache_dir={folder.parent}/cache {sizes} {QUICK} {settings}"
    fit(*words.split(), *runs.layout(layout).split(), f"run_dir={folder}")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classify")
    write_examples(folder / "train.csv", 20)
    write_examples(folder / "val.csv", 13, seed=1)
    train(folder / "pairs", PAIRS)
    train(folder / "numbers", NUMBERS)
    return folder


def results(run):
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return runs.results(run) | {"validation": last, "tokens": runs.values(run, "tokens")}


def test_a_pipeline_with_sequence_parallelism_gives_the_same_run(folder):
    run = train(folder / "pipeline", PAIRS, "tensor=2 sequence=true pipeline=2 micro_batch=2")
    runs.assert_same_run(results(run), results(folder / "pairs"), 1e-4)
    assert results(run)["validation"].keys() == {"step", "val_loss", "val_accuracy", "val_f1"}


def test_a_regression_resumes_under_zero_as_if_it_had_not_stopped(folder):
    train(folder / "resumed", f"{NUMBERS} train.stop_at=2")
    run = train(folder / "resumed", NUMBERS, "tensor=1 data=2 zero=3 micro_batch=2")
    runs.assert_same_run(results(run), results(folder / "numbers"), 1e-4)


@pytest.mark.parametrize("name", ["pairs", "numbers"])
def test_eval_and_the_export_agree_with_the_run_and_with_transformers(command, folder, tmp_path, name):  # noqa: F811
    run, rows = folder / name, write_examples(tmp_path / "val.csv", 13, seed=1)
    found = json.loads(command("eval", run, "--json", "--batch", 5, "--predictions", tmp_path / "out.jsonl"))
    logged = {key[4:]: value for key, value in results(run)["validation"].items() if key != "step"}
    assert found == pytest.approx(logged | {"examples": 13}, abs=1e-5)

    command("export", run, tmp_path / "export")
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "export"), device="cpu")
    texts = [{"text": row["text"], "text_pair": row["other"] if name == "pairs" else None} for row in rows]
    theirs = pipeline(texts, truncation=True, batch_size=1 if name == "pairs" else 4)
    ours = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [one["label"] for one in ours] == [one["label"] for one in theirs]
    assert [one["score"] for one in ours] == pytest.approx([one["score"] for one in theirs], abs=1e-5)
    if name == "numbers":
        predicted, actual = np.array([[one["score"] for one in theirs], [float(r["length"]) for r in rows]])
        assert found["correlation"] == pytest.approx(np.corrcoef(predicted, actual)[0, 1], abs=1e-4)
        assert found["loss"] == pytest.approx(np.mean((predicted - actual) ** 2), abs=1e-4)
    else:
        right = [one["label"] == row["label"] for one, row in zip(theirs, rows, strict=True)]
        assert found["accuracy"] == pytest.approx(np.mean(right))
    keys = ["--pair-key", "other"] if name == "pairs" else ["--label-key", "length"]
    exported = command("eval", tmp_path / "export", tmp_path / "val.csv", "--json", *keys)
    assert json.loads(exported) == pytest.approx(found, abs=1e-5)
    with pytest.raises(SystemExit, match="never overwrites"):
        command("eval", run, "--predictions", tmp_path / "val.csv")


def test_a_compiled_classifier_has_a_few_graphs_for_all_its_lengths(folder, monkeypatch):
    counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    monkeypatch.setattr(hardware, "can_compile", lambda device: True)
    torch.compiler.reset()
    run = train(folder / "compiled", f"{PAIRS} train.compile=true")
    runs.assert_same_run(results(run), results(folder / "pairs"), 1e-4)
    assert 0 < counter.frame_count <= 3  # the first length, any length, and validation


def test_a_head_is_kept_for_the_same_labels_alone(folder):
    source = f"model.init_from={folder / 'pairs'} train.steps=1 optim.lr=1e-12"
    before = runs.saved(folder / "pairs")
    torch.testing.assert_close(runs.saved(train(folder / "same", source)), before)
    other = runs.saved(train(folder / "other", f"{source} data.label_key=length lora.rank=2"))
    assert other["classifier.output.weight"].shape == (1, 24)
    torch.testing.assert_close(load_pretrained(folder / "other").pooler.weight, before["pooler.weight"])


@pytest.mark.parametrize("case", ["bert", "roberta", "gpt2"])
def test_peft_loads_the_adapters_with_the_new_head(command, folder, case):  # noqa: F811
    model_type, settings = CASES[case]
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings | {"vocab_size": 258})
    randomised(auto_class(case).from_config(config)).save_pretrained(folder / case)
    tuning = f"model.init_from={folder / case} model.context=12 lora.rank=2 train.steps=2 optim.lr=0.1"
    command("export", run := train(folder / f"{case}-lora", tuning), folder / f"{case}-adapter", "--adapter")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(folder / case, num_labels=3)
    theirs = peft.PeftModel.from_pretrained(base, folder / f"{case}-adapter")
    torch.testing.assert_close(load_pretrained(run)(IDS[:1]), theirs(IDS[:1]).logits, atol=1e-4, rtol=1e-4)


def test_a_classifier_from_transformers_keeps_its_head_its_names_and_its_length(command, tmp_path):  # noqa: F811
    names = {0: "no", 1: "yes"}
    config = transformers.AutoConfig.for_model("bert", **SIZES | {"vocab_size": 258}, id2label=names)
    auto = transformers.AutoModelForSequenceClassification
    randomised(auto.from_config(config)).save_pretrained(tmp_path / "base")
    for name, word in {"train": "a long long text", "val": "another long text"}.items():
        (tmp_path / f"{name}.csv").write_text(
            "text,label\n" + "".join(f"{i}{word},{i % 2}\n" for i in range(8))
        )
    tuning = f"model.init_from={tmp_path / 'base'} model.context=8 lora.rank=2 train.steps=1"
    run = train(tmp_path / "run", f"{tuning} model._target_={__name__}.Same")
    named = "--model-class", f"{__name__}.Same"

    command("export", run, tmp_path / "adapter", "--adapter", *named)
    command("export", run, tmp_path / "merged", *named)
    merged = auto.from_pretrained(tmp_path / "merged")
    assert merged.config.id2label == names
    adapted = peft.PeftModel.from_pretrained(auto.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    torch.testing.assert_close(adapted(IDS).logits, merged(IDS).logits, atol=1e-4, rtol=1e-4)
    found = json.loads(command("eval", tmp_path / "merged", tmp_path / "val.csv", "--json"))
    assert found["loss"] == pytest.approx(runs.values(run, "val_loss")[-1], abs=1e-5)


class Same(Classifier):
    pass


def test_a_resume_takes_a_stated_value_that_is_the_schemas_default_and_not_the_tasks(folder):
    train(folder / "restated", f"{NUMBERS} train.stop_at=1")
    run = train(folder / "restated", f"{NUMBERS} optim.weight_decay=0.1")
    assert "optim.weight_decay was 0.01 and is now 0.1" in (run / "train.log").read_text()


def test_a_changed_file_stops_a_resume(tmp_path):
    write_examples(tmp_path / "train.csv", 20)
    write_examples(tmp_path / "val.csv", 5, seed=1)
    train(tmp_path / "run", f"{NUMBERS} train.stop_at=1")
    write_examples(tmp_path / "train.csv", 20, seed=2)
    with pytest.raises(ValueError, match=r"data\.train has other texts or labels"):
        train(tmp_path / "run", NUMBERS)


def test_the_manual_leads_from_a_bert_to_a_classifier_in_transformers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 3, "intermediate_size": 24}
    transformers.BertModel(transformers.BertConfig(vocab_size=400, **sizes)).save_pretrained("bert")
    word_piece().save("bert/tokenizer.json")
    header, *rows = re.search(r"```csv\n(.*?)```", PAGE, re.DOTALL)[1].splitlines(keepends=True)
    Path("reviews.csv").write_text(header + "".join(rows) * 20)
    Path("new.csv").write_text("text\n" + "".join(row.rpartition(",")[0] + "\n" for row in rows))

    for line in re.findall(r"^\$ megapos (.*)", PAGE, re.MULTILINE):
        words = shlex.split(re.sub(r"init_from=\S+", "init_from=bert", line))
        main([*words, *QUICK.split(), "optim.lr=0.01"] if words[0] == "train" else words)
    predictions = list(csv.DictReader(Path("labels.csv").read_text().splitlines()))
    assert [row["label"] for row in predictions] == ["positive", "negative"]
    assert runs.values(Path("runs/reviews"), "val_f1")[-1] == 1

    variables = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], variables)
    score = pytest.approx(float(predictions[0]["score"]), abs=1e-5)
    assert variables["answer"] == [{"label": "positive", "score": score}]
