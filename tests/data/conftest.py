import pytest

from tests.data.families import write_all


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture(scope="session")
def small_tokenizers(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("tokenizers"))
