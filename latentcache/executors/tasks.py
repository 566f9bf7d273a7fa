"""A run's job, its tasks, and the workers that run them."""

from __future__ import annotations

import gc
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast

from latentcache.cache.fields.manifest import CheckedFile
from latentcache.cache.removed import Removed
from latentcache.declarations import RunOptions
from latentcache.errors import LatentCacheError
from latentcache.hashing import digest_json
from latentcache.models.devices import choose_device
from latentcache.models.features import FeatureJob
from latentcache.options import Options
from latentcache.signals import Interrupted
from latentcache.sources import CompletedSource
from latentcache.storage import Storage, open_storage

if TYPE_CHECKING:
    import torch


KILLED_WORKER = "it killed its worker each time that it was read; replace the file, or try `encode --rehash`"
WORKERS_KEEP_DYING = "Workers keep dying. Check their logs and free memory, then run the same command."
BYTES_WORTH_PROCESSES = 16 << 30  # to read or copy whole files, which threads do nearly as well
_SHARDS_OF_ONE_SIZE, _MOST_DOUBLINGS = 250_000, 4
_PIECES = 16
_REMOTE_THREADS = 16
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")

T = TypeVar("T")
R = TypeVar("R", covariant=True)


@dataclass(frozen=True)
class Job:
    """What the driver of a run tells every worker."""

    sources: Sequence[CompletedSource]
    options: Options
    storage: Storage = field(default_factory=lambda: open_storage(os.devnull))
    generation: int = 0
    run: RunOptions = field(default_factory=RunOptions)
    recipe: dict[str, Any] = field(default_factory=dict)
    embedding_bytes: int = 0  # the room that a latent shard leaves for each of its samples' text embeddings
    vae: Any = None  # a location or a module
    features: Sequence[FeatureJob] = ()
    loaded_encoders: Mapping[bytes, object] = field(default_factory=dict)  # text encoders, by their recipe's id
    remote_sources: bool = False
    headers_only: bool = False
    shard_count: int = 0  # of the cache that is being appended to
    removed_list: CheckedFile | None = None  # of the samples that stay out of the cache
    removed_in: Storage | None = None  # the cache that has that list, if a new one takes it over

    @property
    def recipe_id(self) -> bytes:
        return digest_json(self.recipe)

    def fullness(self, size: float, count: int) -> float:
        """Return the share of one shard that these samples fill. A large cache gets larger shards."""
        doublings = min(self.shard_count // _SHARDS_OF_ONE_SIZE, _MOST_DOUBLINGS)
        is_default = self.options.shard_megabytes == Options.shard_megabytes
        return self.options.fullness(size / 2**doublings if is_default else size, count)

    @property
    def removed(self) -> Removed:
        return _read_removed(self.removed_in or self.storage, self.removed_list)


_read_removed = lru_cache(1)(Removed.read)


class Task(ABC, Generic[R]):
    """Work that is safe to do twice, and gives an R."""

    @abstractmethod
    def run(self, worker: Worker) -> R: ...

    def split(self) -> Sequence[Task[R]]:
        """Return smaller tasks that do the same, to find the input that kills a worker; or else this one."""
        return [self]

    def give_up(self, job: Job) -> R:
        """Return the result of a task that cannot be split and keeps killing its worker."""
        raise LatentCacheError(WORKERS_KEEP_DYING)


class Model(Protocol):
    def close(self) -> object:
        """Save what is finished and free the device."""


M = TypeVar("M", bound=Model)


class Worker:
    """One device, its share of the cores, and the one model that it has loaded."""

    def __init__(self, job: Job, device: str | None, cores: int, stop: threading.Event) -> None:
        self.job, self.device, self.cores, self.stop = job, device, cores, stop
        self.threads = max(cores, _REMOTE_THREADS) if job.remote_sources else cores
        self.on_progress: Callable[[int], object] | None = None  # set where the bar is in this process
        self.is_apart = True  # from the driver, so that it may see other files
        self._pool = ThreadPoolExecutor(self.threads, "latentcache-read")
        self.weights: object = None  # what a model has loaded, for the next of its kind to take over
        self.keeps_weights = False  # tells a model that is being closed to leave them there
        self._model: Model | None = None
        self._kind: object = None
        self._arguments: tuple[object, ...] = ()
        self._gpu: torch.device | None = None
        self._bound = ExitStack()

    def model(self, kind: Callable[..., M], *arguments: object) -> M:
        """Return a model, which stays loaded for as long as tasks ask for the same kind with equal arguments."""
        if type(self._model) is not kind or self._arguments != arguments:
            self.release(keep_weights=self._model is None and (self._kind, self._arguments) == (kind, arguments))
            self._bind()
            self._model, self._kind, self._arguments = kind(self, *arguments), kind, arguments
        self.use_device()  # under Ray and torchrun, each task may come on another thread
        return cast(M, self._model)

    def release(self, keep_weights: bool = False) -> object:
        """Close the loaded model and return its report, or None if none is loaded."""
        model, self._model, self.keeps_weights = self._model, None, keep_weights
        if self.weights is not None and not keep_weights:
            self.weights = None
            free_device(choose_device(self.device))
        with self._bound:
            if model is None:
                return None
            self.use_device()
            return model.close()

    def use_device(self) -> None:
        """Make the worker's GPU the calling thread's. A thread starts on GPU 0, and would open a context there."""
        if self._gpu is not None:
            import torch

            torch.cuda.set_device(self._gpu)

    def check_stop(self) -> None:
        if self.stop.is_set():
            raise Interrupted

    def run_all(self, calls: Iterable[Callable[[], object]]) -> None:
        """Make these calls on the worker's threads, drawing each only when a thread is free."""
        remaining, lock, failed = iter(calls), threading.Lock(), threading.Event()

        def drain() -> None:
            try:
                self.use_device()
                while not failed.is_set():
                    self.check_stop()
                    with lock:
                        call = next(remaining, None)
                    if call is None:
                        return
                    call()
            except BaseException:
                failed.set()
                raise

        for future in wait([self._pool.submit(drain) for _ in range(self.threads)]).done:
            future.result()

    def close(self) -> None:
        try:
            self.release()
        finally:
            self._pool.shutdown(cancel_futures=True)

    def _bind(self) -> None:
        """Select the worker's GPU until the model is released: the calling thread may be the user's."""
        import torch

        device = choose_device(self.device)
        if device.type == "cuda":
            self._gpu = device
            self._bound.enter_context(torch.cuda.device(device))


@dataclass
class Release(Task[object]):
    """Close the worker's open shards and unload its model."""

    keep_weights: bool = False

    def run(self, worker: Worker) -> object:
        return worker.release(self.keep_weights)


def free_device(device: torch.device) -> None:
    """Give back the memory of models that are no longer referenced."""
    import torch

    if device.type != "cpu":
        gc.collect()
        with suppress(RuntimeError):  # after a crash, which has an error of its own
            getattr(torch, device.type).empty_cache()


def pieces(items: list[T]) -> list[list[T]]:
    """Split a task's inputs into a few parts."""
    size = ceil(len(items) / _PIECES)
    return [items[start : start + size] for start in range(0, len(items), size)]


def usable_cores() -> int:
    """Count the cores that this process may use. A container sees all of its host's, whatever its quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no quota
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, ceil(quota / period))
    return cores
