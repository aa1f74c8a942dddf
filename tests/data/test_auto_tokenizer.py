"""A tokenizer means one thing: whatever it is used for, a text gets the ids that AutoTokenizer gives it."""

import json
import pickle
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoTokenizer

from megapos.data import documents, fragments
from megapos.data.tokenizer import load_tokenizer
from tests.data.samples import PROSE, dataset, json_lines, prepared

BUILT = (
    "bytes gpt gpt2 qwen side_files llama3 llama llama2 llama_legacy mistral "
    "bert bert_cased bert_renamed unigram xlm"
)
PUBLISHED = [
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "EleutherAI/pythia-70m",
    "FacebookAI/roberta-base",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
]
SPELLED = (
    "<|endoftext|> <|im_start|> <|im_end|> <tool> <image> <turn> <s> </s> <mask> <pad> "
    "[MASK] [CLS] [SEP] <|end|>"
)
WORDS = [*PROSE.split(), *SPELLED.split(), " ", " ", "  ", "\n", "\n\n", "\t", "1", "e\u0301", "ﬁ", "▁"]
TEXTS = st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=12).map("".join)
EVERYTHING = " " + PROSE + " a ".join(WORDS) + "".join(WORDS)


@pytest.fixture(
    scope="module",
    params=[*BUILT.split(), *(pytest.param(name, marks=pytest.mark.hub) for name in PUBLISHED)],
)
def pair(request, small_tokenizers, tmp_path_factory):
    """Our tokenizer and transformers'."""
    name = small_tokenizers.get(request.param, request.param)
    ours = load_tokenizer(name)
    if name == "bytes":
        ours.save(name := tmp_path_factory.mktemp("bytes"))
    return ours, AutoTokenizer.from_pretrained(name)


@given(TEXTS)
@example(EVERYTHING)
@settings(max_examples=25)
def test_inputs_and_prompts_get_its_ids(pair, text):
    ours, theirs = pair
    framed = theirs(text, return_special_tokens_mask=True, verbose=False)
    assert ours.encode_input(text) == framed.input_ids
    assert ours.vocab_size == len(theirs)
    if plain := theirs.encode(text, add_special_tokens=False, verbose=False):
        assert ours.encode_prompt(text) == framed.input_ids[: framed.special_tokens_mask.index(0)] + plain


def test_training_documents_get_its_ids_and_end_once(pair, tmp_path):
    ours, theirs = pair
    end = ours.end_of_text
    texts = ["red cat runs", f"green dog{end}", f"{end}one{end}{end} two", EVERYTHING.replace(end, "") * 3]
    expected = []
    for document in ["red cat runs", "green dog", "one", " two", texts[-1]]:
        ids = theirs(document, verbose=False).input_ids
        expected += ids if ids[-1] == ours.end_of_text_id else [*ids, ours.end_of_text_id]
    with patch.object(documents, "BLOCK_SIZE", 7), patch.object(fragments, "FRAGMENT_SIZE", 40):
        source = json_lines(tmp_path / "x.jsonl", texts)
        assert prepared(tmp_path / "out", source, "--tokenizer", ours.name) == expected


@given(TEXTS, TEXTS)
@example("a", " 東京 🙂 naps")
@settings(max_examples=15)
def test_streamed_text_is_what_it_decodes(pair, prompt, text):
    ours, theirs = pair
    before, after = ours.encode_prompt(f"The {prompt}."), ours.encode(f"{text}.")
    whole = theirs.decode(before + after, clean_up_tokenization_spaces=False)
    assert ours.decode(before) + "".join(ours.decode_stream(before, after)) == whole


@given(st.data())
@settings(max_examples=10)
def test_any_ids_can_be_streamed(pair, data):
    ours, _ = pair
    ids = data.draw(st.lists(st.integers(0, min(ours.vocab_size, 300) - 1), max_size=20))
    pieces = ours.decode_stream(ours.encode_prompt("東"), ids + ours.encode("The quick fox"))
    assert "".join(pieces).endswith("quick fox")


def test_as_text_a_spelled_token_is_never_special(pair):
    ours, theirs = pickle.loads(pickle.dumps(pair[0])), pair[1]
    unknown = {theirs.unk_token_id, *(theirs.get_vocab().get(token) for token in ("<unk>", "[UNK]"))}
    ids = ours.encode(f"{SPELLED} a{ours.end_of_text}", "text")
    assert not set(ids) & (ours.special_ids - (unknown - {ours.end_of_text_id}))
    assert ours.encode(PROSE, "text") == ours.encode(PROSE)


@pytest.mark.parametrize("model_type", ["gpt2", "mistral", "bert"])
@pytest.mark.parametrize("family", BUILT.split())
def test_an_export_through_a_run_has_the_same_ids(family, model_type, small_tokenizers, tmp_path):
    ours = load_tokenizer(small_tokenizers.get(family, family))
    ours.save(tmp_path / "run")
    AutoConfig.for_model(model_type).save_pretrained(tmp_path / "out")
    load_tokenizer(str(tmp_path / "run")).save(tmp_path / "out")
    theirs, again = AutoTokenizer.from_pretrained(tmp_path / "out"), load_tokenizer(str(tmp_path / "out"))
    assert theirs(EVERYTHING).input_ids == again.encode_input(EVERYTHING) == ours.encode_input(EVERYTHING)
    assert (again.identity, again.mask_id) == (ours.identity, ours.mask_id)
    # Transformers 4 gives token types from the generic class unless it is told not to.
    config = json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    assert config.get("tokenizer_class") != "TokenizersBackend"
    if config.get("tokenizer_class") == "PreTrainedTokenizerFast":
        assert ("token_type_ids" in config["model_input_names"]) == (model_type == "bert")
    assert model_type == "bert" or "token_type_ids" not in theirs("a")


@pytest.mark.parametrize(
    ("family", "model_type"),
    [
        ("qwen", "qwen3"),
        ("side_files", "llama"),
        ("llama2", "llama"),
        ("gpt2", "gpt2"),
        ("bert_cased", "bert"),
    ],
)
def test_an_export_through_a_run_has_the_same_files(family, model_type, small_tokenizers, tmp_path):
    def files(folder):
        paths = (path for path in Path(folder).rglob("*.*") if path.name != "config.json")
        return {path.relative_to(folder): path.read_bytes() for path in paths}

    load_tokenizer(small_tokenizers[family]).save(tmp_path / "run")
    AutoConfig.for_model(model_type).save_pretrained(tmp_path / "out")
    load_tokenizer(str(tmp_path / "run")).save(tmp_path / "out")
    assert files(tmp_path / "out") == files(small_tokenizers[family])


def test_a_config_that_splits_special_tokens_splits_a_spelled_end_too(small_tokenizers, tmp_path):
    folder = shutil.copytree(small_tokenizers["gpt"], tmp_path / "gpt")
    (folder / "tokenizer_config.json").write_text('{"split_special_tokens": true}')
    expected = AutoTokenizer.from_pretrained(folder)("a<|endoftext|>b").input_ids
    source = json_lines(tmp_path / "x.jsonl", ["a<|endoftext|>b"])
    assert prepared(tmp_path / "out", source, "--tokenizer", folder) == [*expected, 0]


def test_the_start_token_and_parsing_can_be_turned_off(small_tokenizers, tmp_path):
    name, source = small_tokenizers["llama3"], json_lines(tmp_path / "x.jsonl", ["a<|end|>b<|begin|>"] * 9)
    theirs = AutoTokenizer.from_pretrained(name)
    data = dataset(source, tokenizer=name, start_token=False, special_tokens="text")
    plain = theirs.encode("a<|end|>b<|begin|>", add_special_tokens=False, split_special_tokens=True)
    assert data.corpora[0].files[0].tokens.tolist() == [*plain, theirs.eos_token_id] * 9
    assert data.notes == []
    assert "spells 18 special tokens" in dataset(source, tokenizer=name).notes[0]


@pytest.mark.parametrize("family", ["bytes", "gpt", "llama3"])
@pytest.mark.parametrize("special_tokens", ["parse", "text"])
def test_bytes_are_counted_as_the_text_has_them(family, special_tokens, small_tokenizers):
    tokenizer, text = load_tokenizer(small_tokenizers.get(family, family)), PROSE + "\ufffd 한글"
    end = tokenizer.end_of_text
    ids = [*tokenizer.opening_ids, *tokenizer.encode(text + end, special_tokens)]
    expected = len(text.encode()) + (1 if special_tokens == "parse" else len(end))
    assert tokenizer.byte_count(ids) == sum(tokenizer.byte_count([token]) for token in ids) == expected


@pytest.mark.parametrize("family", ["llama2", "unigram", "gpt2"])
def test_the_space_that_a_tokenizer_puts_before_a_document_is_no_byte_of_it(family, small_tokenizers):
    tokenizer, text = load_tokenizer(small_tokenizers[family]), "café 東京は大きい </s> dogs"
    document = [*tokenizer.opening_ids, *tokenizer.encode(text, "text"), tokenizer.end_of_text_id]
    assert tokenizer.byte_count(document * 3) == 3 * len(f"{text}\n".encode())


NEW, OLD = {"extra_special_tokens": ["<tool>"]}, {"additional_special_tokens": ["<image>"]}


@pytest.mark.parametrize("family", ["gpt", "llama2", "bert_cased", "xlm"])
@pytest.mark.parametrize(
    ("config", "token_map"),
    [
        (OLD, {"additional_special_tokens": ["<tool>"]}),
        (OLD, NEW),
        ({"extra_special_tokens": {"tool_token": "<tool>"}}, OLD),
        ({"pad_token": "<tool>"}, {"pad_token": {"content": "<image>", "lstrip": True}}),
        ({"split_special_tokens": True}, {}),
        ({"add_bos_token": False, "add_eos_token": True, "add_prefix_space": False}, {}),
    ],
)
def test_configs_are_combined_as_it_combines_them(family, config, token_map, small_tokenizers, tmp_path):
    folder = shutil.copytree(small_tokenizers[family], tmp_path / family)
    stated = load_tokenizer(str(folder)).files.object("tokenizer_config.json")
    (folder / "tokenizer_config.json").write_text(json.dumps(stated | config))
    (folder / "special_tokens_map.json").write_text(json.dumps(token_map))
    theirs = AutoTokenizer.from_pretrained(folder)
    assert load_tokenizer(str(folder)).encode_input(EVERYTHING) == theirs(EVERYTHING).input_ids
