"""`megapos export`, checked with transformers."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from megapos import load_pretrained
from megapos.data.tokenizer import load_tokenizer
from megapos.models.pretrained import open_source
from tests.commands.samples import TEXT, edit_manifest, train
from tests.train import runs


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
