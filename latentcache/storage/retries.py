"""What a remote store's failure means, whichever library raised it, and how long to keep trying."""

import asyncio
import logging
import os
import random
import re
import ssl
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from http import HTTPStatus
from math import inf
from typing import Any, TypeVar

from latentcache.errors import LatentCacheError, UsageError, cause_of
from latentcache.redaction import without_secrets
from latentcache.storage.base import count_traffic

logger = logging.getLogger(__name__)

RETRY_SECONDS = 300.0  # outlasts a server's restart, and is half of the time after which NCCL gives up on a rank
FIRST_RETRY_SECONDS = 20.0  # a server that has never answered is more likely a wrong address
LONGEST_QUOTA_SECONDS = 3600.0  # that one request waits in all when the server says how long to wait
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5.0
_SECONDS_BETWEEN_WARNINGS = 30
HUNG_SECONDS = 1.0  # the least after which a read is made a second time
_HUNG_RATIO = 8  # to the usual time of a read, so that a slow server is not asked for everything twice
_SLOW_BYTES_A_SECOND = 8 << 20
_NEWEST_SHARE = 0.05  # of the usual time

T = TypeVar("T")
_thread = threading.local()
_jitter = random.SystemRandom()  # leaves the training script's `random` alone, and differs between ranks

_TRANSIENT_STATUSES = {408, 409, 429, 500, 502, 503, 504}  # 409: two conditional puts overlapped
# By name, since most come from optional libraries: aiohttp, botocore, httpx, requests and ftplib.
_TRANSIENT_CLASSES = {
    *("ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError", "TransportError"),
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError", "ChunkedEncodingError", "Timeout"),
    *("EOFError", "error_temp"),
}
_PARAMETER = re.compile(r";\s*(\w+)\s*=\s*(\d+)")


def give_up_when(event: threading.Event) -> None:
    """Make the calling thread stop retrying once `event` is set."""
    _thread.stop = event


class _RetryLog:
    """Counts and logs requests that are made again. Two a minute are warnings, and the others are for debugging."""

    def __init__(self) -> None:
        self._warned_at, self._unreported = -inf, 0

    def add(self, message: str, is_minor: bool = False) -> None:
        count_traffic(requests=1, retries=1)
        if is_minor or time.monotonic() - self._warned_at <= _SECONDS_BETWEEN_WARNINGS:
            self._unreported += 1
            logger.debug("%s", without_secrets(message))
            return
        others = f" Other retries since the last warning: {self._unreported:,}." if self._unreported else ""
        self._warned_at, self._unreported = time.monotonic(), 0
        logger.warning("%s%s", without_secrets(message), others)


class Hedger:
    """Makes a read a second time when the first hangs, and takes whichever answers first."""

    def __init__(self, run: Callable[..., Any]) -> None:
        """`run` calls an async function with its arguments in an event loop, and waits for the result."""
        self._run, self._usual_seconds, self._log = run, 0.0, _RetryLog()

    def read(self, request: Callable[[], Coroutine[Any, Any, bytes]], size: int, url: str) -> bytes:
        patience = max(HUNG_SECONDS, _HUNG_RATIO * self._usual_seconds) + size / _SLOW_BYTES_A_SECOND
        attempts: list[asyncio.Task[bytes]] = []
        started = time.monotonic()
        try:
            data = self._run(_race, request, patience, attempts)
        finally:
            if len(attempts) > 1:
                message = f"A read of {url} had no answer after {patience:.1f} s, so it was made a second time."
                self._log.add(message, is_minor=attempts[0].done() and not attempts[0].cancelled())  # it was only slow
        self._usual_seconds += _NEWEST_SHARE * (time.monotonic() - started - self._usual_seconds)
        return data


async def _race(request: Callable[[], Coroutine[Any, Any, T]], patience: float, attempts: list[asyncio.Task[T]]) -> T:
    """Return the result of the attempt that ends first. If that is a failure, retrying is quicker than the other."""
    try:
        for timeout in (patience, None):
            attempts.append(asyncio.create_task(request()))
            done, _ = await asyncio.wait(attempts, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if done:
                break
        return min(done, key=lambda attempt: attempt.exception() is not None).result()
    finally:
        for attempt in attempts:
            attempt.cancel()


class Retrier:
    """Retries the requests to one server. `remedy` is what a user can do about a used-up quota."""

    def __init__(self, remedy: str = "To read a cache often, fetch it with `latentcache copy`.") -> None:
        self._remedy = remedy
        self._answered = False
        self._log = _RetryLog()

    def run(self, request: Callable[[], T], action: str) -> T:
        """Make a request until it succeeds. A failure that will not pass is raised as it came."""
        started, pause, quota_seconds = time.monotonic(), _FIRST_PAUSE_SECONDS, 0.0
        while True:
            try:
                result = request()
            except LatentCacheError:
                raise
            except Exception as error:
                self._answered |= http_status(error) is not None
                if not is_transient(error):
                    raise
                failure = f"Cannot {action}: {failure_reason(error)}."
                if asked := _asked_wait(error):
                    quota_seconds += asked
                    self._await_quota(failure, asked, quota_seconds)
                    started = time.monotonic()  # the server is not failing, so this does not count as retrying
                else:
                    self._wait(failure, time.monotonic() - started, pause)
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                self._answered = True
                return result

    def _wait(self, failure: str, waited: float, pause: float) -> None:
        """Sleep before the next attempt, or raise if there is to be none."""
        limit = _retry_seconds(RETRY_SECONDS if self._answered else FIRST_RETRY_SECONDS)
        if waited >= limit:
            raise LatentCacheError(
                f"{failure} Gave up after {waited:.0f} s. Check the address and the server, "
                "or set LATENTCACHE_RETRY_SECONDS to wait longer."
            )
        self._log.add(f"{failure} Trying again for up to {limit:.0f} s.")
        _sleep(failure, pause * _jitter.uniform(0.5, 1))

    def _await_quota(self, failure: str, seconds: float, in_all: float) -> None:
        remedy = self._remedy
        if in_all > LONGEST_QUOTA_SECONDS:
            raise LatentCacheError(f"{failure} The server asks for {in_all:.0f} s of waiting. Try later. {remedy}")
        self._log.add(f"{failure} The server asks to wait {seconds:.0f} s. {remedy}")
        _sleep(failure, seconds + _jitter.uniform(0, 1))  # so that the threads and ranks do not all return at once


def _sleep(failure: str, seconds: float) -> None:
    if getattr(_thread, "stop", threading.Event()).wait(seconds):
        raise LatentCacheError(f"{failure} Stopped before the server came back.")


def _retry_seconds(default: float) -> float:
    setting = os.environ.get("LATENTCACHE_RETRY_SECONDS")
    try:
        return float(setting) if setting else default
    except ValueError:
        raise UsageError(f"LATENTCACHE_RETRY_SECONDS must be a number of seconds, not {setting!r}.") from None


def http_status(error: Exception) -> int | None:
    """Return the HTTP status behind an error, wherever its library keeps it, or the one that means the same."""
    if isinstance(error, FileNotFoundError):
        return HTTPStatus.NOT_FOUND
    if isinstance(error, FileExistsError):
        return HTTPStatus.PRECONDITION_FAILED
    if str(error).startswith("Forbidden: "):  # gcsfs
        return HTTPStatus.FORBIDDEN
    for cause in _causes(error):
        reply = getattr(cause, "response", None)
        if isinstance(reply, dict):  # botocore
            if reply.get("Error", {}).get("Code") == "RequestTimeout":  # which S3 sends as 400
                return HTTPStatus.REQUEST_TIMEOUT
            return reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
        # aiohttp's `code` is 400 for a cut reply, so only gcsfs's is read.
        attribute = "code" if type(cause).__name__ == "HttpError" else "status"
        number = getattr(reply, "status_code", None) or getattr(cause, attribute, None)
        if isinstance(number, int):
            return number
    return HTTPStatus.FORBIDDEN if isinstance(error, PermissionError) else None


def is_transient(error: Exception) -> bool:
    number = http_status(error)
    if number is not None:
        return number in _TRANSIENT_STATUSES
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in _causes(error)):
        return False
    return any(kind.__name__ in _TRANSIENT_CLASSES for cause in _causes(error) for kind in type(cause).__mro__)


def _asked_wait(error: Exception) -> float:
    """Return the seconds until a used-up quota returns, from `RateLimit: "resolvers";r=0;t=55` or `Retry-After`."""
    if http_status(error) != HTTPStatus.TOO_MANY_REQUESTS:
        return 0
    for cause in _causes(error):
        reply = getattr(cause, "response", None)
        headers = getattr(cause, "headers", None) or getattr(reply, "headers", None)
        if headers:
            quotas = [dict(_PARAMETER.findall(quota)) for quota in headers.get("RateLimit", "").split(",")]
            renewals = [quota.get("t", "") for quota in quotas if quota.get("r") == "0"]
            waits = renewals or [headers.get("Retry-After", "")]
            return max(float(wait) if wait.isdecimal() else 0 for wait in waits)
    return 0


def failure_reason(error: Exception) -> str:
    """Return an error's cause in one line, without a full stop."""
    if isinstance(getattr(error, "status", None), int):  # aiohttp's own text repeats the address
        return f"HTTP {http_status(error)}"
    return cause_of(error) if str(error) else "the server did not answer in time"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
