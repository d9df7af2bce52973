"""A Hugging Face hub on loopback, with one model."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

MODEL = "owner/model"


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {}  # the files of each, by name
        self.main = None
        self.lookups = 0  # of a branch
        self.flowing = threading.Event()  # While it is clear, weights stall halfway.
        self.flowing.set()
        self.cache = home / "hub"
        self.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def push(self, folder):
        """Moves main to a new commit with the folder's files."""
        self.main = f"{len(self.commits) + 1:x}" * 40
        self.commits[self.main] = {path.name: path.read_bytes() for path in folder.iterdir()}
        return self.main

    def partial_files(self):
        return list(self.cache.rglob("*.incomplete"))

    def __exit__(self, *_):
        self.flowing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        kind, revision, name = [*path.partition(MODEL)[2].split("/")[1:], "", "", ""][:3]
        if revision in ("", "main"):
            hub.lookups += MODEL in path
            revision = hub.main
        files = hub.commits.get(revision)
        if files is None or MODEL not in path:
            self.reply(b"", {"X-Error-Code": "RevisionNotFound"}, status=404)
        elif kind == "resolve":
            headers = {"X-Repo-Commit": revision, "ETag": etag(files[name])}
            self.reply(files[name], headers, may_stall=name.endswith(".safetensors"))
        elif kind == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": etag(data)}
                for name, data in files.items()
            ]
            self.reply(json.dumps(tree).encode(), {})
        else:
            siblings = [{"rfilename": name} for name in files]
            info = {"id": MODEL, "sha": revision, "siblings": siblings}
            self.reply(json.dumps(info).encode(), {})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, body, headers, status=200, may_stall=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2])
                if may_stall:
                    self.server.flowing.wait(60)
                self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass


def etag(data):
    return hashlib.sha256(data).hexdigest()
