"""Choosing an executor and its number of processes, and starting them only when there is work for them."""

from __future__ import annotations

import math
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar, cast

from latentcache.declarations import RunOptions
from latentcache.errors import LatentCacheError, UsageError
from latentcache.executors.pool import Executor, Inline, Pool
from latentcache.executors.tasks import Job, Worker, usable_cores
from latentcache.models.devices import choose_device, visible_devices
from latentcache.options import Options, is_object
from latentcache.signals import Interrupted, stop_on_signals

if TYPE_CHECKING:
    from latentcache.executors.torchrun import Rank


KINDS = ("inline", "processes", "ray", "torchrun")
_SCANNING, _PACKING, _SHARING_DEVICES = "scanning", "packing", "sharing"  # the pools that serve one step
_MOST_FILE_PROCESSES, _MOST_FILE_ACTORS = 64, 256  # more would only wait for the driver

T = TypeVar("T")

# For several processes on one device:
IMAGES_WORTH_PROCESSES = 20_000  # for each device: fewer are done before another process has loaded its model
_GPU_PIXELS_A_SECOND = 110 * 1024**2  # the goal for an H100
_IMAGES_A_SECOND = 1_500  # what one process feeds while its threads still seldom wait for the GIL
_CORES_EACH = 4
_GPU_BYTES_EACH = 10 << 30  # a context, the VAE and a batch of small images
_MOST_PROCESSES_PER_DEVICE = 8


@dataclass(frozen=True)
class ExecutorOptions:
    """Where tasks run. With no kind: this process for one device, and a process each for several."""

    kind: str | None = None
    devices: tuple[str, ...] = ()  # none means all that are visible
    threads: int | None = None  # for each worker
    timeout: float = 120

    @classmethod
    def parse(
        cls, kind: str | None, device: object, devices: str | Sequence[str] | None, threads: int | None, timeout: float
    ) -> ExecutorOptions:
        if kind not in (None, *KINDS):
            raise UsageError(f"--executor cannot be {kind!r}. Choose from {', '.join(KINDS)}.")
        if device is not None and devices is not None:
            raise UsageError("Give --device or --devices, not both.")
        if not isinstance(devices, str | Sequence | None):
            raise UsageError(f"devices={devices!r} is not a list. Write devices=[0, 1].")
        listed = devices.split(",") if isinstance(devices, str) else devices or ()
        names = tuple(map(_device_name, listed if device is None else [device]))
        if kind in ("inline", "torchrun") and len(names) > 1:
            raise UsageError(f"With --executor {kind} a process has one device. Use --device.")
        return cls(kind, () if names == ("auto",) else names, threads, timeout)

    @classmethod
    def for_files(
        cls,
        device: object = None,
        devices: str | Sequence[str] | None = None,
        executor: str | None = None,
        threads: int | None = None,
        worker_timeout: float = RunOptions.worker_timeout,
    ) -> ExecutorOptions:
        """Check the options of a command that runs no model. It has a worker for each device, but uses only cores."""
        run = RunOptions(threads=threads, worker_timeout=worker_timeout)
        options = cls.parse(executor, device, devices, run.threads, run.worker_timeout)
        return replace(options, devices=("cpu",) * max(1, len(options.devices)))

    @property
    def driver_device(self) -> str | None:
        """A device that the driver itself can use, if one is named."""
        return None if self.kind == "ray" else next(iter(self.devices), None)


def _device_name(device: object) -> str:
    name = str(device).strip()
    return f"cuda:{name}" if name.isdigit() else name


def launch(options: ExecutorOptions, drive: Callable[[Executors], T]) -> T:
    """Call `drive` here and return its result. Under torchrun, other ranks serve rank 0 and return its result."""
    executors = Executors(options)

    def run() -> T:
        with executors:
            return drive(executors)

    if options.kind != "torchrun":
        return run()
    from latentcache.executors.torchrun import Rank

    device = next(iter(options.devices), None)
    rank = executors.rank = Rank(device, options.threads, options.timeout, executors.stop)
    if rank.number == 0:
        return rank.lead(run)
    with stop_on_signals(executors.stop):
        return rank.follow()


class Executors:
    """A run's executors. A run with little to do starts no worker and imports no torch."""

    def __init__(self, options: ExecutorOptions) -> None:
        self._options = options
        self.stop = threading.Event()
        self.rank: Rank | None = None
        self.keeps_models = False  # those that read images, from pass to pass
        self._started: dict[str, Executor] = {}
        self._with_models: Executor | None = None

    def __enter__(self) -> Executors:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.stop.set()
        if kind is KeyboardInterrupt:  # not our Interrupted: this Ctrl-C will not wait
            return
        # The first error is the one to report, and another SIGTERM must not cut the saving short.
        with suppress(LatentCacheError) if kind else nullcontext(), stop_on_signals(self.stop):
            for executor in self._started.values():
                executor.close()

    def serving(self, job: Job) -> Executors:
        self._job = job
        return self

    def check_stop(self) -> None:
        if self.stop.is_set():
            raise Interrupted

    @property
    def workers(self) -> int:
        """How many last ran a model."""
        return self._with_models.size if self._with_models else 1

    def beside(self) -> Executors | None:
        """Return executors that can scan while these are busy, unless the workers of a cluster are to scan."""
        kind = self._options.kind
        if kind in ("ray", "torchrun"):
            return None
        return Executors(ExecutorOptions("inline" if kind == "inline" else None, ("cpu",), self._options.threads))

    def for_models(self, images: int = 0) -> Executor:
        """Return the executor that runs models. Given the number of images, a device may get several processes."""
        if self.keeps_models and not images and _SHARING_DEVICES in self._started:  # another model needs their memory
            self._started.pop(_SHARING_DEVICES).close()
        shared = self._started.get(_SHARING_DEVICES) if self.keeps_models else None
        executor = self._with_models = shared or self._for_models(images)
        executor.keeps_model = self.keeps_models and images > 0
        return executor

    def _for_models(self, images: int) -> Executor:
        options = self._options
        # A vision model keeps its device busy, and its size is not known.
        is_worth_it = images >= IMAGES_WORTH_PROCESSES and not self._job.features
        if is_worth_it and options.kind in (None, "processes") and self._may_use_processes(models=True):
            devices = self._devices()
            cores = options.threads or usable_cores() // len(devices)
            copies = processes_per_device(devices, cores, self._job.options, images)
            if copies > 1:
                return self._running(
                    _SHARING_DEVICES, lambda: self._processes(self._job, devices * copies, cores // copies)
                )
        return self._running("models", self._start)

    def for_files(self, large: bool, scanning: bool = False) -> Executor:
        """Return the executor that scans and packs. Both are mostly Python, so a large job gets a process a core."""
        if self.keeps_models and self._with_models in self._started.values():  # another pool would close it
            return cast(Executor, self._with_models)
        kind = self._options.kind
        has_cores = large and (kind == "ray" or (kind in (None, "processes") and self._cores() > 1))
        if has_cores and self._may_use_processes(sources=scanning):
            return self._running(_SCANNING if scanning else _PACKING, lambda: self._one_for_each_core(scanning))
        if self._is_spread or "models" in self._started or (large and kind is None):
            return self.for_models()
        return self._running("files", lambda: self._inline(None))

    @property
    def _is_spread(self) -> bool:
        """Whether the caller has asked for other processes."""
        return self._options.kind not in (None, "inline") or len(self._options.devices) > 1

    def _may_use_processes(self, sources: bool = False, models: bool = False) -> bool:
        """Return whether work may leave this process. Unasked, it does not if it needs what the caller set up here."""
        job = self._job
        own_sources = (sources or models) and any(source.is_custom for source in job.sources)
        given = [job.vae, *job.loaded_encoders.values(), *(feature.model for feature in job.features)]
        own_models = models and any(map(is_object, given))
        own_settings = getattr(sys.modules.get("fsspec.config"), "conf", None)
        return self._is_spread or not (own_sources or own_models or own_settings or job.storage.in_memory)

    def _running(self, name: str, start: Callable[[], Executor]) -> Executor:
        """Return a pool, which is started if need be.

        Pools that served one step are closed first. On Ray all are, since each holds the cores that another needs.
        """
        if name not in self._started:
            for other in list(self._started):
                if other in (_SCANNING, _PACKING, _SHARING_DEVICES) or self._options.kind == "ray":
                    self._started.pop(other).close()
            self._started[name] = start()
        return self._started[name]

    def _start(self) -> Executor:
        options, job = self._options, self._job
        if self.rank:
            return Pool(job, self.rank.links(job), self.stop)
        if options.kind == "ray":
            from latentcache.executors.ray import ray_links

            return Pool(job, ray_links(job, options.devices, options.threads, options.timeout), self.stop)
        devices = self._devices()
        if options.kind == "inline" or (options.kind is None and len(devices) == 1):
            return self._inline(devices[0])
        return self._processes(job, devices, options.threads or max(1, usable_cores() // len(devices)))

    def _one_for_each_core(self, scanning: bool) -> Pool:
        sources = self._job.sources if scanning else ()
        job = replace(self._job, sources=sources, vae=None, features=(), loaded_encoders={})
        if self._options.kind == "ray":
            from latentcache.executors.ray import cluster_cores, ray_links

            cores = min(cluster_cores(), _MOST_FILE_ACTORS)
            return Pool(job, ray_links(job, ["cpu"] * cores, 1, self._options.timeout), self.stop)
        return self._processes(job, ["cpu"] * min(self._cores(), _MOST_FILE_PROCESSES), 1)

    def _cores(self) -> int:
        """Return the number of cores that the run may use on this machine."""
        threads = self._options.threads
        return min(usable_cores(), threads * len(self._devices())) if threads else usable_cores()

    def _devices(self) -> list[str]:
        # A CPU needs no check, which spares a driver of CPU workers the import of torch.
        named = [name if name == "cpu" else str(choose_device(name)) for name in self._options.devices]
        return named or visible_devices()

    def _processes(self, job: Job, devices: list[str], cores: int) -> Pool:
        from latentcache.executors.processes import ProcessLink

        return Pool(job, [ProcessLink(number, job, device, cores) for number, device in enumerate(devices)], self.stop)

    def _inline(self, device: str | None) -> Inline:
        return Inline(Worker(self._job, device, self._options.threads or usable_cores(), self.stop))


def processes_per_device(devices: list[str], cores: int, options: Options, images: int) -> int:
    """Return how many processes one device needs: with small images, the GIL keeps one from feeding a GPU.

    `cores` is each device's share. Where a device is named twice, the caller has chosen already.
    """
    if len(set(devices)) < len(devices) or images < IMAGES_WORTH_PROCESSES * len(devices):
        return 1
    if devices == ["cpu"]:  # any other model keeps the cores busy by itself
        return min(cores, _MOST_PROCESSES_PER_DEVICE) if options.model == "builtin" else 1
    needed = math.ceil(_GPU_PIXELS_A_SECOND / max(options.resolutions) ** 2 / _IMAGES_A_SECOND)
    count = min(needed, cores // _CORES_EACH, _MOST_PROCESSES_PER_DEVICE)
    if count < 2 or not all(device.startswith("cuda") for device in devices):
        return 1
    return max(1, min(count, _shareable_bytes() // _GPU_BYTES_EACH))


def _shareable_bytes() -> int:
    """Return the least free memory of any GPU here, or 0 if one is partitioned or admits only one process."""
    query = ["nvidia-smi", "--query-gpu=compute_mode,memory.free,mig.mode.current", "--format=csv,noheader,nounits"]
    try:
        return min(map(_free_bytes, subprocess.check_output(query, text=True, timeout=20).splitlines()))
    except (OSError, ValueError, subprocess.SubprocessError):
        return 0


def _free_bytes(line: str) -> int:
    compute_mode, mebibytes, mig_mode = line.split(", ")
    return int(mebibytes) << 20 if compute_mode == "Default" and mig_mode != "Enabled" else 0
