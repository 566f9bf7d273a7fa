"""The same command on every rank. Rank 0 drives, and hands out tasks through the launcher's key-value store.

There are no collectives, so a slow rank delays nobody. Each rank counts up a heartbeat, so a lost one is noticed.
"""

import itertools
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from latentcache.errors import LatentCacheError, UsageError
from latentcache.pipeline.executors.base import Link, WorkerDied, WorkerGone
from latentcache.pipeline.executors.messages import answer, dumps, failure, loads, unwrap
from latentcache.pipeline.interrupts import Interrupted
from latentcache.pipeline.tasks import Job, Task, Worker, usable_cores

_POLL_SECONDS = 0.02
_PIECE_BYTES = 4 << 20  # the store refuses values over 8 MB
_calls = itertools.count()


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


def launched_rank() -> int:
    return int(os.environ["RANK"])


def _loopback_socket(host: str, port: int) -> int | None:
    """The store listens on every interface by default, which a job on one machine does not need."""
    with suppress(OSError):  # in use: this process already hosts a store there
        return socket.create_server((host, port)).detach() if host.startswith("127.") else None
    return None


class Rank:
    """This process's connection to the others."""

    def __init__(self, device: str | None, threads: int | None, timeout: float, stop: threading.Event) -> None:
        from torch.distributed import DistError, PrefixStore, TCPStore

        environment = os.environ
        if missing := {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} - environment.keys():
            raise UsageError(f"--executor torchrun needs {', '.join(sorted(missing))}. Launch with torchrun.")
        self.number, self.world = int(environment["RANK"]), int(environment["WORLD_SIZE"])
        self.timeout, self._device, self._stop, self._errors = timeout, device, stop, DistError
        self._cores = threads or max(1, usable_cores() // int(environment.get("LOCAL_WORLD_SIZE", 1)))
        host, port = environment["MASTER_ADDR"], int(environment["MASTER_PORT"])
        hosts = self.number == 0 and environment.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        try:
            store = TCPStore(
                host,
                port,
                is_master=hosts,
                timeout=timedelta(seconds=timeout),
                wait_for_workers=False,
                multi_tenant=True,
                master_listen_fd=_loopback_socket(host, port) if hosts else None,
            )
        except DistError as error:
            raise LatentCacheError(f"Rank 0 does not answer at {host}:{port}. Check that it was started.") from error
        self._store = PrefixStore(f"latentcache/{environment.get('TORCHELASTIC_RESTART_COUNT')}/{next(_calls)}", store)
        self._left = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def lead(self, drive: Callable[[], Any]) -> Any:
        """Drive the run, and tell the other ranks how it ended."""
        ending = failure(LatentCacheError("Rank 0 was interrupted. The work is kept: run the same command."))
        try:
            result = drive()
            ending = dumps((result, None))
            return result
        except Exception as error:
            ending = failure(error)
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
        for used in () if keep else (*keys, key):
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
            if beat != (beat := self.heartbeat(rank)):
                heard = time.monotonic()
            elif time.monotonic() > heard + self.timeout:
                break
        raise WorkerGone(f"has {'been silent for' if beat else 'not joined within'} {self.timeout:g} s")

    def _ask(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._store, method)(*arguments)
        except self._errors as error:
            raise LatentCacheError("Rank 0's store has gone. The work is kept: run the same command.") from error

    def _beat(self) -> None:
        with suppress(LatentCacheError):
            while True:
                self._ask("add", f"beat/{self.number}", 1)
                if self.number and self.has(f"close/{self.number}"):
                    self._stop.set()  # ends a task that is under way
                if self._left.wait(min(1, self.timeout / 4)):
                    return

    def _serve_quietly(self) -> None:
        with suppress(LatentCacheError, Interrupted):  # the driver is in this process, and reports them itself
            self.serve()

    def _local_device(self) -> str | None:
        import torch

        if self._device in (None, "auto", "cuda") and torch.cuda.is_available():
            return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
        return self._device


class RankLink(Link):
    def __init__(self, driver: Rank, rank: int) -> None:
        self.name, self._driver, self._rank = f"Rank {rank}", driver, rank
        self._turns = itertools.count()

    def call(self, task: Task) -> Any:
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
