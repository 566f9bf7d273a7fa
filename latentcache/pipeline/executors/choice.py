"""Choosing an executor, and starting its workers only when there is work for them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from latentcache.errors import LatentCacheError, UsageError
from latentcache.models.devices import choose_device, visible_devices
from latentcache.pipeline.executors.base import Executor, Inline, Link, Pool
from latentcache.pipeline.interrupts import Interrupted, stop_on_signals
from latentcache.pipeline.options import check_range
from latentcache.pipeline.tasks import Job, Worker, usable_cores

if TYPE_CHECKING:
    from latentcache.pipeline.executors.torchrun import Rank

KINDS = ("inline", "processes", "ray", "torchrun")

T = TypeVar("T")


@dataclass(frozen=True)
class Placement:
    """Where tasks run. With no kind: this process for one device, and a process each for several."""

    kind: str | None = None
    devices: tuple[str, ...] = ()  # none means all that are visible
    threads: int | None = None  # for each worker
    timeout: float = 120

    @classmethod
    def parse(
        cls, kind: str | None, device: Any, devices: str | Sequence[str] | None, threads: int | None, timeout: float
    ) -> Placement:
        if kind not in (None, *KINDS):
            raise UsageError(f"--executor cannot be {kind!r}. Choose from {', '.join(KINDS)}.")
        if device is not None and devices is not None:
            raise UsageError("Give --device or --devices, not both.")
        if not isinstance(devices, str | Sequence | None):
            raise UsageError(f"devices={devices!r} is not a list. Write devices=[0, 1].")
        listed = devices.split(",") if isinstance(devices, str) else devices or [device] * (device is not None)
        names = tuple(f"cuda:{name}" if name.isdigit() else name for name in (str(name).strip() for name in listed))
        if kind in ("inline", "torchrun") and len(names) > 1:
            raise UsageError(f"With --executor {kind} a process has one device. Use --device.")
        check_range("threads", 1 if threads is None else threads, 1, 4096, whole=True)
        check_range("worker_timeout", timeout, 0.1, 1e9)
        return cls(kind, () if names == ("auto",) else names, threads, timeout)


def launch(placement: Placement, drive: Callable[[Executors], T]) -> T:
    """Call `drive` here, unless this is a follower under torchrun: that serves rank 0 and returns its result."""
    executors = Executors(placement)

    def run() -> T:
        with executors:
            return drive(executors)

    if placement.kind != "torchrun":
        return run()
    from latentcache.pipeline.executors.torchrun import Rank

    device = next(iter(placement.devices), None)
    rank = executors.rank = Rank(device, placement.threads, placement.timeout, executors.stop)
    if rank.number == 0:
        return rank.lead(run)
    with stop_on_signals(executors.stop):
        return rank.follow()


class Executors:
    """A run's executors. A run with little to do starts no worker and imports no torch."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.stop = threading.Event()
        self.rank: Rank | None = None
        self._started: dict[str, Executor] = {}

    def __enter__(self) -> Executors:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.stop.set()
        if kind is KeyboardInterrupt:  # not our Interrupted: this Ctrl-C will not wait
            return
        # The first error is the one to report, and another SIGTERM must not cut the saving short.
        with suppress(*([LatentCacheError] if kind else [])), stop_on_signals(self.stop):
            for executor in self._started.values():
                executor.close()

    def serving(self, job: Job) -> Executors:
        self._job = job
        return self

    def check_stop(self) -> None:
        if self.stop.is_set():
            raise Interrupted

    def for_models(self) -> Executor:
        if "models" not in self._started:
            self._started["models"] = self._start()
        return self._started["models"]

    def for_files(self, large: bool) -> Executor:
        """The executor for scanning and packing."""
        placement = self._placement
        spread = placement.kind not in (None, "inline") or len(placement.devices) > 1
        if spread or "models" in self._started or (large and placement.kind is None):
            return self.for_models()
        if "files" not in self._started:
            self._started["files"] = self._inline(None)
        return self._started["files"]

    def _start(self) -> Executor:
        placement, job = self._placement, self._job
        if self.rank:
            return Pool(job, self.rank.links(job), self.stop)
        if placement.kind == "ray":
            from latentcache.pipeline.executors.ray import ray_links

            return Pool(job, ray_links(job, placement.devices, placement.threads, placement.timeout), self.stop)
        # A CPU needs no check, which spares a driver of CPU workers the import of torch.
        devices = [name if name == "cpu" else str(choose_device(name)) for name in placement.devices]
        devices = devices or visible_devices()
        if placement.kind == "inline" or (placement.kind is None and len(devices) == 1):
            return self._inline(devices[0])
        from latentcache.pipeline.executors.processes import ProcessLink

        cores = placement.threads or max(1, usable_cores() // len(devices))
        links: list[Link] = [ProcessLink(number, job, device, cores) for number, device in enumerate(devices)]
        return Pool(job, links, self.stop)

    def _inline(self, device: str | None) -> Inline:
        return Inline(Worker(self._job, device, self._placement.threads or usable_cores(), self.stop))
