import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer, GPT2Config

from megapos.data.tokenizer import load_tokenizer
from tests.data.samples import PROSE

EVERY_BYTE = "".join(
    map(chr, [*range(0x800), *range(0x800, 0xD000, 0x800), *range(0xE000, 0x110000, 0x1000)])
)


@pytest.mark.parametrize("family", ["bytes", "gpt", "bert", "llama"])
def test_a_saved_tokenizer_is_the_same_to_us_and_to_transformers(family, small_tokenizers, tmp_path):
    tokenizer = load_tokenizer(small_tokenizers.get(family, family))
    tokenizer.save(tmp_path)
    GPT2Config().save_pretrained(tmp_path)  # an exported model's type must not choose the tokenizer's class
    ours, theirs = load_tokenizer(str(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    text = PROSE + EVERY_BYTE
    assert ours.encode(text) == theirs.encode(text, add_special_tokens=False) == tokenizer.encode(text)
    assert (ours.identity, ours.special_ids) == (tokenizer.identity, tokenizer.special_ids)
    assert (len(theirs), theirs.mask_token_id) == (tokenizer.vocab_size, tokenizer.mask_id)
    theirs.save_pretrained(tmp_path / "again")
    assert load_tokenizer(str(tmp_path / "again")).identity == tokenizer.identity


def test_an_ordinary_end_token_stays_ordinary(small_tokenizers, tmp_path):
    tokenizer = load_tokenizer(small_tokenizers["gpt"], "o")
    tokenizer.save(tmp_path)
    assert load_tokenizer(str(tmp_path)).end_of_text == "o"
    assert AutoTokenizer.from_pretrained(tmp_path).encode("brown fox") == tokenizer.encode("brown fox")


def test_special_tokens_come_from_the_option_then_the_config_then_convention(small_tokenizers, tmp_path):
    bert = load_tokenizer(small_tokenizers["bert"])
    assert (bert.opening_ids, bert.end_of_text_id, bert.mask_id, bert.special_ids) == (
        (2,),
        3,
        4,
        {0, 1, 2, 3, 4},
    )
    llama = load_tokenizer(small_tokenizers["llama"])
    assert (llama.end_of_text, llama.opening_ids, llama.mask_id) == ("<turn>", (1,), None)
    chosen = load_tokenizer(small_tokenizers["llama"], "</s>")
    chosen.save(tmp_path)
    assert chosen.end_of_text_id == 2
    assert llama.identity != chosen.identity == load_tokenizer(str(tmp_path)).identity


def test_tokenizers_that_share_a_vocabulary_but_not_their_case_folding_differ(small_tokenizers, tmp_path):
    definition = Path(small_tokenizers["bert"], "tokenizer.json").read_text()
    (tmp_path / "tokenizer.json").write_text(definition.replace('"lowercase": true', '"lowercase": false'))
    assert load_tokenizer(str(tmp_path)).identity != load_tokenizer(small_tokenizers["bert"]).identity


def test_bytes_decode_whatever_a_model_may_sample():
    assert load_tokenizer("bytes").decode([104, 0xC3, 257, 5000]) == "h\ufffd[MASK]\ufffd"


def test_bytes_load_no_heavy_library():
    script = (
        "import sys, megapos.data.config; assert 'numpy' not in sys.modules\n"
        "import megapos.train.commands.prepare as command; command.load_tokenizer('bytes').identity\n"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "tokenizers", "pyarrow", "huggingface_hub"} & set(modules)


def test_a_bad_tokenizer_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"no token '<eos>'.*--end-of-text"):
        load_tokenizer("bytes", "<eos>")
    with pytest.raises(ValueError, match=r"cannot load tokenizer .*absent: it is not a folder"):
        load_tokenizer(str(tmp_path / "absent"))
    with pytest.raises(ValueError, match=r"has no tokenizer\.json"):
        load_tokenizer(str(tmp_path))
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(ValueError, match=r"invalid tokenizer\.json"):
        load_tokenizer(str(tmp_path))


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "special"),
    [("openai-community/gpt2", (50256, (), None)), ("google-bert/bert-base-uncased", (102, (101,), 103))],
)
def test_published_tokenizers_match_transformers(name, special, tmp_path):
    ours, theirs = load_tokenizer(name), AutoTokenizer.from_pretrained(name)
    assert ours.encode(PROSE) == theirs.encode(PROSE, add_special_tokens=False)
    assert (ours.end_of_text_id, ours.opening_ids, ours.mask_id) == special
    assert (ours.vocab_size, ours.special_ids) == (len(theirs), set(theirs.all_special_ids))
    ours.save(tmp_path)
    assert dict(AutoTokenizer.from_pretrained(tmp_path)(PROSE, "b")) == dict(theirs(PROSE, "b"))
