"""A worker's open shards."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from latentcache.cache import Sample, Shard, ShardWriter
from latentcache.executors.job import Job

_MOST_CLOSING = 64

_ShardGroup = tuple[str, int]  # folder and subset


class OpenShards:
    """One open shard for each folder and subset. All are closed at each checkpoint, and a closed shard is a donor."""

    def __init__(self, job: Job, recipe_id: bytes, close_when_full: bool) -> None:
        self._job, self._recipe_id, self._close_when_full = job, recipe_id, close_when_full
        self._open: dict[_ShardGroup, ShardWriter] = {}
        self._closer = ThreadPoolExecutor(4, "latentcache-close")  # syncing and uploading must not stall the device
        self._closing: deque[Future[Shard]] = deque()
        self._closed: list[str] = []
        self._checkpoint_due = time.monotonic() + job.run.checkpoint_seconds

    def add(self, folder: str, sample: Sample, subset: int = 0) -> None:
        job, group = self._job, (folder, subset)
        writer = self._open.get(group)
        if writer is None:
            writer = self._open[group] = ShardWriter(job.storage, folder, self._recipe_id, job.generation)
        try:
            writer.add(sample)
        except BaseException:
            self._open.pop(group).abandon()
            raise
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
        self._closing.append(self._closer.submit(self._open.pop(group).close))
