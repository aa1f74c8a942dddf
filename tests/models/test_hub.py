"""Published models, against transformers."""

import functools

import pytest
import torch
import transformers

from megapos import generate, load_pretrained
from megapos.data.tokenizer import load_tokenizer
from megapos.models.generation import stream_text
from megapos.models.pretrained import open_source
from tests.models.test_huggingface import auto_class

pytestmark = [pytest.mark.hub, pytest.mark.slow]

GPT2, BERT, LLAMA = (
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
TEXTS = ["The layout changes the speed and the memory, never the result.", "Café in 東京"]


@functools.lru_cache(maxsize=1)
def oracle(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return auto_class(name).from_pretrained(name, dtype=torch.float32).requires_grad_(False), tokenizer


@pytest.mark.parametrize(
    ("name", "size"),
    [(GPT2, 1), (GPT2, 2), (GPT2, 3), (BERT, 1), (BERT, 2), (BERT, 3), (LLAMA, 1), (LLAMA, 3)],
)
def test_logits_match_on_a_padded_batch(ranks, name, size):
    theirs, tokenizer = oracle(name)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    ids, mask = batch.input_ids, batch.attention_mask
    expected = theirs(ids, attention_mask=mask).logits[mask.bool()]
    for logits in ranks(size, lambda group: load_pretrained(name, group=group)(ids, mask).detach()):
        torch.testing.assert_close(logits[mask.bool()], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [LLAMA, GPT2])
def test_greedy_text_equals_transformers(name):
    theirs, their_tokenizer = oracle(name)
    expected = theirs.generate(
        **their_tokenizer(TEXTS[1], return_tensors="pt"), max_new_tokens=12, do_sample=False
    )
    source = open_source(name)
    tokenizer = load_tokenizer(source.tokenizer)
    prompt = tokenizer.encode_prompt(TEXTS[1])
    tokens = list(generate(load_pretrained(source), prompt, 12, temperature=0))
    assert prompt + tokens == expected[0].tolist()
    whole_characters = their_tokenizer.decode(expected[0]).removesuffix(" \N{REPLACEMENT CHARACTER}")
    assert TEXTS[1] + "".join(stream_text(tokenizer, prompt, tokens)) == whole_characters


def test_ranks_must_divide_the_key_heads(ranks):
    def load(group):
        with pytest.raises(ValueError, match="kv_heads=3; use 1 or 3"):
            load_pretrained(LLAMA, group=group)

    ranks(2, load)
