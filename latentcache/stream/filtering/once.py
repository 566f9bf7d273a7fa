"""Work that one process of a job does for all that ask, through the job's key-value store.

Whoever asks first does it, so nobody waits for a rank that never comes. While it works it keeps changing the key's
value. If that stops, as after a kill and a restart that keeps the store, another takes over.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from latentcache.errors import UsageError

if TYPE_CHECKING:
    from torch.distributed import Store

BEAT_SECONDS, SILENT_SECONDS = 1.0, 30.0
PIECE_BYTES = 4 << 20  # torch's store takes no value over 8 MiB
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.005, 0.25
_FREE, _BUSY, _DONE, _REFUSED = "free", "busy", "done", "refused"  # the first word of the key's value


def once(store: "Store", key: str, work: Callable[[], bytes]) -> bytes:
    """The work's result, which must follow from the key alone. So must a `UsageError`, which all then raise."""
    seen, changed, pause = None, time.monotonic(), _FIRST_POLL_SECONDS
    while True:
        value = store.compare_set(key, "", _FREE).decode()  # `get` would wait for the key
        status, _, detail = value.partition(" ")
        if status == _DONE:
            return b"".join(store.get(f"{key}/{piece}") for piece in range(int(detail)))
        if status == _REFUSED:
            raise UsageError(detail)
        if value != seen:
            seen, changed = value, time.monotonic()
        if status == _FREE or time.monotonic() - changed > SILENT_SECONDS:
            claim = _sign_of_life()
            if store.compare_set(key, value, claim).decode() == claim:
                return _work_for_all(store, key, claim, work)
        time.sleep(pause)
        pause = min(2 * pause, _LAST_POLL_SECONDS)


def _work_for_all(store: "Store", key: str, claim: str, work: Callable[[], bytes]) -> bytes:
    outcome = _FREE  # after any other failure, the next process tries
    try:
        with _beating(store, key, claim):
            result = work()
            starts = range(0, len(result), PIECE_BYTES)
            for piece, start in enumerate(starts):
                store.set(f"{key}/{piece}", result[start : start + PIECE_BYTES])  # type: ignore[arg-type]
        outcome = f"{_DONE} {len(starts)}"
        return result
    except UsageError as error:
        outcome = f"{_REFUSED} {error}"
        raise
    finally:
        store.set(key, outcome)


@contextmanager
def _beating(store: "Store", key: str, claim: str) -> Iterator[None]:
    stop = threading.Event()

    def beat(last: str) -> None:
        while not stop.wait(BEAT_SECONDS):
            store.compare_set(key, last, last := _sign_of_life())

    thread = threading.Thread(target=beat, args=(claim,), name="latentcache-beat")
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _sign_of_life() -> str:
    return f"{_BUSY} {secrets.token_hex(8)}"
