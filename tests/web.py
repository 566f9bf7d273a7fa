"""A web server on loopback that serves a folder, honours ranges, and fails on request."""

import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.last_headers = self.headers
        path = server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        path = path / "index" if path.is_dir() else path
        fault = server.faults.pop(0) if server.faults else None
        if fault == "stall":
            return server.closing.wait()
        if isinstance(fault, int) or not path.is_file():
            return self.reply(fault or 404, b"", {"X-Error-Code": "EntryNotFound"})
        data, wanted = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (wanted and server.ranges):
            return self.reply(200, data, {})
        start, part = int(wanted[1]), data[int(wanted[1]) : int(wanted[2]) + 1]
        headers = {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"}
        return self.reply(206 if part else 416, part, headers, cut=fault == "cut")

    def reply(self, status, body, headers, cut=False):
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


@contextmanager
def serving(folder):
    """`server.faults` lists what the next requests meet: a status, "cut" or "stall"."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.folder, server.faults, server.ranges, server.closing = folder, [], True, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()
