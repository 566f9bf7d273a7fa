"""A worker's open shards."""

import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from latentcache.cache import Sample, Shard, ShardWriter
from latentcache.executors.tasks import Job

_MOST_CLOSING = 64

_ShardGroup = tuple[str, bytes, int]  # folder, recipe and subset


class ShardRow(NamedTuple):
    """A sample, and the kind of shard that it goes into."""

    folder: str
    recipe_id: bytes
    sample: Sample


class OpenShards:
    """One for each folder, recipe and subset. All are closed at each checkpoint, and a closed shard is a donor."""

    def __init__(self, job: Job, close_when_full: bool) -> None:
        self._job, self._close_when_full = job, close_when_full
        self._open: dict[_ShardGroup, dict[bytes, ShardWriter]] = {}  # a shard and its column shards, by recipe
        self._closer = ThreadPoolExecutor(4, "latentcache-close")  # syncing and uploading must not stall the device
        self._closing: deque[Future[Shard]] = deque()
        self._closed: list[str] = []
        self._checkpoint_due = time.monotonic() + job.run.checkpoint_seconds

    def add(self, row: ShardRow, subset: int = 0, column_tables: Iterable[ShardRow] = ()) -> None:
        """The column shards' shards are closed with the row's, so where every row has them they need no packing."""
        job, group = self._job, (row.folder, row.recipe_id, subset)
        writers = self._open.setdefault(group, {})
        for folder, recipe_id, sample in (row, *column_tables):
            if recipe_id not in writers:
                writers[recipe_id] = ShardWriter(job.storage, folder, recipe_id, job.generation)
            try:
                writers[recipe_id].add(sample)
            except BaseException:
                writers.pop(recipe_id).abandon()
                raise
        writer = writers[row.recipe_id]
        size = writer.size + writer.count * job.embedding_bytes
        if self._close_when_full and job.options.fullness(size, writer.count) >= 1:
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
        """Close every shard, and give the tars of all that were written."""
        self.checkpoint()
        self._closer.shutdown()
        return self._closed + [future.result().tar for future in self._closing]

    def _close(self, group: _ShardGroup) -> None:
        # A stream reads neighbours together, so they are shuffled, unless the caller cuts shards to match others.
        for writer in self._open.pop(group).values():
            self._closing.append(self._closer.submit(writer.close, by_key=self._close_when_full))
