"""`megapos generate`, on real runs and on Hugging Face folders."""

import pytest
import torch

from megapos import GPT, Architecture, generate, load_pretrained
from megapos.data.tokenizer import load_tokenizer
from megapos.models.huggingface.writer import export
from tests.train import runs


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
    architecture = Architecture(vocab_size=9000, layers=1)
    export(architecture, GPT(architecture).state_dict(), tmp_path / "model")
    with pytest.raises(SystemExit, match="name a tokenizer with --tokenizer"):
        command("generate", tmp_path / "model")
    assert len(command("generate", tmp_path / "model", "--tokenizer", "bytes", "--max-new-tokens", 30)) > 20
