"""The same command on every rank. Rank 0 drives, and hands out tasks through the launcher's key-value store.

There are no collectives, so a slow rank delays nobody. Each rank counts up a heartbeat, so a lost one is noticed.

The store outlives a restart of the ranks, and torchrun's count of restarts differs between nodes. So each rank draws a
ticket on arrival, and a run's keys lie under rank 0's ticket. A rank follows only a rank 0 that has seen its ticket.
"""

import itertools
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from latentcache.errors import LatentCacheError
from latentcache.executors.base import Link, T, WorkerDied, WorkerGone
from latentcache.executors.job import Job
from latentcache.executors.launchers import connect, find_launch
from latentcache.executors.messages import answer, dumps, failure, loads, unwrap
from latentcache.executors.tasks import Task, Worker
from latentcache.signals import Interrupted

_POLL_SECONDS = 0.02
_WELCOME_SECONDS = 0.2  # the longest that an arriving rank waits for rank 0 to see it
_PIECE_BYTES = 4 << 20  # the store refuses values over 8 MB
_calls = itertools.count()


class Rank:
    """This process's connection to the others."""

    def __init__(self, device: str | None, threads: int | None, timeout: float, stop: threading.Event) -> None:
        from torch.distributed import DistError, PrefixStore

        launch = find_launch()
        self.number, self.world, self._local_rank = launch.rank, launch.world, launch.local_rank
        self.timeout, self._device, self._stop, self._errors = timeout, device, stop, DistError
        self._cores = threads or launch.cores
        self._store = self._lobby = PrefixStore(f"latentcache/{next(_calls)}", connect(launch, timeout))
        self._ticket, self._arrived = self._ask("add", "tickets", 1), time.monotonic()
        leaders_ticket = self._await_leader() if self.number else self._ticket
        self._store = PrefixStore(str(leaders_ticket), self._lobby)
        self._left = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def lead(self, drive: Callable[[], T]) -> T:
        """Drive the run, and tell the other ranks how it ended."""
        ending = failure(LatentCacheError("Rank 0 was interrupted. The work is kept: run the same command."))
        try:
            result = drive()
            ending = dumps((result, None))
            self._await_latecomers()
            return result
        except Exception as error:
            ending = failure(error)
            self._await_latecomers()
            raise
        finally:
            with suppress(LatentCacheError):
                self.put("end", ending)
                for rank in range(1, self.world):  # the store may end with this process
                    with suppress(WorkerGone):
                        if self.heartbeat(rank) and not self.has(f"gone/{rank}"):
                            self.await_any(rank, f"left/{rank}")
            self._left.set()

    def follow(self) -> Any:
        """Serve rank 0 until the run ends, and give its result."""
        try:
            self.serve()
            self.await_any(0, "end", stoppable=True)
            return unwrap(self.take("end", keep=True))
        except WorkerGone as error:
            raise LatentCacheError(f"Rank 0 {error}. The work is kept: run the same command.") from None
        finally:
            with suppress(LatentCacheError):
                self.put(f"left/{self.number}", b"")
            self._left.set()

    def links(self, job: Job) -> list[Link]:
        self.put("job", dumps(job))
        threading.Thread(target=self._serve_quietly, daemon=True).start()
        return [RankLink(self, rank) for rank in range(self.world)]

    def serve(self) -> None:
        if self.await_any(0, "job", "end", stoppable=True) == "end":
            return
        worker = Worker(loads(self.take("job", keep=True)), self._local_device(), self._cores, self._stop)
        try:
            for turn in itertools.count():
                task, close = f"task/{self.number}/{turn}", f"close/{self.number}"
                if self.await_any(0, close, task, stoppable=True) == close:
                    break
                reply = answer(worker, self.take(task))
                worker.check_stop()
                self.put(f"reply/{self.number}/{turn}", reply)
        except Interrupted:
            if not self.has(f"close/{self.number}"):
                raise
        finally:
            try:
                worker.close()
            finally:
                self.put(f"closed/{self.number}", b"")

    def put(self, key: str, value: bytes) -> None:
        starts = range(0, len(value), _PIECE_BYTES)
        for start in starts:
            self._ask("set", f"{key}/{start}", value[start : start + _PIECE_BYTES])
        self._ask("set", key, str(len(value)))

    def take(self, key: str, keep: bool = False) -> bytes:
        keys = [f"{key}/{start}" for start in range(0, int(self._ask("get", key)), _PIECE_BYTES)]
        value = b"".join(self._ask("get", piece) for piece in keys)
        if not keep:
            for used in (*keys, key):
                self._ask("delete_key", used)
        return value

    def has(self, key: str) -> bool:
        return self._ask("check", [key])

    def heartbeat(self, rank: int) -> int:
        return self._ask("add", f"beat/{rank}", 0)

    def await_any(self, rank: int, *keys: str, stoppable: bool = False) -> str:
        """Wait for one of these keys, for as long as the rank that sets them is alive."""
        beat, heard = 0, time.monotonic()
        for poll in itertools.count(1):
            if found := next(filter(self.has, keys), None):
                return found
            if stoppable and self._stop.is_set() and not self.has(f"close/{self.number}"):
                raise Interrupted
            time.sleep(min(_POLL_SECONDS * poll / 4, 0.25))
            last_beat, beat = beat, self.heartbeat(rank)
            if beat != last_beat:
                heard = time.monotonic()
            elif time.monotonic() > heard + self.timeout:
                break
        raise WorkerGone(f"has {'been silent for' if beat else 'not joined within'} {self.timeout:g} s")

    def _await_leader(self) -> int:
        """The ticket of a rank 0 that is alive."""
        while True:
            # Unlike `get`, this does not wait for a key that is not there yet.
            leader, seen = map(int, self._ask("compare_set", "leader", "", "0 0").split())
            if seen >= self._ticket:
                return leader
            if time.monotonic() > self._arrived + self.timeout:
                raise LatentCacheError(f"Rank 0 has not joined within {self.timeout:g} s. Check that it was started.")
            time.sleep(_POLL_SECONDS)

    def _await_latecomers(self) -> None:
        """A run with little to do may end before all ranks have come. They too must learn how it ended."""
        with suppress(LatentCacheError):
            for rank in range(1, self.world):
                while not self.heartbeat(rank) and time.monotonic() < self._arrived + self.timeout:
                    time.sleep(_POLL_SECONDS)

    def _ask(self, method: str, *arguments: object, store: object = None) -> Any:
        try:
            return getattr(store or self._store, method)(*arguments)
        except self._errors as error:
            raise LatentCacheError("Rank 0's store has gone. The work is kept: run the same command.") from error

    def _beat(self) -> None:
        with suppress(LatentCacheError):
            while True:
                self._ask("add", f"beat/{self.number}", 1)
                if not self.number:
                    seen = self._ask("add", "tickets", 0, store=self._lobby)
                    self._ask("set", "leader", f"{self._ticket} {seen}", store=self._lobby)
                elif self.has(f"close/{self.number}"):
                    self._stop.set()  # ends a task that is under way
                if self._left.wait(min(1 if self.number else _WELCOME_SECONDS, self.timeout / 4)):
                    return

    def _serve_quietly(self) -> None:
        with suppress(LatentCacheError, Interrupted):  # the driver is in this process, and reports them itself
            self.serve()

    def _local_device(self) -> str | None:
        import torch

        if self._device in (None, "auto", "cuda") and torch.cuda.is_available():
            return f"cuda:{self._local_rank % torch.cuda.device_count()}"
        return self._device


class RankLink(Link):
    def __init__(self, driver: Rank, rank: int) -> None:
        self.name, self._driver, self._rank = f"Rank {rank}", driver, rank
        self._turns = itertools.count()

    def call(self, task: Task[T]) -> T:
        driver, turn = self._driver, f"{self._rank}/{next(self._turns)}"
        driver.put(f"task/{turn}", dumps(task))
        try:
            if driver.await_any(self._rank, f"reply/{turn}", f"closed/{self._rank}").startswith("closed"):
                raise WorkerGone("has stopped")
            return unwrap(driver.take(f"reply/{turn}"))
        except (WorkerGone, WorkerDied) as error:
            driver.put(f"gone/{self._rank}", b"")
            raise WorkerGone(error) from None

    def close(self) -> None:
        driver = self._driver
        driver.put(f"close/{self._rank}", b"")
        if not driver.has(f"gone/{self._rank}") and (driver.heartbeat(self._rank) or not self._rank):
            try:
                driver.await_any(self._rank, f"closed/{self._rank}")
            except WorkerGone:
                driver.put(f"gone/{self._rank}", b"")
