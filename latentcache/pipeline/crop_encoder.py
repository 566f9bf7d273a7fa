"""From crops to written samples: one thread runs the models and another writes, behind bounded queues.

A sample is a set of named tensors, each of its own shape. It is written once the last of its crops has come back.
"""

from __future__ import annotations

import ctypes
import json
import logging
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import Empty, Queue
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from safetensors.numpy import save

from latentcache.cache.layout import FEATURES_FOLDER
from latentcache.cache.tensors import join_slots
from latentcache.errors import LatentCacheError
from latentcache.executors.tasks import Job, Worker
from latentcache.media.images import resizing
from latentcache.media.images.decoding import MemoryBudget
from latentcache.models.devices import MemoryCap, is_out_of_memory
from latentcache.models.vae.loading import identify_vae, load_vae
from latentcache.options import MODULE, is_object, object_needed
from latentcache.pipeline.catalogue import ItemText
from latentcache.pipeline.features import FeatureSpec
from latentcache.pipeline.recipe import differences, latent_recipe
from latentcache.pipeline.samples import Failure, SampleSpec
from latentcache.pipeline.variants import Slot
from latentcache.pipeline.worker import ModelRunner, Outcome, ShardRow
from latentcache.sizes import Size

if TYPE_CHECKING:
    import torch

    from latentcache.media.images.device_resizing import DeviceResizer
    from latentcache.models.vae_encoder import Encoder, Pending

log = logging.getLogger(__name__)

_BYTES_PER_PIXEL = 4
_WAITING_BYTES = 512 << 20  # pixels that may wait for their batches to fill
_WAITING_SHARE = 16  # on a GPU, they may take no more than this fraction of its free memory
_DECODING_BYTES, _DECODING_BYTES_PER_CORE = 1 << 30, 256 << 20  # the budget is the larger
_QUEUED_CLIP_BYTES = 512 << 20  # of pixels, from a decoding thread until their latent is back
_MOST_FEATURE_BYTES = 1000 << 20  # with its headers, a row must stay within the format's 1 GiB
_FEW_CORES = 4
_PIXELS_WORTH_A_DEVICE = 1 << 19  # launching its kernels takes as long as resizing a smaller picture here
_OPENMP_SOFT_PAUSE = 1
_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags
_NOT_FINITE = "the VAE's output is not finite, even in float32; check --vae, or store with --dtype float32"

T = TypeVar("T")
_FeatureSlot = tuple[str, int]  # a feature's name, and a variant


class SampleLayout:
    """The names, shapes and types of a sample's tensors, worked out once for all samples that share them."""

    def __init__(self, folder: str, blanks: dict[str, np.ndarray]) -> None:
        """Take the folder of their shards, and zeros for each tensor."""
        data = save(blanks)
        header_end = 8 + int.from_bytes(data[:8], "little")  # a safetensors file begins with its header's length
        entries = json.loads(data[8:header_end])
        in_stored_order = sorted(blanks, key=lambda name: entries[name]["data_offsets"])
        self.folder, self._header = folder, data[:header_end]
        self.blanks = {name: blanks[name] for name in in_stored_order}

    def save(self, tensors: dict[str, np.ndarray]) -> bytes:
        """Return what `safetensors.numpy.save` would, with zeros for the tensors that were not computed."""
        filled = self.blanks | tensors
        return b"".join([self._header, *map(np.ascontiguousarray, filled.values())])  # type: ignore[list-item]


@dataclass(slots=True)
class PendingSample:
    """A sample on its way through the device."""

    item: int
    spec: SampleSpec
    layout: SampleLayout
    feature_specs: Sequence[FeatureSpec]  # its rows in the feature columns that lack it
    tensors: dict[str, np.ndarray]  # those that are ready
    features: dict[_FeatureSlot, np.ndarray]  # likewise
    outstanding: int = 0  # its crops that are still to come back
    not_finite: str | None = None  # the file whose latent is not


@dataclass(slots=True)
class PendingCrop:
    """The models' input, and the slots of its sample that their outputs fill."""

    sample: PendingSample
    size: Size  # crops of one size share a batch, whatever their samples' buckets
    slots: list[Slot]
    features: list[_FeatureSlot]
    pixels: torch.Tensor = field(init=False)  # uint8 (H, W, 3) or (T, H, W, 3); deleted once the device has them


class Models(NamedTuple):
    """The models that one pass has work for. No other is loaded."""

    vae: bool
    features: tuple[str, ...]


class _QueuedBatch(NamedTuple):
    crops: list[PendingCrop]
    held: ExitStack | None  # a clip's share of the budget. It goes on to the writer even after an error


class _QueuedWrite(NamedTuple):
    action: Callable[[], None] | None
    held: ExitStack | None = None


class _StartedFeature(NamedTuple):
    name: str
    crops: list[PendingCrop]
    wait: Callable[[], list[np.ndarray]]


class CropEncoder(ModelRunner["_Encoders"]):
    """Takes crops from the decoding threads, and writes their samples."""

    def __init__(self, worker: Worker, models: Models) -> None:
        import torch

        self._models, self._recipe_id = models, worker.job.recipe_id
        super().__init__(worker, close_when_full=True)
        self._memory_cap = MemoryCap(self._device)
        self._resizer = _device_resizer(self.job.run.resize_on, self._device, worker.cores)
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
        self._batcher = _Batcher(self._encoder.batch_size, most_waiting, self._queue)
        self._batching = threading.Lock()
        self._warned = False
        self._error: BaseException | None = None
        self._torch_threads = torch.get_num_threads()
        _end_openmp_team()
        self._threads = [self._start(self._run_device, "device"), self._start(self._run_writer, "write")]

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

    def _load(self) -> _Encoders:
        return _Encoders(self.job, self._models, self._device)

    # On the decoding threads

    def add_stills(self, crops: Mapping[Size, list[PendingCrop]], finished: list[PendingSample]) -> None:
        """Queue crops by their size, and the samples that need no model. Wait while the device is behind."""
        self._raise_error()
        with self._batching:
            if finished:
                self._writes.put(_QueuedWrite(partial(self._store, finished)))
            for size, alike in crops.items():
                self._batcher.add(size, alike)

    def add_clip(self, crop: PendingCrop) -> None:
        """Queue a video's crop, which fills a device by itself. Wait while too many bytes of clips are ahead of it."""
        self.check_stop()
        held = ExitStack()
        held.enter_context(self._queued_clips.holding(_BYTES_PER_PIXEL * crop.pixels[..., 0].numel()))
        self._queue([crop], held)

    def refuse(self, item: int, failure: Failure, samples: int) -> None:
        """Report an item that failed, and count so many of its samples as done."""
        with self._reporting:
            self._outcome.failures[item] = failure
        self._count_done(samples)

    def count_seconds(self, reading: float, decoding: float) -> None:
        self._spent("source storage", reading / self._worker.threads)
        self._spent("decoding", decoding / self._worker.threads)

    def check_stop(self) -> None:
        self._raise_error()
        self._worker.check_stop()

    def _queue(self, batch: list[PendingCrop], held: ExitStack | None = None) -> None:
        self._batches.put(_QueuedBatch(batch, held))

    # On the device thread

    def _run_device(self) -> None:
        import torch

        # With the builtin model or a GPU, this thread mostly copies. More threads would spin on the decoders' cores.
        computes = self._device.type == "cpu" and (self.job.options.model != "builtin" or self._models.features)
        cores = self._worker.cores if computes else self._worker.cores // 4
        torch.get_num_threads()  # each thread has a count of its own, which its first call resets
        torch.set_num_threads(max(1, min(cores, self._torch_threads)))
        while queued := self._batches.get():
            receive = None if self._worker.stop.is_set() else self._guarded(partial(self._submit, queued.crops))
            self._writes.put(_QueuedWrite(receive, queued.held))
            del queued, receive  # they hold pixels
        self._writes.put(None)

    def _submit(self, batch: list[PendingCrop]) -> Callable[[], None]:
        """Start the models on a batch. Return what the writer must call for the results."""
        started = time.perf_counter()
        self._memory_cap.renew()
        if self._resizer:
            self._resizer.hand_over([crop.pixels for crop in batch])
        latents = self._start_vae([crop for crop in batch if crop.slots])
        features = self._start_features(batch)
        self._spent("device", time.perf_counter() - started)
        for crop in batch:
            del crop.pixels  # the batch may wait long for the writer
        return partial(self._receive, batch, latents, features)

    def _start_vae(self, crops: list[PendingCrop]) -> Pending | None:
        vae, pixels = self._encoder.vae, [crop.pixels for crop in crops]
        if not (vae and crops):
            return None
        frames, slot = crops[0].sample.spec.frames, crops[0].slots[0]
        return vae.submit_conditions(pixels, frames) if frames > 1 and slot.is_condition else vae.submit(pixels)

    def _start_features(self, batch: list[PendingCrop]) -> list[_StartedFeature]:
        started = []
        for name, encoder in self._encoder.features.items():
            if crops := [crop for crop in batch if any(feature == name for feature, _ in crop.features)]:
                started.append(_StartedFeature(name, crops, encoder.submit(list(map(_last_frame, crops)))))
        return started

    # On the writer thread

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

    def _receive(self, batch: list[PendingCrop], latents: Pending | None, features: list[_StartedFeature]) -> None:
        """Wait for a batch's tensors, hand each to its sample, and store the samples that this completes."""
        started, finished = time.perf_counter(), []
        if latents:
            self._deliver_latents([crop for crop in batch if crop.slots], latents.result())
        for name, crops, wait in features:
            self._deliver_features(name, crops, wait())
        self._spent("device", time.perf_counter() - started)
        for crop in batch:
            crop.sample.outstanding -= 1
            if not crop.sample.outstanding:
                finished.append(crop.sample)
        self._store(finished)

    def _deliver_latents(self, crops: list[PendingCrop], latents: np.ndarray) -> None:
        channels = self.job.recipe["channels"]
        means, logvars = latents[:, :channels], latents[:, channels:]
        for row, (crop, is_finite) in enumerate(zip(crops, _finite_rows(latents), strict=True)):
            sample = crop.sample
            for slot in crop.slots:
                sample.tensors[slot.name] = logvars[row] if slot.kind == "logvar" else means[row]
            if not is_finite:
                sample.not_finite = crop.slots[0].image

    def _deliver_features(self, name: str, crops: list[PendingCrop], values: list[np.ndarray]) -> None:
        for crop, value in zip(crops, values, strict=True):
            if not _finite_rows(value[None])[0]:
                raise self._encoder.features[name].not_finite(ItemText.name_in(crop.sample.spec.record))
            own = value.copy()  # a sample may wait long for its other crops, and must not hold the whole batch
            for feature, variant in crop.features:
                if feature == name:
                    crop.sample.features[name, variant] = own

    def _store(self, samples: list[PendingSample]) -> None:
        started = time.perf_counter()
        for sample in samples:
            if sample.not_finite:
                self._refuse_not_finite(sample)
            elif sample.tensors:
                stored = sample.spec.sample(sample.layout.save(sample.tensors))
                row = ShardRow(sample.layout.folder, self._recipe_id, stored)
                kind = sample.spec.subset, *[each.size for each in sample.spec.references]
                self._shards.add(row, kind, _feature_rows(sample) if sample.feature_specs else ())
            else:
                for row in _feature_rows(sample):
                    self._shards.add(row)
        self._count_done(len(samples))
        self._spent("cache storage", time.perf_counter() - started)

    def _refuse_not_finite(self, sample: PendingSample) -> None:
        if not self._warned:
            log.warning("An image is skipped, as others like it will be: %s.", _NOT_FINITE)
        self._warned = True
        self.refuse(sample.item, Failure(_NOT_FINITE, sample.not_finite), samples=0)

    # On any thread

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

    def _guarded(self, action: Callable[[], T]) -> T | None:
        """Run an action and keep its error. After one, the threads only drain their queues, so that none hangs."""
        if self._error is None:
            try:
                return action()
            except BaseException as error:
                self._error = error
        return None

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error


class _Batcher:
    """Holds crops by size until they fill a batch, or until too many are waiting. For one thread at a time."""

    def __init__(
        self, batch_size: Callable[[int, int], int], most_bytes: int, send: Callable[[list[PendingCrop]], None]
    ) -> None:
        self._batch_size, self._most_bytes, self._send = batch_size, most_bytes, send
        self._waiting: dict[Size, list[PendingCrop]] = defaultdict(list)
        self._waiting_bytes = 0

    def add(self, size: Size, crops: list[PendingCrop]) -> None:
        waiting = self._waiting[size]
        waiting += crops
        self._waiting_bytes += _pixel_bytes(size, len(crops))
        while len(waiting) >= (count := self._batch_size(*size)):  # it shrinks when the device runs out of memory
            self._send_first(size, count)
        while self._waiting_bytes > self._most_bytes:
            fullest = max(self._waiting, key=lambda other: _pixel_bytes(other, len(self._waiting[other])))
            self._send_first(fullest, len(self._waiting[fullest]))

    def flush(self) -> None:
        for size, waiting in self._waiting.items():
            if waiting:
                self._send_first(size, len(waiting))

    def _send_first(self, size: Size, count: int) -> None:
        batch = self._waiting[size][:count]
        del self._waiting[size][:count]
        self._waiting_bytes -= _pixel_bytes(size, count)
        self._send(batch)


def _last_frame(crop: PendingCrop) -> torch.Tensor:
    return crop.pixels[-1] if crop.pixels.ndim == 4 else crop.pixels


def _pixel_bytes(size: Size, crops: int) -> int:
    return _BYTES_PER_PIXEL * size.width * size.height * crops


def _finite_rows(values: np.ndarray) -> list[bool]:
    rows = values.reshape(len(values), -1)
    if rows.dtype == np.float16:  # numpy has no fast isfinite for float16
        magnitudes = rows.view(np.uint16) & 0x7FFF
        return (magnitudes.max(axis=1) < 0x7C00).tolist()  # the bits of infinity; every NaN is above it
    return np.isfinite(rows).all(axis=1).tolist()


def _feature_rows(sample: PendingSample) -> Iterator[ShardRow]:
    """Yield a finished sample's row in each feature column that lacked it."""
    for spec in sample.feature_specs:
        values = [sample.features.get((spec.feature, variant)) for variant in range(len(sample.spec.crops))]
        size = len(values) * max(value.nbytes for value in values if value is not None)
        if size > _MOST_FEATURE_BYTES:
            raise LatentCacheError(
                f"The feature {spec.feature!r} takes {size >> 20:,} MiB for one sample, and the most is "
                f"{_MOST_FEATURE_BYTES >> 20:,}. Store less of it, or fewer --crops."
            )
        tensors = join_slots([None if value is None else save({"feature": value}) for value in values])
        yield ShardRow(FEATURES_FOLDER, spec.recipe_id, spec.row.sample(tensors))


# Setting up the device


class _Encoders:
    """The loaded models of one pass."""

    def __init__(self, job: Job, models: Models, device: torch.device) -> None:
        from latentcache.models.features.encoder import FeatureEncoder

        self.features = {
            feature.name: FeatureEncoder(feature, device, job.run.precision, job.run.batch_size)
            for feature in job.features
            if feature.name in models.features
        }
        # The VAE comes last, since it fits its batches to the memory that is left.
        self.vae = _load_vae(job, device) if models.vae else None

    def batch_size(self, width: int, height: int) -> int:
        """Return the VAE's batch size, if there is one. A feature's encoder cuts a larger batch to its own size."""
        if self.vae:
            return self.vae.batch_size(width, height)
        return max(encoder.batch_size(width, height) for encoder in self.features.values())


def _load_vae(job: Job, device: torch.device) -> Encoder:
    from latentcache.models.vae_encoder import Encoder

    options = job.options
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
        device=device,
        precision=job.run.precision,
        logvar=options.logvar,
        dtype=options.dtype,
        batch_size=job.run.batch_size,
        path=job.run.encoder,
        progress=job.run.progress,
    )


def _device_resizer(resize_on: str, device: torch.device, cores: int) -> DeviceResizer | None:
    """Return what resizes on the device, or None if the worker's cores do it all."""
    from latentcache.media.images.device_resizing import DeviceResizer

    if device.type != "cuda":  # the decoding threads resize, and on Apple's GPU a second thread can kill the process
        if resize_on == "device" and device.type != "cpu":
            log.warning("--resize-on device needs CUDA. Resizing on the CPU.")
        return None
    if resize_on == "device":
        return DeviceResizer(device, is_out_of_memory, 0)
    cores_are_slow = cores <= _FEW_CORES or not resizing.HAS_SIMD
    if resize_on == "auto" and cores_are_slow:
        return DeviceResizer(device, is_out_of_memory, _PIXELS_WORTH_A_DEVICE)
    return None


def _end_openmp_team() -> None:
    """End the team of threads that torch has formed for the calling thread. It is formed again when it is needed.

    Once its teams add up to more threads than cores, idle or not, GNU OpenMP sleeps after every operation instead of
    spinning. An encoder on a CPU makes thousands of short ones for each image.
    """
    if sys.platform != "linux" or _may_be_forked():  # it would wait for ever for the parent's threads
        return
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OPENMP_SOFT_PAUSE)


def _may_be_forked() -> bool:
    """Ask Linux, since Python's own hooks miss a fork that came before this module was imported."""
    try:
        status = Path("/proc/self/stat").read_bytes()
    except OSError:
        return True
    _, _, after_name = status.rpartition(b")")  # a process's name may hold spaces and brackets
    flags = int(after_name.split()[6])
    return bool(flags & _FORKED_WITHOUT_EXEC)
