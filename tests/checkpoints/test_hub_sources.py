"""Hub ids are read by the real client, from a read-only stand-in on the loopback interface."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiny
import torch
from huggingface_hub import constants
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from mediator_hf.checkpoints import open_pool, read_metadata
from mediator_hf.runtime.errors import CheckpointError

NORM = "model.norm.weight"


def commit_of(folder):
    return hashlib.sha1(folder.name.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests.append(path)
        parts = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        repository, verb, revision, name = parts.groups() if parts else [None] * 4
        branches = self.server.repositories.get(repository)
        if branches is None:
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        folder = (branches | {commit_of(f): f for f in branches.values()}).get(revision or "main")
        if folder is None:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if verb == "resolve" and name not in files:
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit_of(folder)}
            return self.reply(404, b"{}", headers)
        if verb == "resolve":
            headers = {"ETag": f'"{tags[name]}"', "X-Repo-Commit": commit_of(folder)}
            return self.reply(200, files[name], headers)
        tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files]
        siblings = [{"rfilename": name} for name in files]
        info = {"id": repository, "sha": commit_of(folder), "siblings": siblings}
        self.reply(200, json.dumps(tree if verb == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(clean, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests = []
    server.repositories = {
        "lab/base": {"main": Path(clean.base)},
        "lab/tuned": {"main": Path(clean.experts["math"]), "v2": Path(clean.experts["code"])},
    }
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_weights_are_fetched_after_the_survey_at_the_revision(clean, hub, monkeypatch):
    found = read_metadata("lab/base", {"code": "lab/tuned@v2"})
    weights = Path(clean.experts["code"], "model.safetensors")
    assert not any("safetensors" in request for request in hub.requests)
    assert found.download_bytes == 2 * weights.stat().st_size

    code = open_pool(found).experts["code"]
    assert (code.hub_id, code.revision) == ("lab/tuned", commit_of(weights.parent))
    assert torch.equal(code.read(NORM), load_file(weights)[NORM])

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cached = read_metadata("lab/base", {"code": "lab/tuned@v2"})
    assert cached.download_bytes == 0
    assert torch.equal(open_pool(cached).experts["code"].read(NORM), code.read(NORM))


def test_what_from_pretrained_cached_opens_offline(clean, hub, tmp_path, monkeypatch):
    folder = Path(tiny.save(tiny.base_model(), tmp_path / "sharded", max_shard_size="200KB"))
    (folder / "README.md").write_text("from_pretrained never fetches this.")
    hub.repositories["lab/sharded"] = {"main": folder}
    stock = AutoModelForCausalLM.from_pretrained("lab/sharded")
    AutoTokenizer.from_pretrained("lab/sharded")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for spec in ("lab/sharded", f"lab/sharded@{commit_of(folder)}"):
        base = open_pool(read_metadata(spec, clean.experts)).base
        assert (base.hub_id, base.revision) == ("lab/sharded", commit_of(folder))
        assert torch.equal(base.read(NORM), stock.get_parameter(NORM))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("lab/mistyped", "neither a folder nor a repository was found at 'lab/mistyped'"),
        ("lab/tuned@v3", "lab/tuned has no revision 'v3'"),
    ],
)
def test_what_the_hub_lacks_gets_one_line(clean, hub, spec, message):
    with pytest.raises(CheckpointError, match=rf"\Amath: {message}.*\Z"):
        read_metadata(clean.base, {"math": spec})


def test_a_relative_path_is_never_looked_up(clean, hub):
    shutil.copytree(clean.base, "models/base")
    shutil.copytree(clean.experts["math"], "experts/math")
    pool = open_pool(read_metadata("models/base", {"math": "experts/math"}))
    assert pool.experts["math"].hub_id is pool.experts["math"].revision is None
    for mistyped in ("experts/maht", "./maht", "experts/deeper/maht", ""):
        with pytest.raises(CheckpointError, match=r"\Amath: neither a folder nor a repo.*\Z"):
            read_metadata("models/base", {"math": mistyped})
    assert hub.requests == []
