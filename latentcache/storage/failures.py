"""What a remote store's failure means, whichever library raised it."""

import re
import ssl
from collections.abc import Iterator
from http import HTTPStatus

from latentcache.errors import cause_of

_TRANSIENT_STATUSES = {408, 409, 429, 500, 502, 503, 504}  # 409: two conditional puts overlapped
# By name, since most come from optional libraries: aiohttp, botocore, httpx, requests and ftplib.
_TRANSIENT_CLASSES = {
    *("ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError", "TransportError"),
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError", "ChunkedEncodingError", "Timeout"),
    *("EOFError", "error_temp"),
}
_PARAMETER = re.compile(r";\s*(\w+)\s*=\s*(\d+)")


def status(error: Exception) -> int | None:
    """The HTTP status behind an error, wherever its library keeps it, or the one that means the same."""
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
        attribute = (
            "code" if type(cause).__name__ == "HttpError" else "status"
        )  # aiohttp's `code` is 400 for a cut reply
        number = getattr(reply, "status_code", None) or getattr(cause, attribute, None)
        if isinstance(number, int):
            return number
    return HTTPStatus.FORBIDDEN if isinstance(error, PermissionError) else None


def is_transient(error: Exception) -> bool:
    number = status(error)
    if number is not None:
        return number in _TRANSIENT_STATUSES
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in _causes(error)):
        return False
    return any(kind.__name__ in _TRANSIENT_CLASSES for cause in _causes(error) for kind in type(cause).__mro__)


def asked_wait(error: Exception) -> float:
    """The seconds until a used-up quota returns, as in `RateLimit: "resolvers";r=0;t=55`, or else `Retry-After`."""
    if status(error) != HTTPStatus.TOO_MANY_REQUESTS:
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


def reason(error: Exception) -> str:
    """The cause in one line, without a full stop."""
    if isinstance(getattr(error, "status", None), int):  # aiohttp's own text repeats the address
        return f"HTTP {status(error)}"
    return cause_of(error) if str(error) else "the server did not answer in time"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
