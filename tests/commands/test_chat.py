"""`task=chat` and `megapos generate --chat`, from the commands of docs/chat.md to transformers."""

import io
import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from megapos.train.cli import main
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from megapos.data.tokenizer import load_tokenizer
from tests.data.chat_samples import sums, turns, write_conversations, write_tokenizer
from tests.train import runs

PAGE = (runs.ROOT / "docs/chat.md").read_text()
QUICK = "train.device=cpu train.precision=fp32 train.log_every=1 log.tensorboard=false".split()


def random_llama(folder, style):
    tokenizer = load_tokenizer(write_tokenizer(folder, style))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"vocab_size": tokenizer.vocab_size, "bos_token_id": None, "eos_token_id": tokenizer.end_of_text_id}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(initializer_range=0.2, **sizes, **ids)).save_pretrained(folder)
    return folder


def test_the_manual_leads_through_lora_on_two_ranks_to_answers_in_transformers(
    command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    base = random_llama(tmp_path / "base", "base")
    lines = write_conversations(Path("chats.jsonl"), [turns("What is the capital of Italy?", "Rome.")] * 30)
    lines.write_text(re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL)[0] + lines.read_text())
    printed = {}
    for line in re.findall(r"^\$ megapos (.*)", PAGE, re.MULTILINE):
        words = shlex.split(line.replace("openai-community/gpt2", base.name))
        printed[words[0]] = command(*words, *([*QUICK, "optim.lr=0.02"] if words[0] == "train" else []))
    assert "> What is the capital of Italy?\nRome.\n" in printed["train"]
    assert printed["generate"] == "Rome.\n"
    variables = {}
    exec(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0], variables)
    assert variables["answer"] == "Rome."


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    model, data = random_llama(folder / "model", "qwen"), write_conversations(folder / "a.jsonl", sums(24))
    sizes = "model.context=160 train.steps=4 train.global_batch=4 train.sample_tokens=0 data.val_fraction=0.3"
    files = f"model.init_from={model}", f"data.train={data}", f"data.cache_dir={folder / 'cache'}"
    return ["task=chat", *files, *QUICK, *sizes.split(), "model.dropout=0.1"]


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    return runs.train(tmp_path_factory.mktemp("chat") / "run", settings)


def test_eval_repeats_the_validation_and_measures_other_conversations(run, command, tmp_path):
    held_out = write_conversations(tmp_path / "held_out.jsonl", sums(24)[-7:])
    for files in ([], [held_out]):
        found = json.loads(command("eval", run, *files, "--json"))
        assert found["loss"] == pytest.approx(runs.values(run, "val_loss")[-1], abs=1e-5)


def test_eval_counts_the_conversations_that_it_cuts(run, tmp_path, capsys):
    long = [{"role": "user", "content": "1 + 1 " * 300}, {"role": "assistant", "content": "2"}]
    main(["eval", str(run), str(write_conversations(tmp_path / "long.jsonl", [*sums(2), long, long]))])
    assert "0 cut, and 2 dropped" in capsys.readouterr().err


def test_the_validation_loss_is_that_of_transformers_on_each_conversation_alone(run, command, tmp_path):
    command("export", run, tmp_path / "out")
    model, tokenizer = (
        auto.from_pretrained(tmp_path / "out") for auto in (AutoModelForCausalLM, AutoTokenizer)
    )
    losses = []
    for messages in sums(24)[-7:]:
        ids = torch.tensor(tokenizer.apply_chat_template(messages, return_dict=False))
        each = F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        for answer in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:answer], add_generation_prompt=True)["input_ids"]
            losses.append(each[len(prompt) - 1 :][: len(tokenizer.tokenize(messages[answer]["content"])) + 1])
    assert runs.values(run, "val_loss")[-1] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-5)
    assert model.generation_config.eos_token_id == tokenizer.convert_tokens_to_ids(["</s>", "<|eot|>"])


def test_a_run_that_is_resumed_on_other_layouts_is_the_same_run(run, settings, tmp_path):
    folder = runs.train(tmp_path / "run", settings, "train.stop_at=1 parallel.pipeline=2")
    fewer = write_conversations(tmp_path / "b.jsonl", sums(23))
    with pytest.raises(ValueError, match="other conversations"):
        runs.train(folder, [f"data.train={fewer}"])
    layout = "pipeline=1 data=2 zero=1 tensor=2 sequence=true micro_batch=1"
    runs.train(folder, [], runs.layout(layout))
    runs.assert_same_run(runs.results(folder), runs.results(run), 1e-4)


def test_verify_finds_no_difference_on_two_tensor_ranks(settings, command):
    assert "OK: this layout" in command("verify", *settings, "parallel.tensor=2", "lora.rank=2")


def test_a_conversation_on_the_standard_input_is_that_of_transformers(command, tmp_path, monkeypatch):
    folder = random_llama(tmp_path, "gemma")
    model, tokenizer = (auto.from_pretrained(folder) for auto in (AutoModelForCausalLM, AutoTokenizer))
    is_word = [token.strip("▁").isalpha() for token in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))]
    model.lm_head.weight.data[~torch.tensor(is_word)] = 0  # so that it writes no broken characters
    model.save_pretrained(folder)
    messages = [{"role": "system", "content": "Be brief."}]
    for question in ("Who?", "And é?"):
        messages += turns(question)
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=6, do_sample=False)[0]
        answer = tokenizer.decode(ids).removeprefix(tokenizer.decode(prompt["input_ids"][0]))
        messages.append({"role": "assistant", "content": answer})

    typed, expected = "Who?\n\nAnd é?\n", f"{messages[2]['content']}\n{messages[4]['content']}\n"
    options = [*"--chat --temperature 0 --max-new-tokens 6 --device cpu".split(), "--system", "Be brief."]
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    assert command("generate", folder, *options) == expected
    on_two_ranks = runs.command("generate", folder, *options, "--tensor", 2, input=typed)
    assert on_two_ranks.stdout == expected, on_two_ranks.stderr
