"""The project as it is shipped: the wheel, the benchmark, and the docs' list of settings."""

import os
import re
import shutil
import sys
import sysconfig
import zipfile
from dataclasses import asdict

import pytest
from megapos.train.settings.config import Config, flatten

from tests.train.runs import ROOT, command


def test_the_wheel_has_one_top_level_name_and_trains_in_any_folder(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "my folder"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "tests"))
    built = command(
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "-w",
        tmp_path,
        source,
        program=[sys.executable],
    )
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["megapos"]
    assert (site / "megapos/py.typed").exists()
    for folder, installed in {
        "megapos": "megapos",
        "train": "megapos/train",
        "configs": "megapos/configs",
    }.items():
        for path in (*(ROOT / folder).rglob("*.py"), *(ROOT / folder).rglob("*.yaml")):
            assert (site / installed / path.relative_to(ROOT / folder)).exists()

    work.mkdir()
    (work / "train.py").write_text("raise SystemExit('the user has a train.py of their own')")
    # -S keeps the editable install out of it.
    paths = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": paths, "XDG_CACHE_HOME": str(tmp_path)}}
    done = command(
        "-S",
        "-m",
        "megapos.train",
        "train.steps=2",
        "data.val_samples=2",
        program=[sys.executable],
        **options,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert len(list(work.glob("runs/*/checkpoints/step_2"))) == 1


@pytest.mark.slow
def test_the_benchmark_agrees_with_megatron_core_and_reports_a_ratio():
    done = command(
        "-m",
        "scripts.bench",
        "tensor",
        "--small",
        "--rounds=1",
        "--device=cpu",
        program=[sys.executable],
        cwd=ROOT,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"Megatron-Core \(local spec\) .* \d+\.\d\d ", done.stdout)


def test_every_setting_is_in_the_docs():
    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    for key in flatten(asdict(Config())):
        assert f"`{key}`" in docs or f"`{key.rpartition('.')[2]}`" in docs, key
