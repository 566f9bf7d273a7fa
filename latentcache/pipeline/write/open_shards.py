"""A worker's open shards."""

import time
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor

from latentcache.cache import Sample, Shard, ShardWriter
from latentcache.executors.job import Job

_MOST_CLOSING = 64


class OpenShards:
    """One open shard for each group. All are closed at each checkpoint, and a closed shard is a donor."""

    def __init__(self, job: Job, recipe: bytes) -> None:
        self._job, self._recipe = job, recipe
        self._open: dict[Hashable, ShardWriter] = {}
        self._closer = ThreadPoolExecutor(4, "latentcache-close")  # syncing and uploading must not stall the device
        self._closing: deque[Future[Shard]] = deque()
        self._closed: list[str] = []
        self._checkpoint = time.monotonic() + job.checkpoint_seconds

    def add(self, group: Hashable, folder: str, sample: Sample) -> None:
        if group not in self._open:
            self._open[group] = ShardWriter(self._job.storage, folder, self._recipe, self._job.generation)
        writer = self._open[group]
        try:
            writer.add(sample)
        except BaseException:
            self._open.pop(group).abandon()
            raise
        size = writer.size + writer.count * self._job.embedding_bytes
        if folder.startswith("shards") and self._job.options.fullness(size, writer.count) >= 1:
            self._close(group)

    def tick(self) -> None:
        """Make a checkpoint if one is due."""
        if time.monotonic() >= self._checkpoint:
            self._checkpoint = time.monotonic() + self._job.checkpoint_seconds
            for group in list(self._open):
                self._close(group)
        while self._closing and (self._closing[0].done() or len(self._closing) > _MOST_CLOSING):
            self._closed.append(self._closing.popleft().result().tar)

    def close(self) -> list[str]:
        """Close every shard, and give the names of all that this shelf has written."""
        for group in list(self._open):
            self._close(group)
        self._closer.shutdown()
        return self._closed + [future.result().tar for future in self._closing]

    def _close(self, group: Hashable) -> None:
        self._closing.append(self._closer.submit(self._open.pop(group).close))
