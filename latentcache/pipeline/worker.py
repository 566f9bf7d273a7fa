"""What a worker does for any column: load its model, fill shards, and report to the driver.

`image_pass.py` builds on this for latents and features, and `text.py` for embeddings.
"""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar, cast

from latentcache.cache import Sample, Shard, ShardWriter
from latentcache.executors.tasks import Job, Task, Worker, free_device
from latentcache.models.devices import choose_device
from latentcache.pipeline.plan import Plan
from latentcache.pipeline.samples import Failure

if TYPE_CHECKING:
    pass

_MOST_CLOSING = 64

E = TypeVar("E")
_ShardGroup = tuple[str, bytes, Hashable]  # folder, recipe and kind of sample


@dataclass(frozen=True)
class ModelPass:
    """A pass of a model over what some columns lack, as the driver sees it."""

    title: str  # of its progress bar
    unit: str
    tasks: Callable[[Sequence[Plan], int], Iterable[Task[Outcome]]]  # for these plans and so many workers
    reads_images: bool = False  # that is mostly Python, so one process may not keep a device busy
    is_available: Callable[[], bool] = lambda: True  # asked only once there is something to compute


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


class ModelRunner(ABC, Generic[E]):
    """An encoder that is loaded on a worker, with the shards that it fills. A worker holds one at a time."""

    def __init__(self, worker: Worker, close_when_full: bool) -> None:
        self.job, self._worker = worker.job, worker
        self._device = choose_device(worker.device)
        self._encoder = self._load() if worker.weights is None else cast(E, worker.weights)
        worker.weights = None
        self._shards = OpenShards(self.job, close_when_full)
        self._outcome, self._reporting = Outcome(), threading.Lock()

    def outcome(self) -> Outcome:
        """Return what has happened since the last call."""
        with self._reporting:
            outcome, self._outcome = self._outcome, Outcome()
        return outcome

    def close(self) -> Outcome:
        """Close the shards and free the device. Return the last outcome."""
        try:
            self._outcome.written = self._shards.close()
        finally:
            self._worker.weights = self._encoder if self._worker.keeps_weights else None
            del self._encoder
            free_device(self._device)
        return self.outcome()

    @abstractmethod
    def _load(self) -> E:
        """Load the encoder, and check that it is the one that the driver has planned for."""

    def _count_done(self, rows: int) -> None:
        with self._reporting:
            if self._worker.on_progress:
                self._worker.on_progress(rows)
            else:
                self._outcome.done += rows


class ShardRow(NamedTuple):
    """A sample, and the kind of shard that it goes into."""

    folder: str
    recipe_id: bytes
    sample: Sample


class OpenShards:
    """A worker's unfinished shards: one for each folder, recipe and kind of sample, such as its subset.

    Each checkpoint closes them all, so that a later run can reuse what they hold.
    """

    def __init__(self, job: Job, close_when_full: bool) -> None:
        self._job, self._close_when_full = job, close_when_full
        self._open: dict[_ShardGroup, dict[bytes, ShardWriter]] = {}  # a shard and its column shards, by recipe
        self._closer = ThreadPoolExecutor(4, "latentcache-close")  # syncing and uploading must not stall the device
        self._closing: deque[Future[Shard]] = deque()
        self._closed: list[str] = []
        self._checkpoint_due = time.monotonic() + job.run.checkpoint_seconds

    def add(self, row: ShardRow, kind: Hashable = 0, beside: Iterable[ShardRow] = ()) -> None:
        """Write a row, and the same sample's rows in other columns `beside` it.

        Their shards are closed together, so where every sample has all these rows, none needs packing.
        """
        job, group = self._job, (row.folder, row.recipe_id, kind)
        writers = self._open.setdefault(group, {})
        for folder, recipe_id, sample in (row, *beside):
            if recipe_id not in writers:
                writers[recipe_id] = ShardWriter(job.storage, folder, recipe_id, job.generation)
            try:
                writers[recipe_id].add(sample)
            except BaseException:
                writers.pop(recipe_id).abandon()
                raise
        writer = writers[row.recipe_id]
        size = writer.size + writer.count * job.embedding_bytes
        if self._close_when_full and job.fullness(size, writer.count) >= 1:
            self._close(group)

    def tick(self) -> None:
        """Make a checkpoint if one is due, and raise the error of any shard that could not be closed."""
        if time.monotonic() >= self._checkpoint_due:
            self.checkpoint()
        while self._closing and (self._closing[0].done() or len(self._closing) > _MOST_CLOSING):
            self._closed.append(self._closing.popleft().result().tar)

    def checkpoint(self) -> None:
        self._checkpoint_due = time.monotonic() + self._job.run.checkpoint_seconds
        for group in list(self._open):
            self._close(group)

    def close(self) -> list[str]:
        """Close every shard, and return the tars of all that were written."""
        self.checkpoint()
        self._closer.shutdown()
        return self._closed + [future.result().tar for future in self._closing]

    def _close(self, group: _ShardGroup) -> None:
        # A stream reads neighbours together, so they are shuffled, unless the caller cuts shards to match others.
        for writer in self._open.pop(group).values():
            self._closing.append(self._closer.submit(writer.close, by_key=self._close_when_full))
