"""Named files under one root, on a disk or in a remote store."""

import os

from latentcache.storage.base import Storage, StoredFile
from latentcache.storage.local import LocalStorage

__all__ = [
    "LocalStorage",
    "Location",
    "Storage",
    "StoredFile",
    "is_remote",
    "needs_plug_in",
    "open_storage",
    "split_location",
    "user_cache",
]

Location = str | os.PathLike[str]


def is_remote(location: Location) -> bool:
    return "://" in os.fspath(location) and not os.fspath(location).startswith("file://")


def needs_plug_in(location: Location) -> bool:
    """Return whether this address would go to fsspec as it is. Only the user may name one: some protocols log in."""
    from latentcache.storage.backends import OWN_PROTOCOLS

    return is_remote(location) and os.fspath(location).partition("://")[0] not in OWN_PROTOCOLS


def split_location(location: Location) -> tuple[str, str]:
    """Return a file's folder, which `open_storage` takes, and its name there."""
    text = os.fspath(location)
    folder, name = text.rsplit("/", 1) if is_remote(text) else os.path.split(text)
    return folder or ".", name


def open_storage(location: Location) -> Storage:
    """Return the storage at a path or URL. Nothing is read or created yet."""
    if is_remote(location):
        from latentcache.storage.remote import RemoteStorage

        return RemoteStorage(os.fspath(location))
    return LocalStorage(os.fspath(location).removeprefix("file://"))


def user_cache(folder: str) -> LocalStorage:
    """Return a folder for what this machine remembers. It is under `~/.cache` on every system, as the Hub's is."""
    return LocalStorage(os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "latentcache", folder))
