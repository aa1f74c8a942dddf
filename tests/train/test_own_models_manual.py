"""The worked examples of docs/own-models.md run as they are printed."""

import re
import shlex

from megapos.train import cli

from tests.train.runs import ROOT, metrics, train

PAGE = (ROOT / "docs/own-models.md").read_text()


def saved_example(folder, class_name, file_name):
    blocks = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    (folder / file_name).write_text(next(code for code in blocks if f"class {class_name}(" in code))


def printed_command(start):
    return shlex.split(next(line for line in PAGE.splitlines() if line.startswith(start)))[1:]


def test_the_changed_block_passes_verify(tmp_path, tiny, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saved_example(tmp_path, "Gated", "gated.py")
    command, *settings = printed_command("megapos verify +model.parts")
    cli.main([command, *tiny, *settings])
    assert "tensor 2" in (output := capsys.readouterr().out)
    assert "OK" in output


def test_the_own_loss_and_the_auxiliary_one_are_logged(tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved_example(tmp_path, "Late", "late.py")
    saved_example(tmp_path, "Quiet", "quiet.py")
    _, *settings = printed_command("megapos train model._target_=late")
    train(tmp_path / "run", [*tiny, *settings], "+model.parts.mlp._target_=quiet.Quiet")
    for name in ("accuracy", "mlp_size", "auxiliary"):
        assert [step for step, _ in metrics(tmp_path / "run", name)] == [1, 2, 3, 4]
        assert [step for step, _ in metrics(tmp_path / "run", f"val_{name}")] == [4]
