"""Object stores and web servers, with retries for what passes and a prompt, named error for what does not."""

import logging
import os
import random
import re
import ssl
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from latentcache.errors import LatentCacheError, MissingError, UsageError
from latentcache.storage.base import Storage, StoredFile, disk_errors
from latentcache.storage.protocols import PROTOCOLS, Protocol

logger = logging.getLogger(__name__)

RETRY_SECONDS = 300.0  # outlasts a server's restart, and is half of the time after which NCCL gives up on a rank
FIRST_RETRY_SECONDS = 20.0  # a server that has never answered is more likely a wrong address
LONGEST_RATION_SECONDS = 3600.0  # that one request waits in all when the server says how long to wait
_TRANSIENT_STATUSES = {408, 409, 429, 500, 502, 503, 504}  # 409: two conditional puts overlapped
# By name, since they come from optional libraries: aiohttp, botocore, httpx and requests.
_TRANSIENT_CLASSES = {
    *("ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError", "TransportError"),
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError", "ChunkedEncodingError", "Timeout"),
}
_PARAMETER = re.compile(r";\s*(\w+)\s*=\s*(\d+)")

T = TypeVar("T")
_thread = threading.local()
_jitter = random.SystemRandom()  # leaves the training script's `random` alone, and differs between ranks


def give_up_when(event: threading.Event) -> None:
    """Make the calling thread stop retrying once `event` is set."""
    _thread.stop = event


class _ExistsError(LatentCacheError):
    """A conditional put found its object there."""


class RemoteStorage(Storage):
    """Files under an s3://, gs://, hf://, http:// or https:// address. The last three can only be read."""

    remote = True

    def __init__(self, url: str) -> None:
        scheme, _, path = url.partition("://")
        if scheme not in PROTOCOLS or not path.strip("/"):
            raise UsageError(f"Cannot open {url}. Give a path, or an s3://, gs://, hf:// or https:// address.")
        self.root = url.rstrip("/")
        self._kind = PROTOCOLS[scheme]
        self.listable = self._kind.listable
        self._connections: dict[int, Protocol] = {}  # by process, since a connection does not survive a fork
        self._lock = threading.Lock()
        self._answered = False
        self._conditional = False  # whether the store has been seen to refuse a conditional put
        self._warned_at = -float("inf")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_connections": {}, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    def read(self, name: str, start: int, stop: int) -> bytes:
        def attempt(store: Protocol) -> bytes:
            try:
                return store.read(name, start, stop)
            except Exception as error:
                if _status(error) == 416:  # the file ends before `start`
                    return b""
                raise

        return self._retry("read", name, attempt) if stop > start else b""

    def read_ranges(self, name: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        if len(ranges) < 2:
            return super().read_ranges(name, ranges)
        with ThreadPoolExecutor(min(len(ranges), 16)) as pool:
            return list(pool.map(lambda span: self.read(name, *span), ranges))

    def exists(self, name: str) -> bool:
        def attempt(store: Protocol) -> None:
            try:
                store.touch(name)
            except Exception as error:
                if _status(error) != 416:  # an empty file
                    raise

        try:
            self._retry("look for", name, attempt)
        except MissingError:
            return False
        return True

    def entries(self, folder: str = "") -> Iterator[StoredFile]:
        if not self.listable:
            raise LatentCacheError(f"Cannot list {self.url(folder)}: HTTP has no listings. Work on a copy instead.")
        prefix = f"{folder.strip('/')}/".lstrip("/")

        def page(token: str | None, store: Protocol) -> tuple[list[StoredFile], str | None]:
            return store.page(prefix, token)

        try:
            entries, token = self._retry("list", folder, partial(page, None))
        except MissingError:
            return
        while True:
            yield from (entry for entry in entries if entry.name and not entry.name.endswith("/"))  # not folder markers
            if not token:
                return
            entries, token = self._retry("list", folder, partial(page, token))

    def write(self, name: str, data: bytes) -> None:
        self._change("write", name, lambda store: store.put(name, data))

    def create(self, name: str, data: bytes) -> bool:
        # Some stores ignore the condition. Until this one has shown otherwise, never let it overwrite.
        if not self._conditional and self.exists(name):
            return False
        writer = uuid.uuid4().hex
        if not self._put_if_absent(name, data, writer):
            # The object may be this call's own, if the reply to an earlier attempt was lost.
            return self._retry("read", name, lambda store: store.writer(name)) == writer
        if not self._conditional and self._put_if_absent(name, data, writer):
            self.delete(name)
            raise self._unconditional()
        return True

    def _put_if_absent(self, name: str, data: bytes, writer: str) -> bool:
        try:
            self._change("create", name, lambda store: store.put(name, data, writer))
        except _ExistsError:
            self._conditional = True
            return False
        return True

    def _unconditional(self) -> LatentCacheError:
        return LatentCacheError(
            f"The store at {self.root} has no conditional put, so two writers could damage a cache there. "
            "Write the cache to a disk or to another store, and upload it with the store's own tool."
        )

    def staging_path(self, name: str) -> Path:
        return Path(tempfile.gettempdir(), f"latentcache-{uuid.uuid4().hex}{Path(name).suffix}")

    def commit(self, staged: Path, name: str) -> None:
        def retry(request: Callable[[], T]) -> T:
            return self._retry("write", name, lambda _: request())

        with disk_errors("upload", staged):
            self._change("write", name, lambda store: store).upload(name, staged, retry)
        staged.unlink()

    def delete(self, name: str) -> None:
        with suppress(MissingError):
            self._change("delete", name, lambda store: store.delete(name))

    def _change(self, verb: str, name: str, attempt: Callable[[Protocol], T]) -> T:
        if not self._kind.writable:
            raise LatentCacheError(
                f"Cannot {verb} {self.url(name)}: this kind of address can only be read. "
                "Write the cache to a disk, s3:// or gs://, and upload the folder."
            )
        return self._retry(verb, name, attempt)

    def _store(self) -> Protocol:
        process = os.getpid()
        if process not in self._connections:
            with self._lock:
                if process not in self._connections:
                    self._connections[process] = self._kind(self.root)
        return self._connections[process]

    def _retry(self, verb: str, name: str, attempt: Callable[[Protocol], T]) -> T:
        started, pause, rationed = time.monotonic(), 0.1, 0.0
        while True:
            try:
                result = attempt(self._store())
            except LatentCacheError:
                raise
            except Exception as error:
                self._answered |= _status(error) is not None
                if not _is_transient(error):
                    raise self._explain(verb, name, error) from error
                failure = f"Cannot {verb} {self.url(name)}: {_reason(error)}."
                if _status(error) == 429 and (asked := _asked_wait(error)):
                    rationed += asked
                    self._await_ration(failure, asked, rationed)
                    started = time.monotonic()  # the server is not failing, so this uses up no patience
                else:
                    self._wait(failure, time.monotonic() - started, pause)
                    pause = min(2 * pause, 5.0)
            else:
                self._answered = True
                return result

    def _wait(self, failure: str, waited: float, pause: float) -> None:
        """Sleep before the next attempt, or raise if there is to be none."""
        patience = _patience(RETRY_SECONDS if self._answered else FIRST_RETRY_SECONDS)
        if waited >= patience:
            raise LatentCacheError(
                f"{failure} Gave up after {waited:.0f} s. Check the address and the server, "
                "or set LATENTCACHE_RETRY_SECONDS to wait longer."
            )
        if waited > 1:
            self._warn(f"{failure} Trying again for up to {patience:.0f} s.")
        _sleep(failure, pause * _jitter.uniform(0.5, 1))

    def _await_ration(self, failure: str, seconds: float, in_all: float) -> None:
        remedy = "To read a cache often, fetch it with `latentcache copy`."
        if in_all > LONGEST_RATION_SECONDS:
            raise LatentCacheError(f"{failure} The server asks for {in_all:.0f} s of waiting. Try later. {remedy}")
        self._warn(f"{failure} The server asks to wait {seconds:.0f} s. {remedy}")
        _sleep(failure, seconds + _jitter.uniform(0, 1))  # so that the threads and ranks do not all return at once

    def _warn(self, message: str) -> None:
        if time.monotonic() - self._warned_at > 30:
            self._warned_at = time.monotonic()
            logger.warning("%s", message)

    def _explain(self, verb: str, name: str, error: Exception) -> LatentCacheError:
        status, url = _status(error), self.url(name)
        if status == 404 and verb in ("write", "create"):
            return MissingError(f"Cannot {verb} {url}: the bucket does not exist. Create it first.")
        if status == 404:
            return MissingError(f"{url} does not exist.")
        if status in (401, 403):
            return LatentCacheError(f"Cannot {verb} {url}: access denied ({_reason(error)}). {self._kind.credentials}")
        if status == 412:
            return _ExistsError(f"{url} exists already.")
        if status == 501 and verb == "create":
            return self._unconditional()
        return LatentCacheError(f"Cannot {verb} {url}: {_reason(error)}.")


def _sleep(failure: str, seconds: float) -> None:
    if getattr(_thread, "stop", threading.Event()).wait(seconds):
        raise LatentCacheError(f"{failure} Stopped before the server came back.")


def _asked_wait(error: Exception) -> float:
    """The seconds until a used-up quota returns, as in `RateLimit: "resolvers";r=0;t=55`, or else `Retry-After`."""
    for cause in _causes(error):
        if headers := getattr(cause, "headers", None) or getattr(getattr(cause, "response", None), "headers", None):
            quotas = [dict(_PARAMETER.findall(quota)) for quota in headers.get("RateLimit", "").split(",")]
            waits = [quota.get("t", "") for quota in quotas if quota.get("r") == "0"] or [
                headers.get("Retry-After", "")
            ]
            return max(float(wait) if wait.isdecimal() else 0 for wait in waits)
    return 0


def _patience(default: float) -> float:
    setting = os.environ.get("LATENTCACHE_RETRY_SECONDS")
    try:
        return float(setting) if setting else default
    except ValueError:
        raise UsageError(f"LATENTCACHE_RETRY_SECONDS must be a number of seconds, not {setting!r}.") from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: Exception) -> int | None:
    """The HTTP status behind an error, wherever its library keeps it."""
    if isinstance(error, FileNotFoundError):
        return 404
    if isinstance(error, FileExistsError):
        return 412
    if str(error).startswith("Forbidden: "):  # gcsfs
        return 403
    for cause in _causes(error):
        reply = getattr(cause, "response", None)
        if isinstance(reply, dict):
            slow = reply.get("Error", {}).get("Code") == "RequestTimeout"  # which S3 sends as 400
            return 408 if slow else reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
        own = "code" if type(cause).__name__ == "HttpError" else "status"  # aiohttp's `code` is 400 for a cut reply
        status = getattr(reply, "status_code", None) or getattr(cause, own, None)
        if isinstance(status, int):
            return status
    return None


def _is_transient(error: Exception) -> bool:
    if (status := _status(error)) is not None:
        return status in _TRANSIENT_STATUSES
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in _causes(error)):
        return False
    return any(kind.__name__ in _TRANSIENT_CLASSES for cause in _causes(error) for kind in type(cause).__mro__)


def _reason(error: Exception) -> str:
    if isinstance(getattr(error, "status", None), int):  # aiohttp's own text repeats the address
        return f"HTTP {_status(error)}"
    return " ".join(str(error).split()).rstrip(".")[:300] or "the server did not answer in time"
