"""A run that gives its source new tokens and a longer context."""

import transformers
from megapos.train import cli
from torch.testing import assert_close

from megapos import load_pretrained
from megapos.models.huggingface.writer import export
from tests.models.test_extension import byte_tokenizer
from tests.models.test_huggingface import auto_class, edit_config, saved
from tests.train.runs import assert_same_run, layout, results, train


def test_a_run_extends_its_source_on_any_layout_and_exports_it(tmp_path, tiny):
    saved("qwen2", tmp_path / "small")
    base = load_pretrained(tmp_path / "small", vocab_size=258)
    export(base.architecture, base.state_dict(), tmp_path / "base")
    edit_config(tmp_path / "base", my_note=1)
    byte_tokenizer(tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.add_tokens(["ab", "<tool>"])
    tokenizer.save_pretrained(tmp_path / "more")
    settings = [word for word in tiny if not word.startswith("model.")]
    settings += [f"model.init_from={tmp_path / 'base'}", "model.context=48", "model.rotary_scaling=yarn"]
    settings += [f"data.tokenizer={tmp_path / 'more'}", "train.steps=2"]
    settings += ["data.isolate_documents=true"]

    one = train(tmp_path / "one", settings)
    four = train(tmp_path / "four", settings, layout("tensor=2 pipeline=2 sequence=true"))
    assert_same_run(results(four), results(one), tolerance=1e-4)

    cli.main(["export", str(four), str(tmp_path / "out")])
    theirs = auto_class("qwen2").from_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (theirs.config.vocab_size, theirs.config.my_note, tokenizer.model_max_length) == (260, 1, 48)
    ids = tokenizer("ab <tool> " * 10, return_tensors="pt").input_ids
    assert ids[0, :4].tolist() == [258, 32, 259, 32]
    assert_close(load_pretrained(four)(ids), theirs(ids).logits, atol=1e-4, rtol=1e-4)
