"""Runs the commands and the program of docs/tutorial.md as they are written, with fewer steps."""

import re
import shlex
from pathlib import Path

import pytest
from megapos.train.cli import main

from megapos import generate, load_pretrained
from tests.commands.samples import TEXT
from tests.train import runs

PAGE = (runs.ROOT / "docs/tutorial.md").read_text()
SHORTER = "train.steps=4", "train.device=cpu", "train.precision=fp32", "train.sample_tokens=5"


def test_the_tutorial_leads_from_text_files_to_the_same_model_in_transformers(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("corpus").mkdir()
    for name in re.findall(r"^  (\w+\.txt)$", PAGE, re.MULTILINE):
        Path("corpus", name).write_text(f"{name}\n{TEXT}", "utf-8")

    printed = {}
    for line in re.findall(r"^\$ megapos (.*)", PAGE, re.MULTILINE):
        words = shlex.split(line)
        main([*words, *SHORTER] if words[0] == "train" else words)
        printed[words[0]] = "".join(capsys.readouterr())
    assert list(printed) == ["train", "plot", "eval", "generate", "export"]

    run = Path("runs/mine")
    assert re.search(r"^Model .*", PAGE, re.MULTILINE)[0] in (run / "train.log").read_text()
    assert Path("loss.png").exists()
    assert float(printed["eval"].split()[1]) == pytest.approx(runs.values(run, "val_loss")[-1], abs=1e-4)
    assert printed["generate"].startswith("ROMEO:")
    assert "to my-model as a GPT2LMHeadModel" in printed["export"]

    (program,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    variables = {}
    exec(program, variables)
    ours = list(generate(load_pretrained(run), list(b"ROMEO:"), 50, temperature=0))
    assert variables["ids"][0].tolist() == [*b"ROMEO:", *ours]
