"""A trained model gets new tokens, a longer context or other rotary positions, and its export has them."""

import json

import pytest
import torch
import transformers
from torch.testing import assert_close

from megapos import full_state_dict, load_pretrained
from megapos.data.tokenizer import load_tokenizer
from megapos.models.huggingface.writer import export
from megapos.models.pretrained import open_source
from tests.models.test_huggingface import IDS, auto_class, edit_config, saved

LONG = torch.randint(4, 37, (2, 40), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("case", ["gpt2", "llama", "roberta", "modernbert"])
@torch.no_grad()
def test_old_tokens_keep_their_logits_and_a_new_one_gets_their_mean(ranks, tmp_path, case):
    expected, sizes = saved(case, tmp_path)(IDS).logits, {"vocab_size": 60, "context": 40}
    model = load_pretrained(tmp_path, **sizes)
    old, new = model(IDS).split([37, 23], -1)
    assert_close(old, expected, atol=1e-4, rtol=1e-4)
    assert_close(new, expected.mean(-1, keepdim=True).expand_as(new), atol=1e-4, rtol=1e-4)
    for state in ranks(3, lambda group: full_state_dict(load_pretrained(tmp_path, group=group, **sizes))):
        assert_close(state, model.state_dict(), atol=0, rtol=0)


def test_new_positions_repeat_the_learned_ones(tmp_path):
    table = saved("roberta", tmp_path).roberta.embeddings.position_embeddings.weight
    longer = load_pretrained(tmp_path, max_positions=30).embeddings.positions.weight
    assert torch.equal(longer, torch.cat([table, table[2:], table[2:4]]))


YARN = {"rope_type": "yarn", "factor": 2.5, "original_max_position_embeddings": 16, "rope_theta": 50.0}


@pytest.mark.parametrize(
    ("case", "changes", "rope"),
    [
        ("gpt2", {"vocab_size": 40}, None),
        ("roberta", {"vocab_size": 40}, None),
        ("llama", {}, {"rope_type": "default", "rope_theta": 50.0}),
        ("llama", {"position_base": 900.0}, {"rope_type": "default", "rope_theta": 900.0}),
        ("llama", {"rotary_scaling": "yarn"}, YARN),
        ("llama3", {"rotary_scaling": "none"}, {"rope_type": "default"}),
        ("llama3", {"rotary_factor": 9.0}, {"rope_type": "llama3", "factor": 9.0}),
        ("qwen2", {"rotary_scaling": "linear"}, {"rope_type": "linear", "factor": 2.5}),
        ("gpt_neox", {"rotary_scaling": "yarn"}, YARN | {"partial_rotary_factor": 0.5}),
        ("modernbert", {"position_base": 900.0, "rotary_scaling": "linear"}, None),
    ],
)
@torch.no_grad()
def test_the_export_carries_the_change(tmp_path, case, changes, rope):
    saved(case, tmp_path / "in")
    edit_config(tmp_path / "in", my_note=1)
    source = open_source(tmp_path / "in")
    ours = load_pretrained(source, context=40, **changes)
    assert source.origin.describes(ours.architecture)
    export(ours.architecture, ours.state_dict(), tmp_path / "out", origin=source.origin)
    theirs = auto_class(case).from_pretrained(tmp_path / "out")
    assert_close(ours(LONG), theirs(LONG).logits, atol=1e-4, rtol=1e-4)
    assert open_source(tmp_path / "out").architecture == ours.architecture
    assert theirs.config.my_note == 1
    assert rope is None or rope.items() <= theirs.config.rope_parameters.items()


@torch.no_grad()
def test_a_window_that_covered_all_positions_does_not_come_back_in_a_longer_export(tmp_path):
    saved("mistral", tmp_path / "in")
    edit_config(tmp_path / "in", sliding_window=16)
    source = open_source(tmp_path / "in")
    ours = load_pretrained(source, context=40)
    export(ours.architecture, ours.state_dict(), tmp_path / "out", origin=source.origin)
    theirs = auto_class("mistral").from_pretrained(tmp_path / "out")
    assert_close(ours(LONG), theirs(LONG).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 36}, "vocab_size=36 .* can only grow"),
        ({"max_positions": 8}, "max_positions=8 .* can only grow"),
        ({"position_base": 5.0}, "learned and not rotary"),
        ({"rotary_scaling": "yarn"}, "needs model.position=rotary"),
    ],
)
def test_a_change_that_the_weights_cannot_follow_is_refused(tmp_path, changes, message):
    saved("gpt2", tmp_path)
    with pytest.raises(ValueError, match=message):
        load_pretrained(tmp_path, **changes)


def byte_tokenizer(folder, added=()):
    """Saved as a user would: by transformers."""
    folder.mkdir(exist_ok=True)
    load_tokenizer("bytes").save(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, model_max_length=16)
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_only_added_tokens_extend_a_tokenizer(tmp_path):
    plain = load_tokenizer("bytes")
    one = load_tokenizer(byte_tokenizer(tmp_path / "one", ["東京"]))
    two = load_tokenizer(byte_tokenizer(tmp_path / "two", ["<tool>", "東京"]))
    assert one.extends(plain) and two.extends(plain)
    assert not plain.extends(one)
    assert not two.extends(one)  # it gives 東京 another id

    path = tmp_path / "one/tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"normalizer": {"type": "Lowercase"}}))
    assert not load_tokenizer(str(path.parent)).extends(plain)
