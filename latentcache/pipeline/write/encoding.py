"""Step 3 for the columns made from pixels: one thread runs the models and another writes, behind bounded queues."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from queue import Empty, Queue
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from latentcache.media.images import resizing
from latentcache.media.images.decoding import MemoryBudget
from latentcache.models.devices import MemoryCap
from latentcache.pipeline.samples import Failure
from latentcache.pipeline.write.batching import BYTES_PER_PIXEL, Batcher, PendingImage, PendingSample, finite_rows
from latentcache.pipeline.write.equipment import Encoders, Needs, device_resizer
from latentcache.pipeline.write.features import FeatureBatch, feature_rows
from latentcache.pipeline.write.making import Making, Outcome
from latentcache.pipeline.write.open_shards import ShardRow
from latentcache.pipeline.write.openmp import dismiss_team, use_threads

if TYPE_CHECKING:
    import numpy as np

    from latentcache.executors.tasks import Worker
    from latentcache.models.vae_encoder import Pending
    from latentcache.sizes import Size

log = logging.getLogger(__name__)

_WAITING_BYTES = 512 << 20  # pixels that may wait for their buckets' batches to fill
_WAITING_SHARE = 16  # on a GPU, they may take no more than this fraction of its free memory
_DECODING_BYTES, _DECODING_BYTES_PER_CORE = 1 << 30, 256 << 20  # the budget is the larger
_QUEUED_CLIP_BYTES = 512 << 20  # of pixels, from a decoding thread until their latent is back
_NOT_FINITE = "the VAE's output is not finite, even in float32; check --vae, or store with --dtype float32"


T = TypeVar("T")


class _QueuedBatch(NamedTuple):
    images: list[PendingImage]
    held: ExitStack | None  # a clip's share of the budget. It goes on to the writer even after an error


class _QueuedWrite(NamedTuple):
    action: Callable[[], None] | None
    held: ExitStack | None = None


class PixelMaking(Making[Encoders]):
    def __init__(self, worker: Worker, needs: Needs) -> None:
        import torch

        self._needs, self._recipe_id = needs, worker.job.recipe_id
        super().__init__(worker, close_when_full=True)
        self._memory_cap = MemoryCap(self._device)
        self._resizer = device_resizer(self.job.run.resize_on, self._device, worker.cores)
        self.cut = self._resizer.cut if self._resizer else resizing.cut
        self.memory = MemoryBudget(max(_DECODING_BYTES, _DECODING_BYTES_PER_CORE * worker.cores))
        most_waiting = _WAITING_BYTES
        if self._resizer:
            free_bytes, _ = torch.cuda.mem_get_info(self._device)
            most_waiting = min(most_waiting, free_bytes // _WAITING_SHARE)
        self._queued_clips = MemoryBudget(_QUEUED_CLIP_BYTES)
        # None ends the thread that takes from a queue.
        self._batches: Queue[_QueuedBatch | None] = Queue(2)
        self._writes: Queue[_QueuedWrite | None] = Queue(2)
        self._batcher = Batcher(self._encoder.batch_size, most_waiting, self._queue)
        self._batching = threading.Lock()
        self._warned = False
        self._error: BaseException | None = None
        self._torch_threads = torch.get_num_threads()
        dismiss_team()
        self._threads = [self._start(self._run_device, "device"), self._start(self._run_writer, "write")]

    def add(self, images: Mapping[Size, list[PendingImage]], finished: list[PendingSample]) -> None:
        """Queue images by bucket, and the samples that need no VAE. This waits while the device is behind."""
        self._raise_error()
        with self._batching:
            if finished:
                self._writes.put(_QueuedWrite(partial(self._store, finished)))
            for bucket, alike in images.items():
                self._batcher.add(bucket, alike)

    def add_clip(self, batches: Iterable[list[PendingImage]]) -> None:
        """Queue these as they are. This waits while too many bytes of clips are ahead of them."""
        for batch in batches:
            self.check_stop()
            held, pixels = ExitStack(), sum(image.pixels[..., 0].numel() for image in batch)
            held.enter_context(self._queued_clips.holding(BYTES_PER_PIXEL * pixels))
            self._queue(batch, held)

    def check_stop(self) -> None:
        self._raise_error()
        self._worker.check_stop()

    def refuse(self, item: int, failure: Failure, samples: int) -> None:
        with self._reporting:
            self._outcome.failures[item] = failure
        self._count(samples)

    def prepared(self, reading: float, decoding: float) -> None:
        """Count the seconds that one of the decoding threads has spent."""
        self._spent("source storage", reading / self._worker.threads)
        self._spent("decoding", decoding / self._worker.threads)

    def outcome(self) -> Outcome:
        self._raise_error()
        return super().outcome()

    def close(self) -> Outcome:
        import torch

        with self._batching:
            self._batcher.flush()
        self._batches.put(None)
        for thread in self._threads:
            thread.join()
        self._memory_cap.lift()
        if self._encoder.vae:
            self._encoder.vae.note_crash()
            self._outcome.encoder, self._outcome.races = self._encoder.vae.describe(), self._encoder.vae.races()
        del self._batcher  # it holds on to the encoder
        torch.set_num_threads(self._torch_threads)
        return super().close()

    def _load(self) -> Encoders:
        return Encoders(self.job, self._needs, self._device)

    def _queue(self, batch: list[PendingImage], held: ExitStack | None = None) -> None:
        self._batches.put(_QueuedBatch(batch, held))

    def _start(self, target: Callable[[], None], name: str) -> threading.Thread:
        def run() -> None:
            self._guarded(self._worker.use_device)
            target()

        thread = threading.Thread(target=run, name=f"latentcache-{name}", daemon=True)
        thread.start()
        return thread

    def _run_device(self) -> None:
        # With the builtin model or a GPU, this thread mostly copies. More threads would spin on the decoders' cores.
        computes = self._device.type == "cpu" and (self.job.options.model != "builtin" or self._needs.features)
        cores = self._worker.cores if computes else self._worker.cores // 4
        use_threads(max(1, min(cores, self._torch_threads)))
        while queued := self._batches.get():
            receive = None if self._worker.stop.is_set() else self._guarded(partial(self._submit, queued.images))
            self._writes.put(_QueuedWrite(receive, queued.held))
            del queued, receive  # they hold pixels
        self._writes.put(None)

    def _submit(self, batch: list[PendingImage]) -> Callable[[], None]:
        """Gives what the writer must call for the results."""
        started = time.perf_counter()
        self._memory_cap.renew()
        if self._resizer:
            self._resizer.hand_over([image.pixels for image in batch])
        latents = self._start_vae([image for image in batch if image.slots])
        features = FeatureBatch(self._encoder.features, batch)
        self._spent("device", time.perf_counter() - started)
        for image in batch:
            del image.pixels  # the batch may wait long for the writer
        return partial(self._receive, batch, latents, features)

    def _start_vae(self, images: list[PendingImage]) -> Pending | None:
        vae, pixels = self._encoder.vae, [image.pixels for image in images]
        if not (vae and images):
            return None
        frames, slot = images[0].sample.spec.frames, images[0].slots[0]
        return vae.submit_conditions(pixels, frames) if frames > 1 and slot.is_condition else vae.submit(pixels)

    def _run_writer(self) -> None:
        while True:
            self._guarded(self._shards.tick)
            try:
                write = self._writes.get(timeout=0.1)
            except Empty:
                continue
            if write is None:
                return
            with write.held or ExitStack():
                if write.action:
                    self._guarded(write.action)
                del write  # it holds pixels

    def _receive(self, batch: list[PendingImage], latents: Pending | None, features: FeatureBatch) -> None:
        """Hand each tensor to its sample, and store the samples that this completes."""
        started, finished = time.perf_counter(), []
        if latents:
            self._deliver([image for image in batch if image.slots], latents.result())
        features.deliver()
        self._spent("device", time.perf_counter() - started)
        for image in batch:
            image.sample.outstanding -= 1
            if not image.sample.outstanding:
                finished.append(image.sample)
        self._store(finished)

    def _deliver(self, images: list[PendingImage], latents: np.ndarray) -> None:
        channels = self.job.recipe["channels"]
        means, logvars = latents[:, :channels], latents[:, channels:]
        for row, (image, is_finite) in enumerate(zip(images, finite_rows(latents), strict=True)):
            sample = image.sample
            for slot in image.slots:
                sample.tensors[slot.name] = logvars[row] if slot.kind == "logvar" else means[row]
            if not is_finite:
                sample.not_finite = image.slots[0].image

    def _store(self, samples: list[PendingSample]) -> None:
        started = time.perf_counter()
        for sample in samples:
            if sample.not_finite:
                self._refuse_not_finite(sample)
            elif sample.tensors:
                stored = sample.spec.sample(sample.bucket.save(sample.tensors))
                row = ShardRow(sample.bucket.folder, self._recipe_id, stored)
                self._shards.add(row, sample.spec.subset, feature_rows(sample) if sample.feature_specs else ())
            else:
                for row in feature_rows(sample):
                    self._shards.add(row)
        self._count(len(samples))
        self._spent("cache storage", time.perf_counter() - started)

    def _refuse_not_finite(self, sample: PendingSample) -> None:
        if not self._warned:
            log.warning("An image is skipped, as others like it will be: %s.", _NOT_FINITE)
        self._warned = True
        self.refuse(sample.item, Failure(_NOT_FINITE, sample.not_finite), samples=0)

    def _spent(self, stage: str, seconds: float) -> None:
        with self._reporting:
            self._outcome.seconds[stage] += seconds

    def _guarded(self, action: Callable[[], T]) -> T | None:
        """After an error the threads only drain their queues, so that nothing waits on them for ever."""
        if self._error is None:
            try:
                return action()
            except BaseException as error:
                self._error = error
        return None

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error
