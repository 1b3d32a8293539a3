"""As much of the Hugging Face Hub as loading needs, on loopback. It serves folders, and keeps every request."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

TOKEN = "made-up"
_ROUTE = re.compile(r"/(api/models/)?([^/]+/[^/]+)(?:/(resolve|revision|tree)/([^/]+)/?(.*))?")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append(f"{self.command} {path}")
        api, name, kind, revision, rest = found.groups() if (found := _ROUTE.fullmatch(path)) else [""] * 5
        if name not in self.server.commits:
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        commits = {hashlib.sha1(bytes(folder)).hexdigest(): folder for folder in self.server.commits[name]}
        commit = revision if revision in commits else list(commits)[-1]
        files = {file.name: file for file in commits[commit].iterdir()}
        if api and kind == "tree":
            listed = [{"type": "file", "path": each, "size": 1, "oid": commit} for each in files if not rest]
            return self.answer(200, json.dumps(listed).encode())
        if api:
            return self.answer(200, json.dumps({"id": name, "sha": commit}).encode())
        if "gated" in name and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        if rest not in files:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = files[rest].read_bytes()
        return self.answer(200, content, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'})

    do_HEAD = do_POST = do_GET

    def answer(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serving(commits):
    """`commits` has each repository's folders, the newest last. One with "gated" in its name asks for `TOKEN`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits, server.requests = commits, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
