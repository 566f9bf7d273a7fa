"""Storage on a disk, or on a file system that several machines mount."""

import errno
import os
import secrets
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from latentcache.errors import LatentCacheError, MissingError
from latentcache.storage.base import READ_FLAGS, Storage, StoredFile, count_traffic, disk_errors, read_up_to

_NO_LINKS = {errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK, errno.EINVAL}
_LOCK_SECONDS = 10
_SYNC_FLAGS = os.O_RDWR | getattr(os, "O_BINARY", 0)  # in text mode, Windows would cut off a last byte of 0x1A


class LocalStorage(Storage):
    remote = False

    def __init__(self, root: str) -> None:
        self.root = os.path.abspath(os.path.expanduser(root))

    def read(self, name: str, start: int, stop: int) -> bytes:
        with disk_errors("read", self.url(name)):
            descriptor, size = self._open(name)
            try:
                if start >= min(stop, size):
                    return b""
                os.lseek(descriptor, start, os.SEEK_SET)
                count_traffic(min(stop, size) - start, requests=1)
                return read_up_to(descriptor, min(stop, size) - start)
            finally:
                os.close(descriptor)

    def read_into(self, name: str, targets: Iterable[tuple[int, memoryview]]) -> Iterator[int]:
        """Open the file once, and spare the copy that `read` costs."""
        if not hasattr(os, "preadv"):  # Windows
            yield from super().read_into(name, targets)
            return
        with disk_errors("read", self.url(name)):
            descriptor, _ = self._open(name)
            size = requests = 0
            try:
                for offset, target in targets:
                    received = count = os.preadv(descriptor, [target], offset)
                    while count and received < len(target):
                        count = os.preadv(descriptor, [target[received:]], offset + received)
                        received += count
                    size, requests = size + received, requests + 1
                    yield received
            finally:
                os.close(descriptor)
                count_traffic(size, requests)

    def _open(self, name: str) -> tuple[int, int]:
        """Return a plain file's descriptor, which the caller closes, and its size."""
        descriptor = os.open(self.url(name), READ_FLAGS)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise MissingError(f"{self.url(name)} is not a plain file. Restore it from a copy.")
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor, status.st_size

    def exists(self, name: str) -> bool:
        return os.path.lexists(self.url(name))

    def entries(self, folder: str = "") -> Iterator[StoredFile]:
        with disk_errors("list", self.url(folder)):
            try:
                children = list(os.scandir(self.url(folder)))
            except FileNotFoundError:
                return
        for child in children:
            name = f"{folder.rstrip('/')}/{child.name}" if folder else child.name
            if child.is_dir(follow_symlinks=False):
                yield from self.entries(name)
                continue
            try:
                status = child.stat()
            except OSError:  # removed since it was listed, or a broken link
                continue
            yield StoredFile(name, status.st_size, status.st_mtime)

    def write(self, name: str, data: bytes) -> None:
        with self._staged(name, data) as staged:
            self.commit(staged, name)

    def create(self, name: str, data: bytes) -> bool:
        with self._staged(name, data) as staged:
            _sync(staged)
            created = _link_if_absent(staged, Path(self.url(name)))
            _sync(staged.parent)
            return created

    def staging_path(self, name: str) -> Path:
        path = self._inside(name)
        with disk_errors("write", path):
            _make_folder(path.parent)
        return path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")

    def commit(self, staged: Path, name: str) -> None:
        with disk_errors("write", self.url(name)):
            _sync(staged)
            staged.replace(self.url(name))
            _sync(staged.parent)

    def delete(self, name: str) -> None:
        with disk_errors("delete", self.url(name)):
            self._inside(name).unlink(missing_ok=True)

    @contextmanager
    def _staged(self, name: str, data: bytes) -> Iterator[Path]:
        staged = self.staging_path(name)
        with disk_errors("write", self.url(name)):
            try:
                staged.write_bytes(data)
                yield staged
            finally:
                staged.unlink(missing_ok=True)

    def _inside(self, name: str) -> Path:
        """Return the path of a file to change. A link in an untrusted cache must not lead a change elsewhere."""
        path = Path(self.url(name))
        if not _resolved(path.parent).is_relative_to(_resolved(self.root)):
            raise LatentCacheError(f"{path.parent} links outside {self.root}. Replace the link with a real folder.")
        return path


def _resolved(path: Path | str) -> Path:
    """Follow links, and drop the long-path prefix that Windows leaves on a folder that is just being made."""
    return Path(os.path.realpath(path).replace("\\\\?\\UNC\\", "\\\\", 1).removeprefix("\\\\?\\"))


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(path: Path) -> None:
    is_folder = path.is_dir()
    # Windows and some network file systems cannot sync a folder.
    with suppress(*([OSError] if is_folder else [])):
        descriptor = os.open(path, os.O_RDONLY if is_folder else _SYNC_FLAGS)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _link_if_absent(staged: Path, path: Path) -> bool:
    try:
        os.link(staged, path)
    except FileExistsError:
        return staged.stat().st_nlink == 2  # NFS may report a link that it made as existing
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        with _locked(path):
            if path.exists():
                return False
            staged.rename(path)
    return True


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = path.with_name(f"{path.name}.lock")
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            lock.mkdir()
            break
        except FileExistsError:
            if time.monotonic() > deadline:
                raise LatentCacheError(f"{lock} is held. If no other writer is running, remove it.") from None
            time.sleep(0.05)
    try:
        yield
    finally:
        lock.rmdir()
