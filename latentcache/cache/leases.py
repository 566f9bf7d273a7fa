"""Leases, by which running writers keep `gc` and each other from deleting what they are yet to list.

A lease is a small file whose name begins with a generation. It protects every snapshot and file from that one on.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from latentcache.cache import layout
from latentcache.errors import LatentCacheError, MissingError
from latentcache.hashing import digest_json
from latentcache.storage import Storage

_RENEWAL_SECONDS = 60
_EXPIRY_SECONDS = 3600  # its writer gives it up in half that time, which allows for clocks that differ
_MAX_BYTES = 100


class Lease:
    """This process's lease on a cache, which a thread renews until `release`."""

    def __init__(self, storage: Storage, generation: int) -> None:
        self.name = layout.lease_file(generation)
        self._storage, self._released, self._renewed = storage, threading.Event(), time.time()
        self._renew()
        self._thread = threading.Thread(target=self._keep_renewing, name="latentcache-lease", daemon=True)
        self._thread.start()

    @property
    def is_held(self) -> bool:
        """Whether it has protected the writer's files all along. A process that was suspended may have lost it."""
        return not self._released.is_set() and time.time() - self._renewed < _EXPIRY_SECONDS / 2

    def release(self) -> None:
        self._released.set()
        self._thread.join()  # or a renewal could bring the file back
        with suppress(LatentCacheError):  # it expires
            self._storage.delete(self.name)

    def _renew(self) -> None:
        self._storage.write(self.name, f"{_process_table()} {os.getpid()}\n".encode())
        if self.is_held:
            self._renewed = time.time()

    def _keep_renewing(self) -> None:
        while not self._released.wait(_RENEWAL_SECONDS):
            with suppress(LatentCacheError):
                self._renew()


def running_writers(storage: Storage) -> Iterator[tuple[str, int]]:
    """Yield the name and the generation of each lease whose writer may be alive."""
    for file in storage.entries(layout.LEASES_FOLDER):
        match = layout.LEASE.fullmatch(file.name)
        if match and time.time() - file.modified < _EXPIRY_SECONDS and not _has_died(storage, file.name):
            yield file.name, layout.generation_of(match["unique"])


def _has_died(storage: Storage, name: str) -> bool:
    """Tell whether a lease's process is known to be gone, which only its own machine can."""
    try:
        table, pid = storage.read(name, 0, _MAX_BYTES).decode().split()
        if table == _process_table():
            os.kill(int(pid), 0)
    except (MissingError, ProcessLookupError):
        return True
    except (ValueError, OverflowError, PermissionError):
        pass
    return False


def _process_table() -> str:
    """Name the processes whose ids mean the same as here. Outside Linux nothing does, so the name is never the same."""
    try:
        return digest_json(
            [Path("/proc/sys/kernel/random/boot_id").read_text(), os.stat("/proc/self/ns/pid").st_ino]
        ).hex()
    except OSError:
        return os.urandom(16).hex()
