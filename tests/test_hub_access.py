"""`megapos.hub`, against a hub on this machine."""

import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from megapos.hub import open_repository
from tests.mock_hub import Handler, go_offline, serving

NAME = "owner/model"
OLD = {"config.json": b'{"age": "old"}', "model.safetensors": b"old", "templates/tools.jinja": b"tools"}
NEW = {"config.json": b'{"age": "new"}', "model.safetensors": b"new"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        yield hub


def content(repository):
    return repository.read_object("config.json")["age"], repository.find("model.safetensors").read_text()


def test_every_file_is_of_the_commit_that_was_opened(hub):
    old = hub.push(NAME, OLD)
    opened = open_repository(NAME)
    new = hub.push(NAME, NEW)
    assert (opened.pinned_name, content(opened)) == (f"{NAME}@{old}", ("old", "old"))
    assert (open_repository(NAME).revision, content(open_repository(NAME))) == (new, ("new", "new"))


def test_a_cached_file_of_an_older_commit_is_not_mixed_in(hub):
    hub.push(NAME, OLD)
    hf_hub_download(NAME, "config.json")
    hub.push(NAME, NEW)
    assert content(open_repository(NAME)) == ("new", "new")


def test_a_revision_can_be_named_and_a_cached_commit_needs_no_request(hub):
    old = hub.push(NAME, OLD, branch="v1")
    hub.push(NAME, NEW)
    assert content(open_repository(f"{NAME}@v1")) == ("old", "old")
    hub.requests.clear()
    pinned = open_repository(f"{NAME}@{old}")
    assert (content(pinned), pinned.find("absent"), hub.requests) == (("old", "old"), None, [])


@pytest.mark.parametrize("filled_by", ["megapos", "another program"])
@pytest.mark.parametrize("cause", ["offline mode", "no connection"])
def test_a_full_cache_needs_no_hub(hub, monkeypatch, filled_by, cause):
    commit = hub.push(NAME, OLD)
    for file in OLD:
        open_repository(NAME).find(file) if filled_by == "megapos" else hf_hub_download(NAME, file)
    if cause == "offline mode":
        go_offline(monkeypatch)
    else:
        hub.shutdown()
        hub.server_close()
    repository = open_repository(NAME)
    assert (repository.revision, content(repository)) == (commit, ("old", "old"))
    assert repository.find("absent") is None


def test_offline_a_file_that_is_not_cached_is_not_taken_for_absent(hub, monkeypatch):
    hub.push(NAME, OLD)
    open_repository(NAME)
    go_offline(monkeypatch)
    with pytest.raises(ValueError, match=r"OFFLINE is set, and the cache lacks its model\.safetensors"):
        open_repository(NAME).find("model.safetensors")


def test_offline_a_cache_needs_only_the_files_that_results_depend_on(hub, monkeypatch):
    hub.push(NAME, OLD | {"merges.txt": b"", "onnx/config.json": b"{}", "tokenizer_config.json": b"{}"})
    snapshot_download(NAME, allow_patterns=["config.json", "*.safetensors"])
    go_offline(monkeypatch)
    repository = open_repository(NAME)
    assert (content(repository), repository.find("merges.txt")) == (("old", "old"), None)
    with pytest.raises(ValueError, match=r"the cache lacks its tokenizer_config\.json"):
        repository.find("tokenizer_config.json")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/gated", "gated.*access.*hf auth login"),
        ("owner/modle", "not a folder.*check the spelling"),
        (f"{NAME}@v9", "no branch, tag or commit"),
        ("runs/no/such", "not a folder, and not a hub name"),
    ],
)
def test_a_refusal_names_its_cause(hub, name, message):
    hub.push(NAME, OLD)
    hub.push("owner/gated", OLD)
    hub.gated.add("owner/gated")
    with pytest.raises(ValueError, match=message):
        open_repository(name)


def test_a_download_that_breaks_off_is_named(hub, monkeypatch):
    hub.push(NAME, OLD)
    repository = open_repository(NAME)
    monkeypatch.setattr(Handler, "do_GET", lambda handler: None)  # it hangs up without an answer
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
    with pytest.raises(ValueError, match=r"did not serve its model\.safetensors"):
        repository.find("model.safetensors")


def test_a_folder_reads_as_the_hub_does(hub, tmp_path):
    folder = tmp_path / "model@home"
    (folder / "templates").mkdir(parents=True)
    for file, data in OLD.items():
        (folder / file).write_bytes(data)
    hub.push(NAME, folder)
    for repository in open_repository(folder), open_repository(NAME):
        assert repository.files() == ["config.json", "model.safetensors"]
        assert repository.files("templates") == ["templates/tools.jinja"]
        assert content(open_repository(repository.pinned_name)) == ("old", "old")
        assert [repository.find(file) for file in ("absent", "templates", "../cache")] == [None] * 3
    (folder / "tokenizer.json").symlink_to("../blobs/123")
    with pytest.raises(ValueError, match="link to a file that is gone"):
        open_repository(folder).find("tokenizer.json")
