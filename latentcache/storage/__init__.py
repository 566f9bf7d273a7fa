"""Named files under one root, on a disk or in an object store."""

import os

from latentcache.storage.base import Storage, StoredFile
from latentcache.storage.local import LocalStorage

__all__ = ["LocalStorage", "Location", "Storage", "StoredFile", "is_remote", "open_storage"]

Location = str | os.PathLike[str]


def is_remote(location: Location) -> bool:
    return "://" in os.fspath(location) and not os.fspath(location).startswith("file://")


def open_storage(location: Location) -> Storage:
    """The storage at a path or URL. Nothing is read or created yet."""
    if is_remote(location):
        from latentcache.storage.remote import RemoteStorage

        return RemoteStorage(os.fspath(location))
    return LocalStorage(os.fspath(location).removeprefix("file://"))
