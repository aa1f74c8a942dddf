import itertools
import os

import pytest
import torch
from megapos.train.settings.compose import quoted
from megapos.train.settings.hardware import can_compile

from tests.rehearsal import rank as fake_rank
from tests.rehearsal.server import Server


@pytest.fixture(scope="session")
def fake_gpus(tmp_path_factory):
    """Calls a function in a process that believes in H100s."""
    if torch.cuda.is_available():
        pytest.skip("there is a real GPU, on which the tests marked `gpu` run")
    if not can_compile("cpu") and not os.environ.get("REHEARSAL_REQUIRED"):
        pytest.skip("needs a C++ compiler")
    server = Server(tmp_path_factory.mktemp("guard"))
    yield server
    server.close()


@pytest.fixture
def rehearse(fake_gpus, tmp_path):
    """Rehearses one rank of a job, and fails on any race between streams and any stray host tensor."""
    folders = (tmp_path / f"run{index}" for index in itertools.count())

    def run(overrides, ranks, rank=0, plant=None, run_dir=None):
        usual = ["train.steps=3", "data.val_samples=1", "log.tensorboard=false"]
        usual.append(f"run_dir={quoted(str(run_dir or next(folders)))}")
        rehearsal = fake_gpus(fake_rank.rehearse, usual + overrides.split(), ranks, rank, plant)
        assert not rehearsal.record.races, f"races between streams: {sorted(rehearsal.record.races)}"
        assert not rehearsal.record.strays, "host tensors in device operations"
        return rehearsal

    return run
