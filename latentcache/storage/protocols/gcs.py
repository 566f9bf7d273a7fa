"""Google Cloud Storage."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from latentcache.errors import require
from latentcache.storage.base import StoredFile
from latentcache.storage.protocols.base import WRITER, Protocol, Retry, bucket_and_prefix, files_below, http_timeout


class Gcs(Protocol):
    credentials = "Check GOOGLE_APPLICATION_CREDENTIALS, or run: gcloud auth application-default login"
    writable = True
    has_conditional_put = True

    def __init__(self, root: str) -> None:
        gcsfs = require("gcsfs", "gcs", "gs://").core
        self._bucket, self._prefix = bucket_and_prefix(root)
        self._root = f"{self._bucket}/{self._prefix}"
        emulated = {"token": "anon"} if os.environ.get("STORAGE_EMULATOR_HOST") else {}
        self._fs = gcsfs.GCSFileSystem(skip_instance_cache=True, requests_timeout=http_timeout(), **emulated)

    def read(self, name: str, start: int, stop: int) -> bytes:
        return self._fs.cat_file(self._root + name, start=start, end=stop)

    def require_file(self, name: str) -> None:
        self._writer(name)

    def entries(self, folder: str, retry: Retry) -> Iterator[StoredFile]:
        found = retry(partial(self._fs.find, self._root + folder, detail=True, update_cache=False))
        return files_below(self._root, folder, found)

    def put(self, name: str, data: bytes, writer: str | None = None) -> None:
        condition = {"mode": "create", "metadata": {WRITER: writer}} if writer else {}
        self._fs.pipe_file(self._root + name, data, **condition)

    def was_put(self, name: str, data: bytes, writer: str) -> bool:
        return self._writer(name) == writer

    def _writer(self, name: str) -> str | None:
        reply = self._fs.call("GET", "b/{}/o/{}", self._bucket, self._prefix + name, json_out=True)
        return reply.get("metadata", {}).get(WRITER)

    def upload(self, name: str, path: Path, retry: Retry) -> None:
        retry(partial(self._fs.put_file, str(path), self._root + name))  # a resumable upload, in chunks

    def delete(self, name: str) -> None:
        self._fs.rm_file(self._root + name)
