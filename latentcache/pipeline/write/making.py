"""Step 3, as far as it is the same for every column: a model on a device fills shards and reports to the driver."""

from __future__ import annotations

import gc
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

from latentcache.executors.tasks import Task, Worker
from latentcache.models.devices import choose_device
from latentcache.pipeline.plan.columns import Plan
from latentcache.pipeline.samples import Failure
from latentcache.pipeline.write.open_shards import OpenShards

if TYPE_CHECKING:
    import torch

E = TypeVar("E")


@dataclass
class Outcome:
    """What a worker has to tell since it last reported."""

    done: int = 0
    truncated: int = 0  # inputs that were too long for the model
    failures: dict[int, Failure] = field(default_factory=dict)  # by item
    written: list[str] = field(default_factory=list)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by stage
    encoder: dict[str, str] = field(default_factory=dict)
    races: dict[str, dict[str, object]] = field(default_factory=dict)

    def include(self, other: Outcome, workers: int) -> None:
        """Add what goes into a run's summary, from one of so many workers."""
        self.truncated += other.truncated
        self.encoder |= other.encoder
        self.races |= other.races
        for stage, seconds in other.seconds.items():
            self.seconds[stage] += seconds / workers


@dataclass(frozen=True)
class Maker:
    """How the tensors that a column lacks are made."""

    title: str
    unit: str
    tasks: Callable[[Sequence[Plan], int], Iterable[Task[Outcome]]]  # for these plans' makers and so many workers
    reads_images: bool = False  # that is mostly Python, so one process may not keep a device busy
    is_at_hand: Callable[[], bool] = lambda: True  # asked only once there is something to make


class Making(ABC, Generic[E]):
    """A column's encoder, loaded on a worker, with the shards that it fills. A worker holds one at a time."""

    def __init__(self, worker: Worker, close_when_full: bool) -> None:
        self.job, self._worker = worker.job, worker
        self._device = choose_device(worker.device)
        self._encoder = self._load()
        self._shards = OpenShards(self.job, close_when_full)
        self._outcome, self._reporting = Outcome(), threading.Lock()

    def outcome(self) -> Outcome:
        with self._reporting:
            outcome, self._outcome = self._outcome, Outcome()
        return outcome

    def close(self) -> Outcome:
        try:
            self._outcome.written = self._shards.close()
        finally:
            del self._encoder
            free_device(self._device)
        return self.outcome()

    @abstractmethod
    def _load(self) -> E:
        """The encoder, which must be the one that the driver has planned for."""

    def _count(self, rows: int) -> None:
        with self._reporting:
            if self._worker.on_progress:
                self._worker.on_progress(rows)
            else:
                self._outcome.done += rows


def free_device(device: torch.device) -> None:
    import torch

    if device.type != "cpu":
        gc.collect()
        with suppress(RuntimeError):  # after a crash, which has an error of its own
            getattr(torch, device.type).empty_cache()
