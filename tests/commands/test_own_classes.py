"""The commands, `load_pretrained` and `model.init_from`, on runs that trained classes of the user's own."""

import json
import math
import re
import shlex
import shutil
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from megapos.train.commands.generate import CONTROL_CODES
from megapos.train.run.resolve import resolve
from megapos.train.settings.compose import compose
from safetensors.torch import load_file

from megapos import generate, load_pretrained
from megapos.data.tokenizer import load_tokenizer
from megapos.models.pretrained import open_source
from tests.commands import own_models
from tests.commands.own_models import Bigram, Convolution, SecondHalf
from tests.commands.samples import TEXT, edit_manifest, train
from tests.train import runs

OWN = own_models.__name__
SMALL = "model.layers=1 model.hidden=24 model.context=16 train.steps=2 train.global_batch=4 train.seed=7"
OVERRIDES = {
    "SecondHalf": f"model._target_={OWN}.SecondHalf +model.args.weight=0.5",
    "Bigram": f"model._target_={OWN}.Bigram +model.args.width=8",
    "NoisyBigram": f"model._target_={OWN}.NoisyBigram",
    "Convolution": f"+model.parts.mlp._target_={OWN}.Convolution +model.parts.mlp.args.window=3",
}
IDS = torch.tensor([list(TEXT.encode()[:16])])


def options(name):
    return ("--part", f"mlp={OWN}.{name}") if name == "Convolution" else ("--model-class", f"{OWN}.{name}")


def keywords(name):
    return (
        {"parts": {"mlp": Convolution}} if name == "Convolution" else {"model_class": vars(own_models)[name]}
    )


@pytest.fixture(scope="module")
def run_of(corpus):
    def trained(name):
        run = corpus.parent / name
        return run if run.exists() else train(run, corpus, *SMALL.split(), *OVERRIDES[name].split())

    return trained


def relabelled(run, folder, **settings):
    """A checkpoint of a stock model, as a class with the same weights would have saved it."""
    shutil.copytree(open_source(run).name, folder)
    edit_manifest(folder, lambda manifest: manifest["config"]["model"].update(settings))
    return folder


@pytest.mark.parametrize("name", OVERRIDES)
def test_eval_repeats_the_runs_validation_with_all_its_metrics(command, run_of, name):
    run = run_of(name)
    result = json.loads(command("eval", run, "--json", *options(name)))
    metrics = {"loss", "auxiliary", "rows"} if name == "SecondHalf" else {"loss"}
    for metric in metrics:
        assert result[metric] == pytest.approx(runs.values(run, f"val_{metric}")[-1], abs=1e-5)
    is_cross_entropy = name in ("Bigram", "Convolution")
    assert result.keys() - metrics == (
        {"tokens", "perplexity", "bits_per_byte"} if is_cross_entropy else {"tokens"}
    )


def test_eval_gives_a_model_no_padded_row(command, run_of, corpus):
    arguments = "eval", run_of("SecondHalf"), corpus, "--batch", 100, *options("SecondHalf")
    result = json.loads(command(*arguments, "--json"))
    assert result["rows"] * result["tokens"] == pytest.approx(math.ceil(len(TEXT.encode()) / 16))
    assert f"rows {result['rows']:.4f}" in command(*arguments)


def test_eval_calls_an_overridden_forward_on_tensor_ranks(command, gpt_run, tmp_path):
    checkpoint = relabelled(gpt_run, tmp_path / "step", _target_=f"{OWN}.Negated")
    (tmp_path / "a.txt").write_text("layout")
    ids = torch.tensor([*b"layout", 256])
    expected = F.cross_entropy(-load_pretrained(gpt_run)(ids[None, :-1])[0], ids[1:]).item()
    more = "--json", "--tensor", 2, "--device", "cpu", *options("Negated")
    result = json.loads(command("eval", checkpoint, tmp_path / "a.txt", *more))
    assert (result["loss"], result["perplexity"]) == pytest.approx((expected, math.exp(expected)), rel=1e-4)


@pytest.mark.parametrize("name", ["Bigram", "Convolution"])
def test_generation_is_that_of_the_models_forward(command, run_of, ranks, name):
    run, ids = run_of(name), list(b"The")
    model = load_pretrained(run, **keywords(name))
    while len(ids) < 16:
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))

    def past_the_window(group):
        return list(generate(load_pretrained(run, group=group, **keywords(name)), ids[:3], 30, temperature=0))

    tokens = past_the_window(None)
    assert (len(tokens), tokens[:13]) == (30, ids[3:])
    assert ranks(2, past_the_window) == [tokens, tokens]
    expected = load_tokenizer("bytes").decode_stream(
        ids[:3], generate(model, ids[:3], 20, stop_id=256, top_k=1)
    )
    printed = command(
        "generate", run, "--prompt", "The", "--max-new-tokens", 20, "--top-k", 1, *options(name)
    )
    assert printed == CONTROL_CODES.sub(lambda code: f"\\x{ord(code[0]):02x}", f"The{''.join(expected)}\n")


def test_masks_are_filled_by_an_overridden_forward(command, bert_run, tmp_path):
    checkpoint = relabelled(bert_run, tmp_path / "step", _target_=f"{OWN}.NegatedBERT")
    chance = (-load_pretrained(bert_run)(torch.tensor([[116, 257, 101]]))[0, 1]).softmax(0).max()
    printed = command("generate", checkpoint, "--prompt", "t[MASK]e", "--top-k", 1, *options("NegatedBERT"))
    assert printed.endswith(f" {chance:.1%}\n")


@pytest.mark.parametrize("name", ["Bigram", "Convolution"])
@pytest.mark.parametrize("words", [["eval"], ["generate", "--prompt", "it's $x"], ["export", "my export"]])
def test_the_error_for_an_unnamed_class_is_a_command_that_works(
    command, run_of, name, words, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    typed = [words[0], str(run_of(name)), *words[1:]]
    with pytest.raises(SystemExit) as refusal:
        command(*typed)
    suggested = shlex.split(str(refusal.value).splitlines()[-1])
    assert suggested == ["megapos", *typed, *options(name)]
    assert command(*suggested[1:])


def test_a_checkpoint_causes_no_import(command, gpt_run, tmp_path, monkeypatch):
    (tmp_path / "recorded_module.py").write_text("from megapos import GPT, MLP")
    monkeypatch.syspath_prepend(tmp_path)
    parts = {"mlp": {"_target_": "recorded_module.MLP"}}
    checkpoint = relabelled(gpt_run, tmp_path / "step", _target_="recorded_module.GPT", parts=parts)
    with pytest.raises(ValueError, match=r"model_class=recorded_module\.GPT, parts=\{'mlp': recorded_module"):
        load_pretrained(checkpoint)
    with pytest.raises(SystemExit, match=r"megapos\.GPT --part mlp=recorded_module\.MLP$"):
        command("eval", checkpoint, "--model-class", "megapos.GPT")
    command("export", checkpoint, tmp_path / "out", "--own-format")
    moved = "--model-class", "megapos.GPT", "--part", "mlp=megapos.MLP"
    assert command("eval", checkpoint, *moved) == command("eval", gpt_run)
    assert "recorded_module" not in sys.modules


@pytest.mark.parametrize(
    ("name", "words", "message"),
    [
        ("Bigram", ["eval", "--model-class", "nowhere.Model"], "nowhere.Model cannot be imported"),
        ("Bigram", ["eval", "--model-class", OWN], "is not a class"),
        ("Bigram", ["eval", *options("Negated")], "Negated does not take the arguments {'width': 8}"),
        ("NoisyBigram", ["eval", *options("Negated")], "the state does not fit"),
        ("NoisyBigram", ["generate", *options("NoisyBigram")], "NoisyBigram has no forward"),
    ],
)
def test_a_wrong_class_is_named(command, run_of, name, words, message):
    with pytest.raises(SystemExit, match=message):
        command(words[0], run_of(name), *words[1:])


def test_arguments_are_the_recorded_ones_unless_others_are_given(run_of):
    run = run_of("SecondHalf")
    assert load_pretrained(run, model_class=SecondHalf).weight == 0.5
    assert load_pretrained(run, model_class=SecondHalf, weight=2).weight == 2
    assert load_pretrained(run, model_class=partial(SecondHalf, weight=3)).weight == 3


def test_init_from_keeps_the_classes_and_their_arguments_or_refuses(run_of, corpus):
    def model(name, *overrides):
        return resolve(compose([f"model.init_from={run_of(name)}", f"data.train={corpus}", *overrides])).model

    for name in ("SecondHalf", "Convolution"):
        with pytest.raises(ValueError, match=f"set {re.escape(OVERRIDES[name].split()[0])},"):
            model(name)
    own_class, own_part = OVERRIDES["SecondHalf"].split()[0], OVERRIDES["Convolution"].split()[0]
    assert model("SecondHalf", own_class).args == {"weight": 0.5}
    assert model("SecondHalf", own_class, "+model.args.weight=2").args == {"weight": 2}
    assert model("SecondHalf", "model._target_=megapos.GPT").args == {}
    assert model("Convolution", own_part).parts["mlp"]["args"] == {"window": 3}


def test_a_class_that_computes_what_a_gpt_does_is_exported_as_one(command, run_of, tmp_path):
    printed = command("export", run_of("SecondHalf"), tmp_path / "out", *options("SecondHalf"))
    assert "as a GPT2LMHeadModel" in printed
    assert "Left out: your code, probe.weight, probe.bias." in printed
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    ours = load_pretrained(run_of("SecondHalf"), model_class=SecondHalf)
    torch.testing.assert_close(theirs(IDS).logits, ours(IDS), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["Negated", "ChangedLate", "ChangedAtOneToken"])
def test_the_weights_of_a_gpt_with_other_logits_are_not_passed_off_as_one(command, gpt_run, tmp_path, name):
    checkpoint = relabelled(gpt_run, tmp_path / "step", _target_=f"{OWN}.{name}")
    assert "its logits differ" in command("export", checkpoint, tmp_path / "out", *options(name))
    with pytest.raises((ValueError, OSError)):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    with pytest.raises(OSError, match=r"model\.safetensors"):
        transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "out", config=transformers.GPT2Config())


@pytest.mark.parametrize("name", ["Bigram", "Convolution"])
def test_an_export_in_our_own_format_is_the_runs_model(command, run_of, corpus, tmp_path, name):
    run, out = run_of(name), tmp_path / "out"
    assert "transformers cannot load it" in command("export", run, out, *options(name))
    torch.testing.assert_close(load_file(out / "weights.safetensors"), runs.saved(run), atol=0, rtol=0)
    assert torch.equal(*(load_pretrained(source, **keywords(name))(IDS) for source in (out, run)))
    for verb, *more in (["eval", corpus, "--batch", 50], ["generate", "--max-new-tokens", 20]):
        assert command(verb, out, *more, *options(name)) == command(verb, run, *more, *options(name))
    with pytest.raises(ValueError, match="imports nothing that a file names"):
        load_pretrained(out)
    with pytest.raises(SystemExit, match="never overwrites"):
        command("export", run, out, *options(name))
    command("export", out, tmp_path / "half", "--precision", "bf16", *options(name))
    assert {one.dtype for one in load_file(tmp_path / "half/weights.safetensors").values()} == {
        torch.bfloat16
    }
    assert open_source(tmp_path / "half").tokenizer


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("weights.safetensors", lambda data: data[:-9], "weights.safetensors is damaged"),
        ("megapos_model.json", lambda data: data[:-9], "in its megapos_model.json"),
        ("megapos_model.json", lambda data: data.replace(b'version": 1', b'version": 2'), "upgrade megapos"),
        ("megapos_model.json", lambda data: data.replace(b".Bigram", b"\\u001b"), "not the name of a class"),
    ],
)
def test_a_damaged_export_is_named(command, run_of, tmp_path, file, change, message):
    command("export", run_of("Bigram"), tmp_path / "out", "--own-format")
    path = tmp_path / "out" / file
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load_pretrained(tmp_path / "out", model_class=Bigram)
