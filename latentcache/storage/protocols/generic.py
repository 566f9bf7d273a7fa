"""Any other store for which fsspec has a file system, through the calls that all of those offer."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

from latentcache.storage.base import StoredFile
from latentcache.storage.protocols.base import Protocol, Retry, stored_file


class Generic(Protocol):
    credentials = "Check the settings of the protocol's fsspec plug-in, and the store's permissions."
    writable = True

    def __init__(self, root: str) -> None:
        self._connect = partial(url_to_fs, root, skip_instance_cache=True)
        fs, path = self._connect()
        self._root = f"{path.rstrip('/')}/"
        self._idle: list[AbstractFileSystem] = [fs]

    @contextmanager
    def _connection(self) -> Iterator[AbstractFileSystem]:
        """A file system for one request at a time, since some are a single socket. One that fails is not used again."""
        try:
            fs = self._idle.pop()
        except IndexError:
            fs, _ = self._connect()
        fs.invalidate_cache()  # other processes write too
        try:
            yield fs
        except (FileNotFoundError, FileExistsError):  # an answer, not a failure
            self._idle.append(fs)
            raise
        self._idle.append(fs)

    def read(self, name: str, start: int, stop: int) -> bytes:
        with self._connection() as fs:
            return fs.cat_file(self._root + name, start=start, end=stop)

    def require_file(self, name: str) -> None:
        with self._connection() as fs:
            if fs.info(self._root + name)["type"] == "directory":  # fsspec's `exists` takes any failure for a no
                raise FileNotFoundError(name)

    def entries(self, folder: str, retry: Retry) -> Iterator[StoredFile]:
        # fsspec's `find` and `walk` leave out a folder whose listing fails, so an outage would shrink a dataset.
        for details in retry(partial(self._children, folder)):
            name = folder + posixpath.basename(details["name"].rstrip("/"))
            if details["type"] == "directory":
                yield from self.entries(f"{name}/", retry)
            else:
                yield stored_file(name, details)

    def _children(self, folder: str) -> list[dict[str, Any]]:
        path = self._root + folder
        with self._connection() as fs:
            try:
                listed = fs.ls(path, detail=True)
            except (FileNotFoundError, NotADirectoryError):
                return []
        return [details for details in listed if details["name"].strip("/") != path.strip("/")]

    def put(self, name: str, data: bytes, writer: str | None = None) -> None:
        with self._connection() as fs:
            path = self._with_folder(fs, name)
            if writer:
                fs.pipe_file(path, data, mode="create")
            else:
                fs.pipe_file(path, data)

    def was_put(self, name: str, data: bytes, writer: str) -> bool:
        """There is nowhere to note the writer, so the bytes must tell."""
        return self.read(name, 0, len(data) + 1) == data

    def upload(self, name: str, path: Path, retry: Retry) -> None:
        def whole() -> None:
            with self._connection() as fs:
                fs.put_file(str(path), self._with_folder(fs, name))

        retry(whole)

    def _with_folder(self, fs: AbstractFileSystem, name: str) -> str:
        """The path of a file to write, in a folder that exists."""
        path = self._root + name
        make_folder = partial(fs.makedirs, posixpath.dirname(path), exist_ok=True)
        # FTP and SFTP look first and then make, so at each level another writer may come in between.
        for _ in range(name.count("/")):
            with suppress(Exception):  # the last attempt reports a real failure
                make_folder()
                return path
            fs.invalidate_cache()
        make_folder()
        return path

    def delete(self, name: str) -> None:
        self.require_file(name)  # FTP reports a missing file as it does a refusal
        with self._connection() as fs:
            fs.rm_file(self._root + name)
