"""What all the commands, and `model.init_from`, make of the model that they are given."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch.nn.functional as F
import transformers

from megapos import GPT, Architecture
from megapos.data.config import DataConfig
from megapos.data.dataset import Dataset
from megapos.data.tokenizer import load_tokenizer
from megapos.models.huggingface.writer import export
from megapos.models.pretrained import open_source
from tests.commands.samples import GPT2, edit_manifest, train
from tests.train import runs


def test_a_damaged_checkpoint_is_passed_over_in_a_run_and_refused_by_itself(gpt_run, tmp_path, caplog):
    run = shutil.copytree(gpt_run, tmp_path / "run")
    next(run.glob("checkpoints/step_4/model*")).write_bytes(b"cut")
    older = open_source(run / "checkpoints/step_2")
    assert open_source(run).name == older.name
    assert older.tokenizer == str(run / "tokenizer")
    assert "using step 2" in caplog.text
    with pytest.raises(ValueError, match="does not match its checksum"):
        open_source(run / "checkpoints/step_4")


def save_other_tokenizer(folder):
    """The 258 tokens of `bytes`, with the ids of two letters swapped."""
    load_tokenizer("bytes").save(folder)
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition["model"]["vocab"] |= {"e": ord("t"), "t": ord("e")}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder


def test_a_copied_checkpoint_is_not_given_the_tokenizer_that_lies_near_it(command, gpt_run, tmp_path):
    copy = shutil.copytree(gpt_run / "checkpoints/step_4", tmp_path / "checkpoints/step_4")
    other = save_other_tokenizer(tmp_path / "tokenizer")
    loss = json.loads(command("eval", copy, "--json"))["loss"]
    assert loss == pytest.approx(runs.values(gpt_run, "val_loss")[-1], abs=1e-5)
    command("export", copy, tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("te").input_ids == list(b"te")
    for arguments in (["eval", copy], ["generate", copy], ["export", copy, tmp_path / "other"]):
        with pytest.raises(SystemExit, match="was not trained with the tokenizer"):
            command(*arguments, "--tokenizer", other)


@pytest.fixture(params=["version 1", "today"])
def run_on_bare_tokens(request, tmp_path, monkeypatch):
    """A run on a token file that records no tokenizer, and its last validation loss."""
    monkeypatch.chdir(shutil.copytree(runs.ROOT / "tests/models/version_1", tmp_path / "work"))
    run = Path("run")
    if request.param == "today":
        model = "model.vocab_size=300", "model.layers=1", "model.context=16", "parallel.tensor=1"
        run = train(Path("new"), Path("tokens.bin"), *model, "train.steps=1", "train.global_batch=2")
    return run, open_source(run).checkpoint.manifest.val_loss


def test_token_files_with_no_known_tokenizer_are_not_taken_for_bytes(command, run_on_bare_tokens, corpus):
    run, loss = run_on_bare_tokens
    result = json.loads(command("eval", run, "--json"))
    assert (result["loss"], "bits_per_byte" in result) == (pytest.approx(loss, abs=1e-5), False)
    assert "name one with --tokenizer" in command("export", run, "out")
    assert sorted(path.name for path in Path("out").iterdir()) == ["config.json", "model.safetensors"]
    assert "bits" not in command("eval", "out", "tokens.bin")
    for arguments in (["eval", run, corpus], ["generate", run]):
        with pytest.raises(SystemExit, match="name a tokenizer with --tokenizer"):
            command(*arguments)
    assert "bits a byte" in command("eval", run, "--tokenizer", "bytes")
    Path("tokens.bin").unlink()
    assert open_source(run).tokenizer is None


def test_a_model_whose_tokenizer_cannot_be_read_is_not_tuned_on_bytes(corpus, tmp_path):
    architecture = Architecture(vocab_size=300, layers=1)
    export(architecture, GPT(architecture).state_dict(), tmp_path / "base")
    (tmp_path / "base/vocab.txt").write_text("[PAD]\n")
    with pytest.raises(ValueError, match=r"has a vocab\.txt but no tokenizer\.json"):
        train(tmp_path / "run", corpus, f"model.init_from={tmp_path}/base")


def test_a_bert_that_had_no_tokenizer_takes_only_one_whose_mask_is_its_last_id(bert_run, tmp_path):
    copy = shutil.copytree(bert_run / "checkpoints/step_2", tmp_path / "step_2")
    edit_manifest(copy, lambda manifest: manifest["data"].update(tokenizer=None))
    tokenizer = load_tokenizer("bytes")
    open_source(copy).check_tokenizer(tokenizer)
    tokenizer.mask_id = 103
    with pytest.raises(ValueError, match="its last id, 257, is its mask"):
        open_source(copy).check_tokenizer(tokenizer)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "--context", 65], "--context 65 is too long; use 64"),
        (["eval", "--tensor", 4], "--tensor 4 does not divide model.heads=6; use 1, 2, 3 or 6"),
        (["eval", "nowhere.txt"], "nowhere.txt"),
        (["generate", "--top-p", 2], "top_p=2.0"),
    ],
)
def test_a_mistake_is_named(command, gpt_run, arguments, message):
    with pytest.raises(SystemExit, match=message):
        command(arguments[0], gpt_run, *arguments[1:])


def test_the_commands_load_without_torch():
    check = "import sys, megapos.train.commands.eval, megapos.train.commands.export"
    check += "; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.hub
@pytest.mark.slow
def test_fine_tuning_gpt2_on_two_ranks_starts_at_transformers_loss_and_lowers_it(command, corpus, tmp_path):
    steps = "train.steps=3", "train.global_batch=2", "train.seed=0", "train.log_every=1"
    model = (
        f"model.init_from={GPT2}",
        "model.context=32",
        "model.dropout=0",
        "optim.lr=1e-4",
        "optim.warmup=0",
    )
    run = train(tmp_path / "run", corpus, "parallel.tensor=2", *model, *steps)

    config = DataConfig(train=str(corpus), val_fraction=0.1, cache_dir=str(tmp_path / "cache"))
    data = Dataset(config, load_tokenizer(GPT2), context=32, masked=False, seed=0, vocab_size=50257)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(GPT2).requires_grad_(False)
    first, before = (
        F.cross_entropy(theirs(batch.tokens).logits.flatten(0, 1), batch.targets.flatten()).item()
        for batch in (data.train_batch(0, 2), data.validation_batch(0, data.validation_samples))
    )
    assert runs.values(run, "loss")[0] == pytest.approx(first, abs=1e-4)
    assert runs.values(run, "val_loss")[-1] < before - 0.1
    shutil.rmtree(run)  # 1.5 GB
