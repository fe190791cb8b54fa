"""A Hub on the loopback interface that the real client can push to and download from."""

import base64
import contextlib
import hashlib
import json
import os
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub
import pytest
import transformers.utils.hub
from huggingface_hub import constants

TOKEN = "stand-in"
REPO = r"([^/]+/[^/]+)"


class Refusal(Exception):
    """Its arguments are a status and an error code."""


@dataclass
class Repository:
    private: bool = False
    gated: bool = False
    branches: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)

    def commit(self, files, branch="main"):
        sha = hashlib.sha1(f"{id(self)} {len(self.commits)}".encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha

    @property
    def files(self):
        return self.commits[self.branches["main"]]


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        path = unquote(self.path.partition("?")[0])
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(path)
        routes = {
            "/api/whoami-v2": self.whoami,
            "/api/repos/create": self.create,
            "/api/validate-yaml": dict,
            f"/api/models/{REPO}/preupload/.+": self.preupload,
            f"/api/models/{REPO}/commit/(.+)": self.commit,
            f"/api/models/{REPO}/branch/(.+)": self.branch,
            f"/api/models/{REPO}/tree/([^/]+)/?(.*)": self.tree,
            f"/api/models/{REPO}(?:/revision/(.+))?": self.info,
            f"/{REPO}.git/info/lfs/objects/batch": self.batch,
            "/upload/(.+)": self.upload,
            f"/{REPO}/resolve/([^/]+)/(.+)": self.resolve,
        }
        status, self.extra = 200, {}
        try:
            pattern = next((key for key in routes if re.fullmatch(key, path)), None)
            if pattern is None:
                raise Refusal(404, "EntryNotFound")
            content = routes[pattern](*re.fullmatch(pattern, path).groups())
        except Refusal as refusal:
            status, code = refusal.args
            content, self.extra = {"error": code}, self.extra | {"X-Error-Code": code}
        if fault := next((fault for fault in self.server.faults if fault[0] in path), None):
            self.server.faults.remove(fault)
            if fault[1] is None:
                return
            status = fault[1]
            self.extra.update(*fault[2:])
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in (self.extra | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *arguments):
        pass

    def find(self, name, revision):
        if (repository := self.server.repositories.get(name)) is None:
            raise Refusal(404, "RepoNotFound")
        if repository.private and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise Refusal(401, "RepoNotFound")
        sha = repository.branches.get(revision or "main", revision)
        if sha not in repository.commits:
            raise Refusal(404, "RevisionNotFound")
        return repository, sha, repository.commits[sha]

    def whoami(self):
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise Refusal(401, "InvalidToken")
        auth = {"accessToken": {"role": self.server.role}}
        return {"name": "me", "orgs": [{"name": "lab"}], "auth": auth}

    def create(self):
        self.whoami()
        asked = json.loads(self.body)
        name = f"{asked.get('organization') or 'me'}/{asked['name']}"
        if name not in self.server.repositories:
            private = asked.get("visibility") == "private" or bool(asked.get("private"))
            self.server.repositories[name] = Repository(private)
            self.server.repositories[name].commit({})
        return {"url": f"{self.server.endpoint}/{name}"}

    def branch(self, name, branch):
        repository, sha, _ = self.find(name, None)
        repository.branches.setdefault(branch, sha)
        return {}

    def preupload(self, name):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {p: "lfs" if p.endswith(".safetensors") else "regular" for p in paths}
        return {
            "files": [{"path": p, "uploadMode": modes[p], "shouldIgnore": False} for p in paths]
        }

    def batch(self, name):
        objects = json.loads(self.body)["objects"]
        for entry in (entry for entry in objects if entry["oid"] not in self.server.blobs):
            entry["actions"] = {"upload": {"href": f"{self.server.endpoint}/upload/{entry['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def upload(self, oid):
        self.server.blobs[oid] = self.body
        return {}

    def commit(self, name, branch):
        self.whoami()
        if self.server.full:
            raise Refusal(403, "StorageLimitReached")
        repository, _, files = self.find(name, branch)
        files = dict(files)
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        sha = repository.commit(files, branch)
        return {"commitOid": sha, "commitUrl": f"{self.server.endpoint}/{name}/commit/{sha}"}

    def info(self, name, revision):
        repository, sha, files = self.find(name, revision)
        siblings = [{"rfilename": path} for path in files]
        for file in siblings if "blobs=" in self.path else ():
            if file["rfilename"].endswith(".safetensors"):
                data = files[file["rfilename"]]
                sha256 = hashlib.sha256(data).hexdigest()
                file["lfs"] = {"size": len(data), "sha256": sha256, "pointerSize": 130}
        access = {"private": repository.private, "gated": repository.gated and "manual"}
        return {"id": name, "sha": sha, "siblings": siblings} | access

    def tree(self, name, revision, folder):
        return [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in self.find(name, revision)[2].items()
            if path.startswith(folder)
        ]

    def resolve(self, name, revision, path):
        _, self.extra["X-Repo-Commit"], files = self.find(name, revision)
        if path not in files:
            raise Refusal(404, "EntryNotFound")
        self.extra["ETag"] = f'"{hashlib.sha1(files[path]).hexdigest()}"'
        return files[path]


class Hub(ThreadingHTTPServer):
    """The user "me" belongs to "lab". `role` is the token's; a `full` Hub refuses commits.

    Each of `faults` is part of a path and a status, and spoils the reply to one such request after
    it was carried out. With no status, the connection is dropped. Headers may follow the status.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.blobs, self.requests = {}, {}, []
        self.role, self.full = "write", False
        self.faults = []

    def add(self, name, folder, branch="main", **extra_files):
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths} | extra_files
        return self.repositories.setdefault(name, Repository()).commit(files, branch)

    def environment(self, home):
        """For another process that is to use this Hub, with an empty cache in `home`."""
        kept = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        return kept | {
            "HF_ENDPOINT": self.endpoint,
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_XET": "1",
        }


@contextlib.contextmanager
def running(home):
    """Point this process's client at a new stand-in, logged in and with its cache in `home`."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        settings = {
            "ENDPOINT": hub.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.endpoint
            + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        # These two clients were built before the endpoint changed.
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.endpoint)
        patch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)
        patch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
