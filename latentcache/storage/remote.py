"""Storage at an address, with retries for what passes and a prompt, named error for what does not."""

import os
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from latentcache.errors import LatentCacheError, MissingError
from latentcache.storage.backends import Backend, backend_of
from latentcache.storage.base import Storage, StoredFile, count_traffic, disk_errors
from latentcache.storage.retries import Retrier, failure_reason, http_status

T = TypeVar("T")


class _ExistsError(LatentCacheError):
    """A conditional put found its object there."""


class RemoteStorage(Storage):
    """Files in an object store, on a web server, or behind any other protocol of fsspec."""

    remote = True

    def __init__(self, url: str) -> None:
        self._backend_class = backend_of(url)
        self.root = url.rstrip("/")
        self.listable = self._backend_class.listable
        self._connections: dict[int, Backend] = {}  # by process, since a connection does not survive a fork
        self._lock = threading.Lock()
        self._retrier = Retrier()
        self._keeps_condition = False  # whether the store has been seen to refuse a conditional put
        self._readable: str | None = None  # a file that has been read

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_connections": {}, "_lock": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    def read(self, name: str, start: int, stop: int) -> bytes:
        if stop <= start:
            return b""
        data = self._request("read", name, lambda: _within_file(self._backend().read, name, start, stop)) or b""
        self._readable = self._readable or name
        count_traffic(len(data), requests=1)
        return data

    def exists(self, name: str) -> bool:
        try:
            self._request("look for", name, lambda: _within_file(self._backend().require_file, name))
        except MissingError:
            return False
        return True

    def entries(self, folder: str = "") -> Iterator[StoredFile]:
        if not self.listable:
            raise LatentCacheError(f"Cannot list {self.url(folder)}: HTTP has no listings. Work on a copy instead.")
        retry, begun = partial(self._request, "list", folder), False
        try:
            for file in retry(self._backend).entries(f"{folder.strip('/')}/".lstrip("/"), retry):
                begun = True
                is_folder_marker = not file.name or file.name.endswith("/")
                if not is_folder_marker:
                    yield file
        except MissingError:
            if begun:  # half a listing must not pass for a whole one
                raise

    def write(self, name: str, data: bytes) -> None:
        self._change("write", name, lambda: self._backend().put(name, data))

    def create(self, name: str, data: bytes) -> bool:
        # Some stores ignore the condition. Until this one has shown otherwise, never let it overwrite.
        if not self._keeps_condition and self.exists(name):
            return False
        writer = uuid.uuid4().hex
        if not self._put_if_absent(name, data, writer):
            # The object may be this call's own, if the reply to an earlier attempt was lost.
            return self._request("read", name, lambda: self._backend().was_put(name, data, writer))
        is_untested = self._backend_class.has_conditional_put and not self._keeps_condition
        if is_untested and self._put_if_absent(name, data, writer):
            self.delete(name)
            raise self._unconditional()
        return True

    def _put_if_absent(self, name: str, data: bytes, writer: str) -> bool:
        try:
            self._change("create", name, lambda: self._backend().put(name, data, writer))
        except _ExistsError:
            self._keeps_condition = True
            return False
        return True

    def staging_path(self, name: str) -> Path:
        return Path(tempfile.gettempdir(), f"latentcache-{uuid.uuid4().hex}{Path(name).suffix}")

    def commit(self, staged: Path, name: str) -> None:
        retry = partial(self._change, "write", name)
        with disk_errors("upload", staged):
            retry(self._backend).upload(name, staged, retry)
        staged.unlink()

    def delete(self, name: str) -> None:
        with suppress(MissingError):
            self._change("delete", name, lambda: self._backend().delete(name))

    def _backend(self) -> Backend:
        process = os.getpid()
        if process not in self._connections:
            with self._lock:
                if process not in self._connections:
                    self._connections[process] = self._backend_class(self.root)
        return self._connections[process]

    def _change(self, verb: str, name: str, request: Callable[[], T]) -> T:
        if not self._backend_class.writable:
            raise self._read_only(verb, name)
        return self._request(verb, name, request)

    def _request(self, verb: str, name: str, request: Callable[[], T]) -> T:
        try:
            return self._retrier.run(request, f"{verb} {self.url(name)}")
        except LatentCacheError:
            raise
        except Exception as error:
            raise self._explain(verb, name, error) from error

    def _explain(self, verb: str, name: str, error: Exception) -> LatentCacheError:
        status, reason, url = http_status(error), failure_reason(error), self.url(name)
        if isinstance(error, NotImplementedError) and verb in ("write", "create", "delete"):
            return self._read_only(verb, name)
        if status == HTTPStatus.NOT_FOUND and verb in ("write", "create"):
            return MissingError(f"Cannot {verb} {url}: the bucket does not exist. Create it first.")
        if status == HTTPStatus.NOT_FOUND or (status == HTTPStatus.FORBIDDEN and self._hides_missing_file(name)):
            return MissingError(f"{url} does not exist.")
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return LatentCacheError(f"Cannot {verb} {url}: access denied ({reason}). {self._backend_class.credentials}")
        if status == HTTPStatus.PRECONDITION_FAILED and verb == "create":
            return _ExistsError(f"{url} exists already.")
        if status == HTTPStatus.NOT_IMPLEMENTED and verb == "create":
            return self._unconditional()
        return LatentCacheError(f"Cannot {verb} {url}: {reason}.")

    def _hides_missing_file(self, name: str) -> bool:
        """Tell whether a refusal only means that there is no such file, as S3's does for those who may not list.

        It does if the server still gives a file that it gave before.
        """
        return not self.listable and self._readable not in (None, name) and self.exists(str(self._readable))

    def _read_only(self, verb: str, name: str) -> LatentCacheError:
        return LatentCacheError(
            f"Cannot {verb} {self.url(name)}: this kind of address can only be read. "
            "Write the cache to a disk, s3:// or gs://, and upload the folder."
        )

    def _unconditional(self) -> LatentCacheError:
        return LatentCacheError(
            f"The store at {self.root} has no conditional put, so two writers could damage a cache there. "
            "Write the cache to a disk or to another store, and upload it with the store's own tool."
        )


def _within_file(request: Callable[..., T], *arguments: object) -> T | None:
    """Make a request. Return None if the file ends before the range that is asked for begins."""
    try:
        return request(*arguments)
    except Exception as error:
        if http_status(error) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return None
        raise
