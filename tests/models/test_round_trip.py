"""Import then export changes only what training changed: every file is compared."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import load_file

from megapos import GPT, full_state_dict, load_pretrained
from megapos.data.tokenizer import load_tokenizer
from megapos.hub import open_repository
from megapos.models.huggingface.origin import Origin
from megapos.models.huggingface.writer import export
from megapos.models.pretrained import open_source
from tests.mock_hub import go_offline, serving
from tests.models.test_huggingface import (
    CASES,
    LLAMA3,
    SIZES,
    TINY,
    WIDE,
    assert_same_logits,
    edit_config,
    randomised,
    saved,
)

BESIDE = {
    "generation_config.json": '{"eos_token_id": [2, 5], "temperature": 0.6, "do_sample": true}',
    "chat_template.jinja": "{{ messages }}",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
    "special_tokens_map.json": "{}",
    "generation_config_for_summaries.json": "{}",
    "README.md": "a card",
    "Notice.txt": "a notice",
    "LICENSE": "a licence",
    "modules.json": "[]",
    "1_Pooling/config.json": "{}",
}
# It reads no `rope_parameters`.
FOR_TRANSFORMERS_4 = {
    "llama3": {"rope_theta": 50.0, "rope_scaling": {k: v for k, v in LLAMA3.items() if k != "rope_theta"}},
    "gpt_neox": {"rotary_emb_base": 50.0, "rotary_pct": 0.5},
    "modernbert": {"global_rope_theta": 90.0, "local_rope_theta": 7.0},
}
PRIVATE = {"train.json": "[]", "keys.txt": "secret", "checkpoint-5/config.json": "{}", "modeling.py": ""}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    """Each file by name: its JSON, its tensors or its bytes."""
    readers = {".json": lambda path: json.loads(path.read_bytes()), ".safetensors": load_file}
    return {
        path.relative_to(folder).as_posix(): readers.get(path.suffix, type(path).read_bytes)(path)
        for path in folder.rglob("*")
        if path.is_file()
    }


def export_again(source, folder, **options):
    source = open_source(source)
    export(source.architecture, source.tensors(), folder, origin=source.origin, **options)
    return contents(folder)


@pytest.mark.parametrize("case", CASES)
def test_every_file_comes_back_and_nothing_private_with_them(tmp_path, case):
    saved(case, tmp_path / "in")
    edit_config(
        tmp_path / "in",
        bos_token_id=1,
        pad_token_id=1 if case == "roberta" else 3,
        eos_token_id=2,
        my_note={"a": 1},
    )
    write(tmp_path / "in", BESIDE)
    before = contents(tmp_path / "in")
    write(tmp_path / "in", PRIVATE)
    after = export_again(tmp_path / "in", tmp_path / "out")
    torch.testing.assert_close(
        after.pop("model.safetensors"), before.pop("model.safetensors"), atol=0, rtol=0
    )
    before["config.json"] |= FOR_TRANSFORMERS_4.get(case, {})
    if "rope_parameters" in before["config.json"] and case not in FOR_TRANSFORMERS_4:
        before["config.json"]["rope_theta"] = before["config.json"]["rope_parameters"]["rope_theta"]
    assert after == before
    assert open_source(tmp_path / "out").stop_ids == (2, 5)


@pytest.mark.parametrize("name", ["BertForPreTraining", "BertForMultipleChoice", "BertModel"])
def test_a_bert_keeps_its_other_heads_and_gains_only_one_that_was_trained(tmp_path, name):
    theirs = randomised(getattr(transformers, name)(transformers.BertConfig(**SIZES, **WIDE)))
    theirs.save_pretrained(tmp_path / "in")
    source = open_source(tmp_path / "in")
    source.store_origin(tmp_path / "run")
    state = full_state_dict(load_pretrained(source))
    shutil.rmtree(tmp_path / "in")
    origin = Origin.stored_in(tmp_path / "run/origin")

    export(source.architecture, state, tmp_path / "same", origin=origin)
    again, report = type(theirs).from_pretrained(tmp_path / "same", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert again.config.architectures == [name]

    state["transform.dense.bias"] += 1e-4
    state["head.bias"] += 1e-4
    export(source.architecture, state, tmp_path / "tuned", origin=origin)
    tuned, report = transformers.BertForMaskedLM.from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not report["missing_keys"]
    assert tuned.config.architectures == [name if name == "BertForPreTraining" else "BertForMaskedLM"]


def test_the_pooler_that_modernbert_lacks_is_left_out_unless_it_was_trained(tmp_path, caplog):
    saved("modernbert", tmp_path / "in")
    source = open_source(tmp_path / "in")
    assert "untrained" not in caplog.text
    state = full_state_dict(load_pretrained(source))
    state["pooler.weight"] += 0.01
    with pytest.raises(ValueError, match=r"no place for pooler\.weight, which has been trained"):
        export(source.architecture, state, tmp_path / "out", origin=source.origin)


def test_what_training_changed_is_written(tmp_path):
    saved("gpt2", tmp_path / "in")
    edit_config(tmp_path / "in", eos_token_id=2, torch_dtype="float32", attn_pdrop=0.3)
    write(tmp_path / "in", BESIDE)
    source = open_source(tmp_path / "in")
    model = load_pretrained(source, dropout=0.25)
    options = {"origin": source.origin, "tokenizer": load_tokenizer("bytes"), "dtype": torch.bfloat16}
    export(model.architecture, model.state_dict(), tmp_path / "out", **options)
    after = contents(tmp_path / "out")
    config = after["config.json"]
    assert (config["resid_pdrop"], config["attn_pdrop"]) == (0.25, 0.3)
    assert (config["dtype"], config["torch_dtype"], config["eos_token_id"]) == (
        "bfloat16",
        "bfloat16",
        [2, 256],
    )
    assert after["generation_config.json"] == {
        "eos_token_id": [2, 5, 256],
        "temperature": 0.6,
        "do_sample": True,
    }
    assert "chat_template.jinja" not in after  # it belongs to the tokenizer that was replaced


@pytest.mark.parametrize(
    ("value", "way_out"),
    [(float("nan"), "before it diverged"), (1e30, "before it diverged"), (1e6, "--precision fp32")],
)
def test_weights_that_are_not_finite_are_not_exported(tmp_path, value, way_out):
    state = GPT(TINY).state_dict()
    state["norm.bias"][0] = value
    with pytest.raises(ValueError, match=f"norm.bias is not finite.*{way_out}"):
        export(TINY, state, tmp_path / "out", dtype=torch.float16)


def test_the_extra_weights_of_a_subclass_are_not_dropped(tmp_path):
    with pytest.raises(ValueError, match="no place for gate"):
        export(TINY, GPT(TINY).state_dict() | {"gate": torch.ones(1)}, tmp_path)


def test_storing_an_origin_replaces_only_an_origin(tmp_path):
    saved("gpt2", tmp_path / "first")
    saved("llama", tmp_path / "second")
    for name in ("first", "second"):
        open_source(tmp_path / name).store_origin(tmp_path / "run")
    assert Origin.stored_in(tmp_path / "run/origin").config["model_type"] == "llama"
    write(tmp_path, {"origin/notes.txt": "mine"})
    with pytest.raises(ValueError, match="not a run's"):
        open_source(tmp_path / "first").store_origin(tmp_path)
    assert contents(tmp_path / "origin") == {"notes.txt": b"mine"}


def test_a_sharded_hub_model_is_read_at_one_recorded_revision_and_then_offline(tmp_path, monkeypatch):
    old, new = saved("llama", tmp_path / "old", max_shard_size="20KB"), saved("gpt2", tmp_path / "new")
    write(tmp_path / "old", {"README.md": "a card that is never cached"})
    with serving(monkeypatch, tmp_path / "cache") as hub:
        commit = hub.push("owner/model", tmp_path / "old")
        source = open_source("owner/model")
        hub.push("owner/model", tmp_path / "new")
        assert_same_logits(load_pretrained("owner/model"), new)
        go_offline(monkeypatch)
        assert source.name == f"owner/model@{commit}"
        assert_same_logits(load_pretrained(source.name), old)
        assert_same_logits(load_pretrained("owner/model"), new)
        source.store_origin(tmp_path / "run")
    origin = Origin.stored_in(tmp_path / "run/origin")
    export(source.architecture, source.tensors(), tmp_path / "out", origin=origin)
    recorded = safe_open(tmp_path / "out/model.safetensors", "pt").metadata()
    assert (recorded["base_model"], recorded["base_revision"]) == ("owner/model", commit)


def test_offline_a_config_is_not_given_the_cached_weights_of_another_commit(tmp_path, monkeypatch):
    old = saved("gpt2", tmp_path / "model")
    with serving(monkeypatch, tmp_path / "cache") as hub:
        commit = hub.push("owner/model", tmp_path / "model")
        for file in ("config.json", "model.safetensors"):
            hf_hub_download("owner/model", file)
        edit_config(tmp_path / "model", layer_norm_epsilon=0.5)
        hub.push("owner/model", tmp_path / "model")
        hf_hub_download("owner/model", "config.json")
        go_offline(monkeypatch)
        with pytest.raises(ValueError, match=r"the cache has no model\.safetensors of commit"):
            open_source("owner/model")
        assert_same_logits(load_pretrained(f"owner/model@{commit}"), old)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_a_published_model_comes_back_file_for_file(tmp_path, name):
    repository = open_repository(name)
    after = export_again(name, tmp_path / "out")
    shutil.rmtree(tmp_path / "out")
    for file in after:
        repository.find(file)
    before = contents(repository.find("config.json").parent)
    assert {"README.md", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"} < after.keys()
    weights = {key.removeprefix("bert."): tensor for key, tensor in after.pop("model.safetensors").items()}
    before["model.safetensors"].pop("embeddings.position_ids", None)
    torch.testing.assert_close(weights, before["model.safetensors"], atol=0, rtol=0)
    assert after == {file: before[file] for file in after}
