"""A web server on loopback that serves a folder, honours ranges, and fails on request."""

import json
import math
import re
import shutil
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.last_headers = self.headers
        server.requests.append(self.path)
        path = server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        path = path / "index" if path.is_dir() else path
        fault = server.faults.pop(0) if server.faults else None
        if seconds := server.spend_request():
            return self.reply(429, b"", {"RateLimit": f'"api";r=400;t=299, "resolvers";r=0;t={seconds}'})
        if isinstance(fault, dict):
            return self.reply(429, b"", fault)
        if fault == "stall":
            return server.closing.wait()
        if isinstance(fault, int) or not path.is_file():
            return self.reply(fault or server.missing, b"", {"X-Error-Code": "EntryNotFound"})
        data, wanted = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (wanted and server.ranges):
            return self.reply(200, data, {})
        start, part = int(wanted[1]), data[int(wanted[1]) : int(wanted[2]) + 1]
        headers = {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"}
        return self.reply(206 if part else 416, part, headers, cut=fault == "cut")

    def reply(self, status, body, headers, cut=False):
        self.server.sent.append(len(body))
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    missing = 404  # S3 answers 403 to those who may not list the bucket
    quota = None  # requests in each window, as on the Hugging Face Hub
    window_seconds, window_end, spent, refused = 2, 0, 0, 0

    def spend_request(self):
        """The seconds until the next window if this one is used up, and else 0."""
        if self.quota is None:
            return 0
        if (now := time.monotonic()) >= self.window_end:
            self.window_end, self.spent = now + self.window_seconds, 0
        self.spent += 1
        self.refused += self.spent > self.quota
        return math.ceil(self.window_end - now) if self.spent > self.quota else 0


@contextmanager
def serving(folder):
    """`server.faults` lists what the next requests meet: a status, the headers of a 429, "cut" or "stall"."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.folder, server.faults, server.ranges, server.closing = folder, [], True, threading.Event()
        server.requests, server.sent = [], []  # their paths, and the lengths of the replies
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()


@contextmanager
def serving_as_hub(dataset, scratch):
    """Serve a folder as the dataset repository hf://datasets/me/set, to this process and those that it starts."""
    api, files = scratch / "api/datasets/me/set", scratch / "datasets/me/set/resolve/main"
    shutil.copytree(dataset, files)
    for folder in (files, *(path for path in files.rglob("*") if path.is_dir())):
        listing = api / "tree/main" / folder.relative_to(files) / "index"
        listing.parent.mkdir(parents=True, exist_ok=True)
        rows = [
            {"type": "file" if path.is_file() else "directory", "size": path.stat().st_size, "oid": "abc"}
            | {"path": path.relative_to(files).as_posix()}
            for path in folder.iterdir()
        ]
        listing.write_text(json.dumps(rows))
    (api / "index").write_text(json.dumps({"id": "me/set"}))
    with serving(scratch) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", server.url)
        patch.setenv("HF_TOKEN", "hf_dummy")
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        patch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 60)  # whatever the environment says
        yield server
