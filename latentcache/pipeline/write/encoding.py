"""Step 3, from the device on: batch by bucket, run the VAE and write, each on a thread of its own."""

from __future__ import annotations

import gc
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, Queue
from typing import TYPE_CHECKING, Any

import numpy as np

from latentcache.cache.layout import bucket_folder
from latentcache.errors import LatentCacheError
from latentcache.executors.tasks import Worker
from latentcache.images import resizing
from latentcache.images.memory import MemoryBudget
from latentcache.models.devices import choose_device, is_out_of_memory
from latentcache.models.vae.loading import identify_vae, load_vae
from latentcache.options import MODULE, is_object, object_needed
from latentcache.pipeline.plan.samples import Failure, SampleSpec
from latentcache.pipeline.plan.variants import Slot
from latentcache.pipeline.recipe import differences, latent_recipe
from latentcache.pipeline.write.open_shards import OpenShards
from latentcache.pipeline.write.openmp import dismiss_team, use_threads
from latentcache.pipeline.write.slots import Slots

if TYPE_CHECKING:
    import torch

    from latentcache.images.device_resizing import DeviceResizer

log = logging.getLogger(__name__)

_WAITING_BYTES = 512 << 20  # pixels that may wait for their buckets' batches to fill
_WAITING_SHARE = 16  # on a GPU, they may take no more than this fraction of its free memory
_DECODING_BYTES, _DECODING_BYTES_PER_CORE = 1 << 30, 256 << 20  # the budget is the larger
_FEW_CORES = 4
_PIXELS_WORTH_A_DEVICE = 1 << 19  # launching its kernels takes as long as resizing a smaller picture here
_NOT_FINITE = "the VAE's output is not finite, even in float32; check --vae, or store with --dtype float32"


@dataclass(slots=True)
class PendingSample:
    """A sample on its way: the images still to encode, and the tensors that are ready."""

    item: int
    order: SampleSpec
    slots: Slots
    images: list[tuple[torch.Tensor, list[Slot]]] = field(default_factory=list)
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    outstanding: int = 0
    not_finite: str | None = None  # the file whose latent is not


@dataclass
class Outcome:
    """What a worker has to tell since it last reported."""

    done: int = 0
    failures: dict[int, Failure] = field(default_factory=dict)  # by item
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    written: list[str] = field(default_factory=list)
    encoder: dict[str, str] = field(default_factory=dict)
    races: dict[str, dict[str, Any]] = field(default_factory=dict)


_Entry = tuple[PendingSample, Any, list[Slot]]  # one image of a draft, and the slots that it fills


class Encoding:
    """A loaded VAE with its queues, all of them bounded."""

    def __init__(self, worker: Worker) -> None:
        import torch

        self.job, self._worker = worker.job, worker
        self._device = choose_device(worker.device)
        self._encoder = self._load()
        self._resizer = self._device_resizer()
        self.cut = self._resizer.cut if self._resizer else resizing.cut
        self.memory = MemoryBudget(max(_DECODING_BYTES, _DECODING_BYTES_PER_CORE * worker.cores))
        self._shelf = OpenShards(self.job, self.job.recipe_id)
        self._most_waiting = _WAITING_BYTES
        if self._resizer and self._device.type == "cuda":
            self._most_waiting = min(_WAITING_BYTES, torch.cuda.mem_get_info(self._device)[0] // _WAITING_SHARE)
        self._waiting: dict[tuple[int, ...], list[_Entry]] = defaultdict(list)
        self._waiting_bytes = 0
        self._batching, self._reporting = threading.Lock(), threading.Lock()
        self._batches: Queue[list[_Entry] | None] = Queue(2)
        self._pending: Queue[tuple[list[_Entry], Any] | None] = Queue(2)
        self._outcome, self._warned = Outcome(), False
        self._error: BaseException | None = None
        self._torch_threads = torch.get_num_threads()
        dismiss_team()
        self._threads = [self._start(self._run_device, "device"), self._start(self._run_writer, "write")]

    def add(self, drafts: list[PendingSample]) -> None:
        """Queue drafts. This waits while the device is behind."""
        self._raise_error()
        with self._batching:
            for draft in drafts:
                images, draft.images = draft.images, []
                draft.outstanding = len(images) or 1
                if not images:
                    self._pending.put(([(draft, None, [])], None))
                width, height = bucket = tuple(draft.order.bucket)
                for image, slots in images:
                    self._waiting[bucket].append((draft, image, slots))
                    self._waiting_bytes += 4 * width * height
                    if len(self._waiting[bucket]) >= self._encoder.batch_size(width, height):
                        self._send(bucket)
            while self._waiting_bytes > self._most_waiting:
                self._send(max(self._waiting, key=lambda size: len(self._waiting[size]) * size[0] * size[1]))

    def refuse(self, item: int, failure: Failure, samples: int) -> None:
        with self._reporting:
            self._outcome.failures[item] = failure
        self._count(samples)

    def prepared(self, reading: float, decoding: float) -> None:
        """Count the seconds that one of the decoding threads has spent."""
        with self._reporting:
            self._outcome.seconds["source storage"] += reading / self._worker.threads
            self._outcome.seconds["decoding"] += decoding / self._worker.threads

    def outcome(self) -> Outcome:
        self._raise_error()
        with self._reporting:
            outcome, self._outcome = self._outcome, Outcome()
        return outcome

    def close(self) -> Outcome:
        import torch

        with self._batching:
            for bucket in list(self._waiting):
                self._send(bucket)
        self._batches.put(None)
        for thread in self._threads:
            thread.join()
        description, self._outcome.races = self._encoder.describe(), self._encoder.races()
        del self._encoder
        free_device(self._device)
        torch.set_num_threads(self._torch_threads)
        self._outcome.written, self._outcome.encoder = self._shelf.close(), description
        return self.outcome()

    def _load(self) -> Any:
        from latentcache.models.vae_encoder import Encoder

        job, options = self.job, self.job.options
        if job.vae == MODULE:
            raise object_needed("vae")
        module = load_vae(options.family, job.vae)
        # Files may have changed since the plan, or differ between machines. A module cannot.
        recipe = job.recipe if is_object(job.vae) else latent_recipe(options, identify_vae(options.family, module))
        if changed := differences(job.recipe, recipe):
            raise LatentCacheError(
                f"A worker's VAE is not the one that was planned for ({changed}). "
                "Give every machine the same files, then run again with --rehash."
            )
        return Encoder(
            module,
            device=self._device,
            precision=job.precision,
            logvar=options.logvar,
            dtype=options.dtype,
            batch_size=job.batch_size,
        )

    def _device_resizer(self) -> DeviceResizer | None:
        from latentcache.images.device_resizing import DeviceResizer

        kind, choice = self._device.type, self.job.resize_on
        slow_here = self._worker.cores <= _FEW_CORES or not resizing.HAS_SIMD
        wanted = choice == "device" or (choice == "auto" and kind == "cuda" and slow_here)
        if not wanted or kind == "cpu":
            return None
        return DeviceResizer(self._device, is_out_of_memory, _PIXELS_WORTH_A_DEVICE if choice == "auto" else 0)

    def _start(self, target: Callable[[], None], name: str) -> threading.Thread:
        def run() -> None:
            self._guarded(self._worker.use_device)
            target()

        thread = threading.Thread(target=run, name=f"latentcache-{name}", daemon=True)
        thread.start()
        return thread

    def _spent(self, stage: str, seconds: float) -> None:
        with self._reporting:
            self._outcome.seconds[stage] += seconds

    def _send(self, bucket: tuple[int, ...]) -> None:
        entries = self._waiting.pop(bucket)
        self._waiting_bytes -= 4 * bucket[0] * bucket[1] * len(entries)
        self._batches.put(entries)

    def _run_device(self) -> None:
        # With the builtin model or a GPU, this thread mostly copies. More threads would spin on the decoders' cores.
        computes = self._device.type == "cpu" and self.job.options.model != "builtin"
        cores = self._worker.cores if computes else self._worker.cores // 4
        use_threads(max(1, min(cores, self._torch_threads)))
        while (entries := self._batches.get()) is not None:
            if not self._worker.stop.is_set():
                self._guarded(self._submit, entries)
        self._pending.put(None)

    def _submit(self, entries: list[_Entry]) -> None:
        started = time.perf_counter()
        images = [image for _, image, _ in entries]
        if self._resizer:
            self._resizer.hand_over(images)
        pending = self._encoder.submit(images)
        self._spent("device", time.perf_counter() - started)
        self._pending.put(([(draft, None, slots) for draft, _, slots in entries], pending))

    def _run_writer(self) -> None:
        while True:
            self._guarded(self._shelf.tick)
            try:
                batch = self._pending.get(timeout=0.1)
            except Empty:
                continue
            if batch is None:
                return
            self._guarded(self._write, *batch)

    def _write(self, entries: list[_Entry], pending: Any) -> None:
        started = time.perf_counter()
        latents = pending.result() if pending else np.zeros((1, 0))
        ready, channels, done = time.perf_counter(), self.job.recipe["channels"], 0
        for (draft, _, slots), latent, finite in zip(entries, latents, _finite_rows(latents), strict=True):
            for slot in slots:
                draft.tensors[slot.name] = latent[:channels] if slot.kind == "mean" else latent[channels:]
            if not finite:
                draft.not_finite = slots[0].image
            draft.outstanding -= 1
            if not draft.outstanding:
                self._store(draft)
                done += 1
        self._count(done)
        self._spent("device", ready - started)
        self._spent("cache storage", time.perf_counter() - ready)

    def _store(self, draft: PendingSample) -> None:
        if draft.not_finite:
            if not self._warned:
                log.warning("An image is skipped, as others like it will be: %s.", _NOT_FINITE)
            self._warned = True
            return self.refuse(draft.item, Failure(_NOT_FINITE, draft.not_finite), 0)
        order = draft.order
        sample = order.sample(draft.slots.save(draft.tensors, order))
        return self._shelf.add((order.subset, *order.bucket), bucket_folder(*order.bucket), sample)

    def _count(self, samples: int) -> None:
        with self._reporting:
            if self._worker.on_progress:
                self._worker.on_progress(samples)
            else:
                self._outcome.done += samples

    def _guarded(self, action: Callable[..., None], *arguments: Any) -> None:
        """After an error the threads only drain their queues, so that nothing waits on them for ever."""
        if self._error is None:
            try:
                action(*arguments)
            except BaseException as error:
                self._error = error

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error


def free_device(device: torch.device) -> None:
    import torch

    if device.type != "cpu":
        gc.collect()
        getattr(torch, device.type).empty_cache()


def _finite_rows(latents: np.ndarray) -> list[bool]:
    rows = latents.reshape(len(latents), -1)
    if rows.dtype == np.float16:  # numpy has no fast isfinite for float16
        return ((rows.view(np.uint16) & 0x7FFF).max(axis=1) < 0x7C00).tolist()
    return np.isfinite(rows).all(axis=1).tolist()
