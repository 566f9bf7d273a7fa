"""The threads that keep batches ready. They live as long as one loop over the stream."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import fields, is_dataclass
from functools import cache
from itertools import islice, repeat
from typing import NamedTuple, TypeVar

import torch

from latentcache.cache.ranges import Buffers
from latentcache.storage.base import Traffic
from latentcache.storage.retries import give_up_when
from latentcache.stream.batches.collate import Collator
from latentcache.stream.batches.load import DamagedSample, Load, Loader
from latentcache.stream.batches.schema import BatchSchema
from latentcache.stream.options import BatchOptions, PrefetchOptions
from latentcache.stream.order.schedule import Position, Schedule, Step

_REMOTE_THREADS = 16
_REMOTE_LOADS_AHEAD = 2
_DISK_LOADS_AHEAD = 3  # requests are cheap there, and smaller loads leave less to wait for as an epoch begins
_LOADS_IN_EPOCH = 4  # at least, on a disk, so that even a short epoch is read while its batches are made
_LEAST_LOAD_BYTES = 8 << 20  # for which a load's fixed costs are worth paying
_BATCHES_AHEAD = 2
_GROWTH = 8  # loads start at one step and grow by this factor, so that the first batch comes at once

T = TypeVar("T")
R = TypeVar("R")
Embed = Callable[[list[list[str]]], Iterator[dict[str, torch.Tensor]]]  # from some batches' captions, in turn


class Ready(NamedTuple):
    """A batch, and what the stream must know as it hands it out."""

    step: Step
    batch: object  # a transform may return anything
    damaged: list[DamagedSample]
    columns: set[str]  # of metadata that samples of its load have
    copied: torch.cuda.Event | None = None


def prefetch(
    schedule: Schedule,
    position: Position,
    rank: int,
    schema: BatchSchema,
    batch_options: BatchOptions,
    options: PrefetchOptions,
    buffers: Buffers,
    traffic: Traffic,
    embed: Embed | None,
) -> Generator[Ready, None, None]:
    """Yield one rank's batches for the rest of an epoch. Closing the generator ends every thread."""
    remote = any(cache.storage.remote for cache in schedule.mix.caches)
    loading_threads = _REMOTE_LOADS_AHEAD if remote else options.threads or 1
    loads_ahead = loading_threads if remote else max(loading_threads, _DISK_LOADS_AHEAD)
    sample_bytes = schedule.mix.sample_bytes + schema.column_bytes  # for each bucket
    load_bytes = (options.read_ahead_mb << 20) // (loads_ahead + 1)  # one more is being used
    if not remote:
        epoch_bytes = int(schedule.mix.totals @ sample_bytes) // schedule.world_size
        load_bytes = min(load_bytes, max(epoch_bytes // _LOADS_IN_EPOCH, _LEAST_LOAD_BYTES))
    stop = threading.Event()

    def begin_thread() -> None:
        give_up_when(stop)
        traffic.watch_thread()

    with ExitStack() as stack:

        def threads(count: int) -> ThreadPoolExecutor:
            pool = ThreadPoolExecutor(count, "latentcache", begin_thread)
            stack.callback(_shut_down, pool)
            return pool

        run = threads(options.threads or _REMOTE_THREADS).map if remote else map
        loader = Loader(schedule.mix, schema, batch_options, buffers, run)

        def load(steps: list[Step]) -> tuple[list[Step], Load]:
            return steps, loader.load(schedule.samples(steps))

        groups = _groups(schedule, schedule.steps(position, rank), load_bytes, sample_bytes.tolist())
        loads = _ahead(threads(loading_threads), load, groups, loads_ahead)
        ready = _batches(loads, schedule, loader, schema, batch_options, embed)
        # Any other device is left to the loop's own thread: on Apple's GPU a second one can kill the process.
        if batch_options.device.type == "cuda" or (
            batch_options.device.type == "cpu" and (batch_options.transform or embed)
        ):
            ready = _in_background(threads(1), ready, batch_options.device)
        stack.callback(stop.set)
        yield from ready


def _shut_down(pool: ThreadPoolExecutor) -> None:
    if sys.is_finalizing():  # the pool's threads have ended, and its module may be gone
        return
    # The garbage collector may close a forgotten loop in a thread that the pool is itself waiting for.
    inside = threading.current_thread().name.startswith(("latentcache", "fsspec"))
    pool.shutdown(wait=not inside, cancel_futures=True)


def _groups(
    schedule: Schedule, steps: Iterable[Step], load_bytes: int, sample_bytes: list[float]
) -> Iterator[list[Step]]:
    """Yield the steps to load together. The more there are, the more of a block is read in one request."""
    group: list[Step] = []
    group_bytes, most_steps = 0.0, 1
    for step in steps:
        group.append(step)
        for segment in step.segments:
            group_bytes += segment.size * sample_bytes[segment.bucket]
        # A load ends early rather than cut blocks in two, which would double its requests.
        next_bytes = schedule.upcoming_blocks(step.after) * sample_bytes[0]
        if group_bytes + next_bytes >= load_bytes or len(group) == most_steps or step.last:
            yield group
            most_steps = max(most_steps, len(group) * _GROWTH)
            group, group_bytes = [], 0.0


def _batches(
    loads: Iterable[tuple[list[Step], Load]],
    schedule: Schedule,
    loader: Loader,
    schema: BatchSchema,
    options: BatchOptions,
    embed: Embed | None,
) -> Iterator[Ready]:
    collator = Collator(schema, options)  # here, so that its constants belong to the CUDA stream that reads them
    for steps, load in loads:
        embeddings = embed(_captions_by_step(load, steps)) if embed else None
        for step, (samples, batch) in zip(steps, collator.collate(load, steps), strict=True):
            damaged = _damaged_in(load, samples) if load.damaged or load.missing else []
            if embeddings:
                batch |= next(embeddings)
            batch["loss_divisor"] = max(step.real, 1) / schedule.world_size
            yield Ready(step, options.transform(batch) if options.transform else batch, damaged, load.columns)
        loader.release(load)


def _captions_by_step(load: Load, steps: list[Step]) -> list[list[str]]:
    captions = iter(load.strings["captions"])
    return [list(islice(captions, step.size)) for step in steps]


def _damaged_in(load: Load, samples: slice) -> list[DamagedSample]:
    """Return a batch's damaged samples. Raise if one of its samples has no value in a column."""
    positions = range(samples.start, samples.stop)
    for position in positions:
        if position in load.missing:
            raise load.missing[position]
    return [load.damaged[position] for position in positions if position in load.damaged]


def _ahead(pool: ThreadPoolExecutor, function: Callable[[T], R], items: Iterator[T], depth: int) -> Iterator[R]:
    """Map a function over items, with `depth` more results on their way whenever one is handed over."""
    pending: deque[Future[R]] = deque(pool.submit(function, item) for item in islice(items, depth))
    while pending:
        result = pending.popleft().result()
        pending.extend(pool.submit(function, item) for item in islice(items, 1))
        yield result


def _in_background(pool: ThreadPoolExecutor, batches: Iterator[Ready], device: torch.device) -> Iterator[Ready]:
    """Run a generator in the pool's one thread, and on CUDA in a stream of its own, beside the training step."""
    side = _side_stream(device) if device.type == "cuda" else None
    if side:
        side.wait_stream(torch.cuda.current_stream(device))  # for any tensors that a transform holds

    def advance(_: None) -> Ready | None:
        if side is None:
            return next(batches, None)
        with torch.cuda.device(device), torch.cuda.stream(side):
            ready = next(batches, None)
            return ready and ready._replace(copied=side.record_event())

    for ready in _ahead(pool, advance, repeat(None), _BATCHES_AHEAD):
        if ready is None:
            return
        if ready.copied:
            torch.cuda.current_stream(device).wait_event(ready.copied)
            _hand_over(ready.batch, torch.cuda.current_stream(device))
        yield ready


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the same one to every loop, since torch keeps a pool of memory for each stream."""
    return torch.cuda.Stream(device)


def _hand_over(value: object, stream: torch.cuda.Stream) -> None:
    """Keep the allocator from giving a batch's memory to the next one while the training step still reads it."""
    if isinstance(value, torch.Tensor):
        if value.is_cuda:
            value.record_stream(stream)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _hand_over(item, stream)
    elif is_dataclass(value):
        _hand_over([getattr(value, field.name) for field in fields(value)], stream)
