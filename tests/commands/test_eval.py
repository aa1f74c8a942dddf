"""`megapos eval`, on real runs and on Hugging Face folders."""

import json
import math
import struct

import pytest
import torch
import torch.nn.functional as F
from megapos.train import fit

from megapos import GPT, Architecture, load_pretrained
from megapos.data.tokenizer import load_tokenizer
from megapos.models.huggingface.writer import export
from tests.commands.samples import GPT2, TEXT
from tests.train import runs


@pytest.mark.parametrize("name", ["gpt_run", "bert_run"])
def test_eval_of_a_run_repeats_its_last_validation(request, command, name):
    run = request.getfixturevalue(name)
    result = json.loads(command("eval", run, "--json", "--batch", 3, "--device", "cpu"))
    assert result["loss"] == pytest.approx(runs.values(run, "val_loss")[-1], abs=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    assert result["bits_per_byte"] == pytest.approx(result["loss"] / math.log(2))


def test_eval_of_a_corpus_predicts_every_token_once_on_any_layout(command, gpt_run, corpus):
    ids, model = torch.tensor([*TEXT.encode(), 256]), load_pretrained(gpt_run)
    logits = torch.cat([model(window[None])[0] for window in ids[:-1].split(50)])
    expected = F.cross_entropy(logits, ids[1:]).item()
    options = "--json", "--context", 50, "--device", "cpu"
    alone = command("eval", gpt_run, *options, corpus)
    split = command("eval", gpt_run, *options, "--data", corpus, "--tensor", 3)
    for result in map(json.loads, (alone, split)):
        assert (result["tokens"], result["loss"]) == (len(ids) - 1, pytest.approx(expected, abs=1e-5))


@pytest.mark.parametrize("change", ["in the middle", "longer"])
def test_eval_of_a_run_notices_that_its_corpus_has_changed(command, gpt_run, corpus, change):
    before = command("eval", gpt_run)
    try:
        corpus.write_text(TEXT[:1000] + "X" + TEXT[1001:] if change == "in the middle" else TEXT * 2, "utf-8")
        with pytest.raises(SystemExit, match=r"has changed.*corpus\.txt"):
            command("eval", gpt_run)
        assert command("eval", gpt_run, corpus).startswith("loss")
    finally:
        corpus.write_text(TEXT, "utf-8")
    assert command("eval", gpt_run) == before


def test_eval_reads_a_file_as_its_options_say(command, gpt_run, tmp_path):
    (tmp_path / "a.txt").write_text("a<|endoftext|>b")
    (tmp_path / "a.data").write_text("id,body\n1,a<|endoftext|>b\n")
    (tmp_path / "a.bin").write_bytes(struct.pack("<4I", 97, 256, 98, 256))
    expected = command("eval", gpt_run, tmp_path / "a.txt")
    assert "(3 tokens)" in expected
    assert command("eval", gpt_run, tmp_path / "a.data", "--format", "csv", "--text-key", "body") == expected
    assert command("eval", gpt_run, tmp_path / "a.bin", "--token-dtype", "uint32") == expected
    assert "(15 tokens)" in command("eval", gpt_run, tmp_path / "a.txt", "--special-tokens", "text")
    with pytest.raises(SystemExit, match="body would go unused"):
        command("eval", gpt_run, tmp_path / "a.txt", "--text-key", "body")


def test_eval_of_a_run_on_the_users_dataset_needs_its_class_named(command, corpus, tmp_path):
    dataset, small = "tests.train.own_classes.Noisy", "model.layers=1 train.steps=1 train.global_batch=2"
    settings = f"data._target_={dataset} +data.args.size=20 data.val_fraction=0.2 parallel=single {small}"
    run = fit(*settings.split(), "train.device=cpu", "train.precision=fp32", f"run_dir={tmp_path / 'run'}")
    with pytest.raises(SystemExit, match=f"--data-class {dataset}"):
        command("eval", run.run_dir)
    found = json.loads(command("eval", run.run_dir, "--json", "--data-class", dataset))
    assert found["loss"] == pytest.approx(run.val_loss, abs=1e-5)
    assert "perplexity" in command("eval", run.run_dir, corpus, "--tokenizer", "bytes", "--samples", 2)
    with pytest.raises(SystemExit, match="--predictions is for a classifier"):
        command("eval", run.run_dir, "--predictions", tmp_path / "out.csv")


def test_eval_fails_if_the_loss_is_not_finite(command, corpus, tmp_path):
    architecture = Architecture(vocab_size=258, layers=1)
    state = GPT(architecture).state_dict() | {"norm.bias": torch.full([96], 1e6)}
    export(architecture, state, tmp_path / "model", tokenizer=load_tokenizer("bytes"))
    with pytest.raises(SystemExit, match="the loss is nan; use --precision fp32"):
        command("eval", tmp_path / "model", corpus, "--precision", "fp16", "--samples", 1)


@pytest.mark.hub
def test_bits_a_byte_counts_the_bytes_that_the_tokens_spell(command, tmp_path):
    (tmp_path / "text.txt").write_text(text := "The café in 東京 is open.", "utf-8")
    result = json.loads(command("eval", GPT2, tmp_path / "text.txt", "--context", 32, "--json"))
    size = len(text.removeprefix("The").encode()) + 1  # nothing predicts the first token; the end counts as 1
    assert result["bits_per_byte"] == pytest.approx(result["loss"] * result["tokens"] / math.log(2) / size)
