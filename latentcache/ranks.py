"""How the ranks of a job find and talk to each other, for encoding and streaming alike.

A launcher tells each process its rank in environment variables. The ranks then talk through torch's key-value store,
never by collectives, which would hang whenever one rank is lost or does not take part.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING, NamedTuple

from latentcache.errors import UsageError

if TYPE_CHECKING:
    from torch.distributed import Store

BEAT_SECONDS = 1.0
SILENT_SECONDS = 30.0  # after which another rank takes over the work of `compute_once`
_CHUNK_BYTES = 4 << 20  # the store takes no value over 8 MiB
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.005, 0.25
_FREE, _BUSY, _DONE, _REFUSED = "free", "busy", "done", "refused"  # the first word of a computation's status


class Launcher(NamedTuple):
    """The environment variables in which a launcher gives a process its rank and the number of ranks."""

    rank: str
    world_size: str

    def is_present(self) -> bool:
        return self.rank in os.environ and self.world_size in os.environ


TORCHRUN = Launcher("RANK", "WORLD_SIZE")  # and what wraps it, such as Accelerate
SRUN = Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")  # a batch script has SLURM_NTASKS too, but is one process
MPIRUN = Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
LAUNCHERS = (TORCHRUN, SRUN, MPIRUN)


def launcher_number(name: str, default: int | None = None) -> int:
    """Return the value of a launcher's environment variable, which must be a whole number."""
    value = os.environ.get(name, str(default))
    if not value.isdecimal():
        raise UsageError(f"The launcher's variable {name} must be a whole number, not {os.environ.get(name)!r}.")
    return int(value)


def get_or_set(store: "Store", key: str, default: str) -> str:
    """Return a key's value, setting it to `default` if it has none. Unlike `Store.get`, this never waits."""
    return store.compare_set(key, "", default).decode()


def put_bytes(store: "Store", key: str, value: bytes) -> None:
    """Store a value of any size. The key appears once the whole value can be read."""
    for start in range(0, len(value), _CHUNK_BYTES):
        store.set(f"{key}/{start}", value[start : start + _CHUNK_BYTES])  # type: ignore[arg-type]
    store.set(key, str(len(value)))


def get_bytes(store: "Store", key: str, *, delete: bool = False) -> bytes:
    """Return a value that `put_bytes` stored."""
    chunk_keys = [f"{key}/{start}" for start in range(0, int(store.get(key)), _CHUNK_BYTES)]
    value = b"".join(map(store.get, chunk_keys))
    if delete:
        for used in (*chunk_keys, key):
            store.delete_key(used)
    return value


class Heartbeat:
    """A thread that counts up a key until it is closed, to show that this process is alive."""

    def __init__(self, store: "Store", key: str, seconds: float, on_beat: Callable[[], object] = lambda: None) -> None:
        self._closed = threading.Event()
        self._thread = threading.Thread(
            target=self._beat, args=(store, key, seconds, on_beat), name="latentcache-beat", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _beat(self, store: "Store", key: str, seconds: float, on_beat: Callable[[], object]) -> None:
        from torch.distributed import DistError

        with suppress(DistError):  # the store has gone, which its next user reports
            while True:
                store.add(key, 1)
                on_beat()
                if self._closed.wait(seconds):
                    return


class HeartbeatMonitor:
    """Watches another process's heartbeat, by this process's clock alone."""

    def __init__(self, store: "Store", key: str) -> None:
        self._store, self._key = store, key
        self._beats, self._last_heard = 0, time.monotonic()

    def has_begun(self) -> bool:
        return self._listen() > 0

    def silent_seconds(self) -> float:
        """Return the time since the last beat was noticed, or since the monitor was made."""
        self._listen()
        return time.monotonic() - self._last_heard

    def _listen(self) -> int:
        beats = self._store.add(self._key, 0)
        if beats != self._beats:
            self._beats, self._last_heard = beats, time.monotonic()
        return beats


def compute_once(store: "Store", key: str, work: Callable[[], bytes]) -> bytes:
    """Return the result of work that one rank does for all that ask.

    Whoever asks first does it, so nobody waits for a rank that never comes. If its heartbeat stops, as after a kill
    and a restart that keeps the store, another takes over. The result must follow from the key alone. So must a
    `UsageError`, which every rank then raises.
    """
    monitors: dict[str, HeartbeatMonitor] = {}  # for each claim that has been seen
    pause = _FIRST_POLL_SECONDS
    while True:
        status = get_or_set(store, key, _FREE)
        word, _, detail = status.partition(" ")
        if word == _DONE:
            return get_bytes(store, f"{key}/result")
        if word == _REFUSED:
            raise UsageError(detail)
        if word == _BUSY and status not in monitors:
            monitors[status] = HeartbeatMonitor(store, f"{key}/{status}")
        if word == _FREE or monitors[status].silent_seconds() > SILENT_SECONDS:
            claim = f"{_BUSY} {secrets.token_hex(8)}"
            if store.compare_set(key, status, claim).decode() == claim:
                return _compute_for_all(store, key, claim, work)
        time.sleep(pause)
        pause = min(2 * pause, _LAST_POLL_SECONDS)


def forget_result(store: "Store", key: str) -> None:
    """Free the memory of a result that this process computed. A rank that still asks for it computes it again."""
    with suppress(RuntimeError):  # not every kind of store deletes
        store.delete_key(key)
        get_bytes(store, f"{key}/result", delete=True)


def _compute_for_all(store: "Store", key: str, claim: str, work: Callable[[], bytes]) -> bytes:
    status = _FREE  # after any other failure, the next rank tries
    try:
        with closing(Heartbeat(store, f"{key}/{claim}", BEAT_SECONDS)):
            result = work()
            put_bytes(store, f"{key}/result", result)
        status = _DONE
        return result
    except UsageError as error:
        status = f"{_REFUSED} {error}"
        raise
    finally:
        store.set(key, status)
