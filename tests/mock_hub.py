"""A small Hugging Face hub on this machine, which huggingface_hub is pointed at."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

API = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)(?:/(?P<call>revision|tree)/(?P<revision>[^/]+))?")
FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.revisions, self.gated, self.requests = {}, set(), []

    def push(self, name, files, branch="main"):
        """Make `files`, a folder or a dict of bytes, the head of a branch. Returns the commit."""
        if not isinstance(files, dict):
            paths = [path for path in files.rglob("*") if path.is_file()]
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        commit = digest(repr({file: digest(content) for file, content in files.items()}).encode())
        self.revisions.setdefault(name, {}).update({branch: (commit, files), commit: (commit, files)})
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        match = API.fullmatch(path) or FILE.fullmatch(path)
        if not match or match["name"] not in self.server.revisions:
            return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        if not (found := self.server.revisions[match["name"]].get(match["revision"] or "main")):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        if match.re is API:
            tree = [{"type": "file", "path": f, "size": len(c), "oid": digest(c)} for f, c in files.items()]
            answer = tree if match["call"] == "tree" else {"id": match["name"], "sha": commit}
            return self.reply(200, json.dumps(answer).encode(), {})
        if match["name"] in self.server.gated:  # as on the real hub, its list of files is public
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        if (content := files.get(match["file"])) is None:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.reply(200, content, {"X-Repo-Commit": commit, "ETag": f'"{digest(content)}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(monkeypatch, cache):
    """A `Hub` that this process takes for the real one, with an empty cache."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        try:
            yield hub
        finally:
            hub.shutdown()


def go_offline(monkeypatch):
    """What HF_HUB_OFFLINE=1 does when huggingface_hub is imported."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
