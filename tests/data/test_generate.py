"""`megapos generate` writes what transformers generates, with every kind of tokenizer."""

import shutil

import pytest
import torch
from megapos.train.cli import main
from transformers import AutoTokenizer, GenerationConfig, LlamaConfig, LlamaForCausalLM

from megapos.data.tokenizer import INCOMPLETE, load_tokenizer

PROMPT, COUNT = "The quick 東", 24


def random_llama(folder, tokenizer_name):
    """A model that writes anything, broken characters included, saved with that tokenizer."""
    tokenizer = load_tokenizer(tokenizer_name)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": tokenizer.vocab_size, "bos_token_id": None, "eos_token_id": tokenizer.end_of_text_id}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(initializer_range=1.0, **sizes, **ids)).eval()
    model.save_pretrained(folder)
    if tokenizer_name == "bytes":
        tokenizer.save(folder)
    else:
        shutil.copytree(tokenizer_name, folder, dirs_exist_ok=True, ignore=lambda *_: ["config.json"])
    return model, AutoTokenizer.from_pretrained(folder)


def continuation(model, ids):
    return model.generate(torch.tensor([ids]), max_new_tokens=COUNT, do_sample=False)[0, len(ids) :].tolist()


def generate(folder, capsys, prompt=PROMPT):
    capsys.readouterr()
    options = ["--prompt", prompt, "--temperature", "0", "--max-new-tokens", str(COUNT), "--device", "cpu"]
    main(["generate", str(folder), *options])
    return capsys.readouterr()


def as_shown(text):
    """With control codes spelled out."""
    is_control = {code: code not in (9, 10) for code in [*range(32), *range(127, 160)]}
    return "".join(f"\\x{ord(c):02x}" if is_control.get(ord(c)) else c for c in text)


@pytest.mark.parametrize("family", ["bytes", "qwen", "llama3", "llama2", "bert_renamed", "xlm"])
def test_an_open_prompt_is_continued_as_in_transformers(family, small_tokenizers, tmp_path, capsys):
    model, theirs = random_llama(tmp_path, small_tokenizers.get(family, family))
    if family == "llama2":  # its decoder lets a broken byte spoil earlier ones, which no stream can follow
        model.lm_head.weight.data[theirs.convert_tokens_to_ids([f"<0x{b:X}>" for b in range(128, 256)])] = 0
        model.save_pretrained(tmp_path)
    end = model.config.eos_token_id
    ids = [token for token in theirs(PROMPT).input_ids if token != end]
    new = [token for token in continuation(model, ids) if token != end]
    whole, start = (theirs.decode(part, clean_up_tokenization_spaces=False) for part in (ids + new, ids))
    expected = as_shown(whole.removeprefix(start).rstrip(INCOMPLETE))
    assert generate(tmp_path, capsys).out == f"{PROMPT}{expected}\n" and len(new) > 5


def test_it_stops_at_any_of_the_generation_configs_ids_and_says_why(small_tokenizers, tmp_path, capsys):
    model, theirs = random_llama(tmp_path, small_tokenizers["llama3"])
    ids = theirs(PROMPT).input_ids
    new = continuation(model, ids)
    assert f"Stopped after --max-new-tokens {COUNT}" in generate(tmp_path, capsys).err
    GenerationConfig(eos_token_id=[theirs.eos_token_id, new[5]]).save_pretrained(tmp_path)
    printed = generate(tmp_path, capsys)
    text = theirs.decode(new[: new.index(new[5])]).rstrip(INCOMPLETE)
    assert printed.out == f"{PROMPT}{as_shown(text)}\n"
    assert "Stopped because the model wrote" in printed.err and f"(id {new[5]})" in printed.err


@pytest.mark.parametrize(("token", "shown"), [(0, r"\x00"), (27, r"\x1b"), (13, r"\x0d"), (9, "\t")])
def test_control_codes_are_shown_as_text(token, shown, tmp_path, capsys):
    model, _ = random_llama(tmp_path, "bytes")
    with torch.no_grad():
        for weight in model.parameters():
            weight.fill_(1)
        model.lm_head.weight[token] = 2
    model.save_pretrained(tmp_path)
    assert generate(tmp_path, capsys).out == f"{PROMPT}{shown * COUNT}\n"


def test_a_prompt_that_is_not_utf_8_is_named(small_tokenizers, tmp_path, capsys):
    random_llama(tmp_path, small_tokenizers["llama3"])
    with pytest.raises(SystemExit, match="--prompt is not UTF-8"):
        generate(tmp_path, capsys, "caf\udce9")
