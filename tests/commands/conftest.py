"""Runs that the tests of several commands share."""

import pytest
from megapos.train.cli import main

from tests.commands.samples import TEXT, train
from tests.threads import one_thread  # noqa: F401


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, and returns what it printed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(*arguments):
        capsys.readouterr()
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="package")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text(TEXT, "utf-8")
    return path


@pytest.fixture(scope="package")
def gpt_run(corpus):
    layout = "parallel.tensor=2", "checkpoint.every=2", "checkpoint.keep=2"
    return train(corpus.parent / "gpt", corpus, "train.steps=4", "train.global_batch=4", *layout)


@pytest.fixture(scope="package")
def bert_run(corpus):
    model = "model=bert_tiny", "model.position=learned", "parallel.tensor=1", "parallel.pipeline=2"
    return train(corpus.parent / "bert", corpus, "train.steps=2", "train.global_batch=4", *model)
