"""`megapos eval`, `generate` and `export`, on real runs and on Hugging Face folders."""

import json
import math
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from megapos.train.cli import main

from megapos import GPT, Architecture, generate, load_pretrained
from megapos.checkpoint import MANIFEST, manifest_checksum
from megapos.data.config import DataConfig
from megapos.data.dataset import Dataset
from megapos.data.tokenizer import load_tokenizer
from megapos.models.huggingface.writer import export
from megapos.models.pretrained import open_source
from tests.train import runs

TEXT = "The naïve layout changes the speed and the memory, never the result. " * 40
GPT2 = "openai-community/gpt2"


def train(run, corpus, *overrides):
    data = f"data.train={corpus}", f"data.cache_dir={corpus.parent}/cache", "data.val_fraction=0.1"
    quick = "train.device=cpu train.precision=fp32 train.sample_tokens=0 log.tensorboard=false"
    return runs.train(run, [*data, *overrides], quick)


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, and returns what it printed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(*arguments):
        capsys.readouterr()
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text(TEXT, "utf-8")
    return path


@pytest.fixture(scope="module")
def gpt_run(corpus):
    layout = "parallel.tensor=2", "checkpoint.every=2", "checkpoint.keep=2"
    return train(corpus.parent / "gpt", corpus, "train.steps=4", "train.global_batch=4", *layout)


@pytest.fixture(scope="module")
def bert_run(corpus):
    model = "model=bert_tiny", "model.position=learned", "parallel.tensor=1", "parallel.pipeline=2"
    return train(corpus.parent / "bert", corpus, "train.steps=2", "train.global_batch=4", *model)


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


def test_generate_prints_the_same_text_once_on_any_layout(command, gpt_run):
    options = "--prompt", "naï", "--max-new-tokens", 80, "--top-k", 5, "--seed", 3, "--device", "cpu"
    tokens = generate(load_pretrained(gpt_run), list("naï".encode()), 80, top_k=5, seed=3, stop_id=256)
    expected = f"naï{load_tokenizer('bytes').decode(tokens)}".rstrip("\N{REPLACEMENT CHARACTER}") + "\n"
    assert command("generate", gpt_run, *options) == expected
    assert runs.command("generate", gpt_run, *options, "--tensor", 2).stdout == expected


def test_generate_fills_a_berts_masks(command, bert_run):
    best = load_pretrained(bert_run)(torch.tensor([[116, 257, 101]]))[0, 1].argmax()
    text, guesses = command("generate", bert_run, "--prompt", "t[MASK]e", "--top-k", 2).splitlines()
    assert (text, guesses.count("%")) == ((b"t%ce" % best).decode(errors="replace"), 2)
    with pytest.raises(SystemExit, match="--prompt needs a mask"):
        command("generate", bert_run, "--prompt", "the")


def test_generate_keeps_to_the_ids_of_a_smaller_tokenizer(command, tmp_path):
    shape = Architecture(vocab_size=9000, layers=1)
    export(shape, GPT(shape).state_dict(), tmp_path / "model")
    with pytest.raises(SystemExit, match="name a tokenizer with --tokenizer"):
        command("generate", tmp_path / "model")
    assert len(command("generate", tmp_path / "model", "--tokenizer", "bytes", "--max-new-tokens", 30)) > 20


@pytest.mark.parametrize(
    ("name", "auto_class"), [("gpt_run", "AutoModelForCausalLM"), ("bert_run", "AutoModelForMaskedLM")]
)
def test_transformers_loads_an_exported_run_and_its_tokenizer(request, command, tmp_path, name, auto_class):
    run = request.getfixturevalue(name)
    command("export", run, tmp_path / "out")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(
        TEXT[:40], return_tensors="pt"
    ).input_ids
    theirs = getattr(transformers, auto_class).from_pretrained(tmp_path / "out")
    assert ids[0].tolist() == list(TEXT[:40].encode())
    torch.testing.assert_close(theirs(ids).logits, load_pretrained(run)(ids), atol=1e-5, rtol=0)


def test_a_damaged_checkpoint_is_passed_over_in_a_run_and_refused_by_itself(gpt_run, tmp_path, caplog):
    run = shutil.copytree(gpt_run, tmp_path / "run")
    next(run.glob("checkpoints/step_4/model*")).write_bytes(b"cut")
    older = open_source(run / "checkpoints/step_2")
    assert open_source(run).name == older.name
    assert older.tokenizer == str(run / "tokenizer")
    assert "using step 2" in caplog.text
    with pytest.raises(ValueError, match="does not match its checksum"):
        open_source(run / "checkpoints/step_4")


def edit_manifest(checkpoint, change):
    manifest = json.loads((checkpoint / MANIFEST).read_text())
    change(manifest)
    (checkpoint / MANIFEST).write_text(json.dumps(manifest | {"checksum": manifest_checksum(manifest)}))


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


def test_a_tuned_model_keeps_its_files_when_either_its_base_or_its_run_is_gone(
    command, corpus, tmp_path, monkeypatch
):
    base = tmp_path / "base"
    config = transformers.GPT2Config(vocab_size=258, n_layer=1, n_embd=8, n_head=1, n_positions=16)
    config.update({"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 257})
    transformers.GPT2LMHeadModel(config).save_pretrained(base)
    load_tokenizer("bytes").save(base)
    (base / "chat_template.jinja").write_text("{{ messages }}")
    (base / "generation_config.json").write_text('{"eos_token_id": [256, 10], "top_k": 3}')
    shutil.copy(corpus, tmp_path)
    monkeypatch.chdir(tmp_path)
    steps = "train.steps=1", "train.global_batch=2", "parallel.tensor=1"
    run = train(tmp_path / "run", Path(corpus.name), "model.init_from=base", *steps)
    monkeypatch.chdir(run)

    def files(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".safetensors"}

    before, copy = files(base), shutil.copytree(run / "checkpoints/step_1", tmp_path / "copy")
    command("export", copy, tmp_path / "from the copy")
    shutil.rmtree(base)
    command("export", run, tmp_path / "from the run")
    assert files(tmp_path / "from the copy") == files(tmp_path / "from the run") == before
    assert open_source(run).stop_ids == (256, 10)
    loss = json.loads(command("eval", run, "--json"))["loss"]  # its corpus has a path from another folder
    assert loss == pytest.approx(runs.values(run, "val_loss")[-1], abs=1e-5)


def test_a_model_whose_tokenizer_cannot_be_read_is_not_tuned_on_bytes(corpus, tmp_path):
    shape = Architecture(vocab_size=300, layers=1)
    export(shape, GPT(shape).state_dict(), tmp_path / "base")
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


def test_a_diverged_checkpoint_with_finite_weights_is_not_exported_or_tuned(
    command, gpt_run, corpus, tmp_path
):
    copy = shutil.copytree(gpt_run / "checkpoints/step_4", tmp_path / "step_4")
    edit_manifest(copy, lambda manifest: manifest.update(val_loss=math.nan))
    with pytest.raises(SystemExit, match="is nan; use a checkpoint from before it diverged"):
        command("export", copy, tmp_path / "out")
    with pytest.raises(ValueError, match="is nan; use a checkpoint from before it diverged"):
        runs.train(tmp_path / "out", [f"model.init_from={copy}", f"data.train={corpus}"])
    assert not (tmp_path / "out").exists()


def test_eval_fails_if_the_loss_is_not_finite(command, corpus, tmp_path):
    shape = Architecture(vocab_size=258, layers=1)
    state = GPT(shape).state_dict() | {"norm.bias": torch.full([96], 1e6)}
    export(shape, state, tmp_path / "model", tokenizer=load_tokenizer("bytes"))
    with pytest.raises(SystemExit, match="the loss is nan; use --precision fp32"):
        command("eval", tmp_path / "model", corpus, "--precision", "fp16", "--samples", 1)


def test_a_run_of_the_users_own_class_needs_that_class(command, gpt_run, corpus, tmp_path):
    class Scaled(GPT):
        def __init__(self, architecture, *, group, scale):
            super().__init__(architecture, group=group)
            self.register_buffer("scale", torch.tensor(scale), persistent=False)

    checkpoint = shutil.copytree(gpt_run / "checkpoints/step_4", tmp_path / "step_4")
    own = {"_target_": "mine.Scaled", "args": {"scale": 3.0}}
    edit_manifest(checkpoint, lambda manifest: manifest["config"]["model"].update(own))
    with pytest.raises(ValueError, match=r"set model\._target_=mine\.Scaled"):
        train(tmp_path / "tuned", corpus, f"model.init_from={checkpoint}")
    with pytest.raises(ValueError, match=r"trained as mine\.Scaled.*model_class"):
        load_pretrained(checkpoint)
    with pytest.raises(SystemExit, match=r"mine\.Scaled has no counterpart"):
        command("export", checkpoint, tmp_path / "out")
    model = load_pretrained(checkpoint, model_class=Scaled)
    assert model.scale == 3
    torch.testing.assert_close(model.state_dict(), load_pretrained(gpt_run).state_dict())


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


@pytest.mark.hub
def test_bits_a_byte_counts_the_bytes_that_the_tokens_spell(command, tmp_path):
    (tmp_path / "text.txt").write_text(text := "The café in 東京 is open.", "utf-8")
    result = json.loads(command("eval", GPT2, tmp_path / "text.txt", "--context", 32, "--json"))
    size = len(text.removeprefix("The").encode()) + 1  # nothing predicts the first token; the end counts as 1
    assert result["bits_per_byte"] == pytest.approx(result["loss"] * result["tokens"] / math.log(2) / size)
