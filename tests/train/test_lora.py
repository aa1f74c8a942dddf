"""LoRA under the trainer: layouts, the base that checkpoints leave out, and both kinds of export."""

import shutil

import peft
import pytest
import torch
import transformers
from megapos.train import cli
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from megapos import load_pretrained
from tests.models.test_huggingface import CASES, SIZES, auto_class, randomised
from tests.train.runs import assert_same_run, layout, results, saved, train
from tests.train.test_engine import resolved, run_steps
from tests.train.test_own_models import engine_run, plain_run

IDS = torch.randint(3, 256, (2, 9), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "settings",
    [
        "tensor=2 data=2 sequence=true zero=3 recompute=true micro_batch=3",
        "tensor=2 pipeline=2 micro_batch=4",
        "pipeline=2 data=2 zero=2 micro_batch=3",
        "tensor=2 data=2 zero=1 micro_batch=2",
    ],
)
def test_adapters_train_as_in_a_plain_loop(ranks, tiny, settings):
    experiment = "lora.rank=3 lora.train=[norm.*] model.activation=swiglu"
    assert_close(
        engine_run(ranks, tiny, experiment, settings), plain_run(tiny, experiment), atol=2e-5, rtol=2e-5
    )


def saved_base(folder, case="llama", dtype=torch.float32):
    name, settings = CASES[case]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **(SIZES | settings | {"vocab_size": 259}))
    randomised(auto_class(name).from_config(config)).to(dtype).save_pretrained(folder)
    return folder


@pytest.fixture
def tuning(tiny):
    """`tiny` without its architecture."""
    return [*(word for word in tiny if not word.startswith("model.")), "model.context=13", "lora.rank=2"]


def test_the_base_is_held_once_in_16_bits(ranks, tuning, tmp_path):
    base = saved_base(tmp_path / "base")
    config = resolved(tuning, f"model.init_from={base} {layout('data=2 precision=bf16')}")

    def check(_):
        engine, _ = run_steps(config)
        frozen = {
            piece: p for piece, p in engine.parameters.items() if ".lora." not in piece.description.name
        }
        for piece, parameter in frozen.items():
            assert parameter.dtype == (torch.bfloat16 if parameter.dim() == 2 else torch.float32)
            assert piece.bucket.master.data_ptr() == piece.bucket.weights.data_ptr()
            assert piece.bucket not in engine.update.gradients.buckets
        assert frozen
        assert all(".lora." in name for _, name, _ in engine.full_tensors())

    ranks(2, check)


def test_a_run_resumes_on_another_layout_and_knows_its_base_by_content(tuning, tmp_path):
    base = saved_base(tmp_path / "llama", dtype=torch.bfloat16)
    whole = train(tmp_path / "whole", tuning, f"model.init_from={base}")
    run = train(tmp_path / "run", tuning, f"model.init_from={base} train.stop_at=2")
    assert all(".lora." in name for name in saved(run))
    assert not (run / "base").exists()

    moved = shutil.copytree(base, tmp_path / "moved")
    weights = load_file(base / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] += 1
    save_file({name: tensor.clone() for name, tensor in weights.items()}, tmp_path / "changed")
    (tmp_path / "changed").replace(base / "model.safetensors")
    with pytest.raises(ValueError, match=r"has other weights.*run/base"):
        load_pretrained(run)
    with pytest.raises((ValueError, ChildProcessError), match="has other weights"):
        train(run, [])
    with pytest.raises(ValueError, match=r"lora\.rank was 2 and is 4"):
        train(run, ["lora.rank=4"])

    (run / "base").symlink_to(moved)
    assert_same_run(results(train(run, layout("tensor=2 sequence=true").split())), results(whole), 1e-4)


def test_a_run_that_was_the_base_may_go(tiny, tuning, tmp_path):
    first = train(tmp_path / "first", tiny, "train.steps=1")
    run = train(tmp_path / "run", tuning, f"model.init_from={first}")
    expected, before = load_pretrained(run)(IDS), load_pretrained(first)(IDS)
    shutil.rmtree(first)
    assert_close(load_pretrained(run)(IDS), expected)
    assert not torch.allclose(expected, before, atol=1e-4)
    with pytest.raises(SystemExit, match="peft needs a base in Hugging Face's format"):
        cli.main(["export", str(run), str(tmp_path / "adapter"), "--adapter"])


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama", "lora.alpha=5 lora.targets=[q_proj,v_proj,mlp.*] lora.train=[norm.*]"),
        ("gpt2", ""),
        ("gpt_neox", "lora.targets=[k_proj,v_proj,down]"),
        ("bert", ""),
    ],
)
def test_peft_and_transformers_compute_what_the_run_does(tuning, tmp_path, case, settings):
    base = saved_base(tmp_path / "base", case)
    run = train(tmp_path / "run", tuning, f"model.init_from={base} optim.lr=0.05 {settings}")
    cli.main(["export", str(run), str(tmp_path / "merged")])
    cli.main(["export", str(run), str(tmp_path / "adapter"), "--adapter"])

    expected, original = load_pretrained(run)(IDS), auto_class(case).from_pretrained(base)
    assert not torch.allclose(original(IDS).logits, expected, atol=1e-2)
    adapted = peft.PeftModel.from_pretrained(original, tmp_path / "adapter")
    for model in (adapted, auto_class(case).from_pretrained(tmp_path / "merged")):
        assert_close(model(IDS).logits, expected, atol=2e-4, rtol=2e-4)
