"""A Hugging Face Hub on loopback, with just what the real client asks for when it pushes and downloads."""

import base64
import contextlib
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import transformers.utils.hub
from huggingface_hub import constants

TOKEN, READ_TOKEN = "hf_" + "w" * 34, "hf_" + "r" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.private, self.blobs, self.commits, self.requests = {}, {}, {}, [], []
        self.failures = 0  # of the next commits
        self.before_commit = lambda: None

    def answer(self, method, path, body, token):
        """(status, JSON or bytes)"""
        self.requests.append(f"{method} {path}")
        if path.startswith("/lfs/"):
            self.blobs[path.removeprefix("/lfs/")] = body
            return 200, {}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization'] or 'me'}/{asked['name']}"
            if token != TOKEN or not repo.startswith("me/"):
                return 403, {"error": "You may not create a repo there"}
            status = 409 if repo in self.files else 200
            self.files.setdefault(repo, {})
            self.private.setdefault(repo, asked.get("private") or asked.get("visibility") == "private")
            return status, {"url": f"{self.url}/{repo}"}
        match = re.fullmatch(r"(?:/api/models)?/([\w-]+/[\w-]+)(?:\.git)?/?(.*)", path)
        repo, action = match.groups() if match else (None, "")
        if repo not in self.files or (self.private[repo] and token not in (TOKEN, READ_TOKEN)):
            return 404, {"error": "Repository not found"}
        files = self.files[repo]
        if action == "auth-check" or action.startswith("auth-check/") or method == "POST":
            if token != TOKEN:
                return 403, {"error": "This token cannot write"}
            return self.write(files, action, body)
        if action.startswith("resolve/"):
            name = action.split("/", 2)[2]
            return (200, files[name]) if name in files else (404, {"error": "Entry not found"})
        if action.startswith("tree/"):
            listed = files if action.count("/") == 1 else {}
            return 200, [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in listed]
        siblings = [{"rfilename": name} for name in files]
        return 200, {"id": repo, "private": self.private[repo], "sha": self.sha, "siblings": siblings}

    def write(self, files, action, body):
        if action == "preupload/main":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = ["lfs" if path.endswith((".safetensors", ".ckpt")) else "regular" for path in paths]
            rows = zip(paths, modes, strict=True)
            return 200, {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in rows]}
        if action == "info/lfs/objects/batch":
            objects = json.loads(body)["objects"]
            return 200, {
                "objects": [o | {"actions": {"upload": {"href": f"{self.url}/lfs/{o['oid']}"}}} for o in objects]
            }
        if action == "commit/main":
            self.before_commit()
            if self.failures:
                self.failures -= 1
                return 400, {"error": "The Hub is having a bad day"}  # the client itself would sit out a 500
            for line in map(json.loads, body.splitlines()):
                kind, value = line["key"], line["value"]
                if kind == "header":
                    self.commits.append(value["summary"])
                elif kind == "deletedFile":
                    del files[value["path"]]
                else:
                    files[value["path"]] = (
                        base64.b64decode(value["content"]) if kind == "file" else self.blobs[value["oid"]]
                    )
            return 200, {"commitUrl": f"{self.url}/me/model/commit/{self.sha}", "commitOid": self.sha}
        return 200, {}

    @property
    def sha(self):
        return f"{len(self.commits):040x}"


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, answer = self.server.answer(self.command, unquote(urlsplit(self.path).path), body, token)
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("X-Repo-Commit", self.server.sha)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound" if b"Entry" in data else "RepoNotFound")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(monkeypatch, cache):
    """Point the client, and any child process, at a new Hub. A connection to anywhere else fails the test."""
    hub, strays, connect = Hub(), [], socket.create_connection

    def only_to_hub(address, *arguments, **options):
        if tuple(address) != hub.server_address:
            strays.append(address)
            raise OSError("not the test's Hub")
        return connect(address, *arguments, **options)

    monkeypatch.setattr(socket, "create_connection", only_to_hub)
    for name, value in {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HOME": cache, "NO_PROXY": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))
    for name, value in {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_TOKEN_PATH": str(cache / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)  # a client that keeps its endpoint
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()
    assert not strays
