"""Classifiers of every family, against transformers' `...ForSequenceClassification`."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from megapos import GPT, Architecture, Batch, Classifier, full_state_dict, generate, load_pretrained
from megapos.layers.kernels import filler_rows
from megapos.models.classifier import batch_logits
from megapos.models.huggingface.writer import export
from megapos.models.label_metrics import class_sums, scores
from megapos.models.pretrained import open_source
from tests.models import test_huggingface as language_models
from tests.models.test_huggingface import IDS, MASK, REAL, SIZES, WIDE, randomised
from tests.threads import one_thread  # noqa: F401

CASES = language_models.CASES | {
    "modernbert-mean": (
        "modernbert",
        language_models.CASES["modernbert"][1] | {"classifier_pooling": "mean"},
    ),
    "ministral": ("ministral", WIDE | language_models.GROUPED | {"sliding_window": 3}),
}
LABELS = ["no", "maybe", "yes"]
AUTO = transformers.AutoModelForSequenceClassification


def their_logits(model):
    """A text at a time, since a decoder that has no padding token takes no more."""
    return torch.cat([model(ids[real][None]).logits for ids, real in zip(IDS, REAL, strict=True)])


def assert_same(ours, theirs):
    expected = their_logits(theirs.eval())
    end_to_end = Batch(IDS[REAL][None], torch.zeros(3), torch.arange(3).repeat_interleave(MASK.sum(1))[None])
    padded_left = torch.stack([ids.roll(int((~real).sum())) for ids, real in zip(IDS, REAL, strict=True)])
    for logits in (ours(IDS, MASK), batch_logits(ours, end_to_end), ours(padded_left, MASK.flip(1))):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_classifier_comes_in_and_goes_out_with_its_logits_and_labels(tmp_path, case):
    model_type, settings = CASES[case]
    settings = copy.deepcopy(SIZES | settings) | {"id2label": dict(enumerate(LABELS))}
    theirs = randomised(AUTO.from_config(transformers.AutoConfig.for_model(model_type, **settings)))
    theirs.save_pretrained(tmp_path / "in")
    ours = load_pretrained(tmp_path / "in")
    assert ours.architecture.labels == LABELS
    assert sum(p.numel() for p in ours.parameters()) == sum(p.numel() for p in theirs.parameters())
    assert_same(ours, theirs)

    export(ours.architecture, full_state_dict(ours), tmp_path / "out")
    again = AUTO.from_pretrained(tmp_path / "out")
    assert list(again.config.id2label.values()) == LABELS
    assert_same(ours, again)


@pytest.mark.parametrize("case", ["gpt2-untied", "bert", "roberta", "gpt_neox", "modernbert"])
def test_a_language_model_gains_a_head_and_then_another(tmp_path, case):
    language_models.saved(case, tmp_path / "0")
    for step, labels in enumerate([LABELS, ["stars"]]):
        source, folder = open_source(tmp_path / str(step)), tmp_path / str(step + 1)
        ours = load_pretrained(source, labels=labels)
        assert not any(name.startswith("classifier") for name in source.tensors_for(ours.architecture))
        export(ours.architecture, full_state_dict(ours), folder, origin=source.origin)
        theirs = AUTO.from_pretrained(folder)
        assert load_file(folder / "model.safetensors").keys() == theirs.state_dict().keys()
        assert_same(ours, theirs)
    config = json.loads((folder / "config.json").read_text())
    assert (config["problem_type"], config["label2id"]) == ("regression", {"stars": 0})


def test_dropout_is_the_same_in_rows_and_end_to_end():
    architecture = Architecture(kind="bert", vocab_size=37, layers=1, dropout=0.3, labels=LABELS)
    model, key = Classifier(architecture), {"seed": 1, "first_sample": 5}
    batch = Batch(IDS[REAL][None], torch.zeros(3), torch.arange(3).repeat_interleave(MASK.sum(1))[None])
    torch.testing.assert_close(batch_logits(model, batch, **key), model(IDS, MASK, **key))
    assert not torch.allclose(model(IDS, MASK, **key), model(IDS, MASK, seed=1, first_sample=6))


def test_the_rows_that_fill_up_a_16_bit_pass_change_nothing():
    architecture = Architecture(vocab_size=37, layers=2, dropout=0.3, position="rotary", labels=LABELS)
    model, ids = Classifier(architecture), torch.randint(37, (3, 43))
    batch = Batch(ids.view(1, -1), torch.zeros(3), torch.arange(3).repeat_interleave(43)[None])
    with torch.autocast("cpu", torch.bfloat16):
        assert filler_rows(torch.zeros(3 * 43, 1)) == 3
        torch.testing.assert_close(batch_logits(model, batch, seed=1), model(ids, seed=1), atol=0.01, rtol=0)


def test_macro_f1_leaves_out_a_label_that_never_occurs():
    sums = class_sums(torch.tensor([0, 0, 1, 2, 2]), torch.tensor([0, 1, 1, 1, 0]), labels=4)
    found = scores({name: int(value) / 5 for name, value in sums.items()})
    assert found == {"f1": pytest.approx((1 / 2 + 1 / 2 + 0) / 3)}


def test_a_classifier_and_a_language_model_are_not_taken_for_each_other():
    architecture = Architecture(vocab_size=37, layers=1, labels=LABELS)
    with pytest.raises(ValueError, match=r"build on megapos\.Classifier"):
        GPT(architecture)
    with pytest.raises(ValueError, match="writes no text"):
        generate(Classifier(architecture), [1], 1)
