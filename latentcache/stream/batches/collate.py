"""From a load to batches: stack, send to the device, sample the posterior and normalise.

A pack holds the latents of several shapes as one sequence of tokens, and `unpack` is the way back.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from latentcache.arrays import aligned
from latentcache.cache.compact import expand_into
from latentcache.cache.ranges import gather
from latentcache.cache.sample import CONDITIONS, ENDS_CONDITION, LATENT, LOGVAR, PAIR, PAIR_LOGVAR, REFERENCES
from latentcache.cache.tensors import with_mask
from latentcache.errors import LatentCacheError, UsageError
from latentcache.stream.batches.columns import FEATURE_TENSOR
from latentcache.stream.batches.load import Load, LoadedFeature, LoadedText
from latentcache.stream.batches.schema import BatchSchema, StoredTensor
from latentcache.stream.batches.slots import CompactRows, TensorBytes
from latentcache.stream.options import Batch, BatchOptions
from latentcache.stream.order.permutations import draw
from latentcache.stream.order.schedule import Step, divide_up

_TORCH_DTYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
_NUMPY_DTYPES = {
    name: np.dtype("u2") if name == "BF16" else torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    for name, dtype in _TORCH_DTYPES.items()
}
_LOGVAR_RANGE = (-30.0, 20.0)  # as diffusers clamps it
_PACKED = {"latents": "tokens", "pair_latents": "pair_tokens", "image_condition": "image_condition", "masks": "masks"}
_VALUES_AT_ONCE = 256 << 10  # which stay in a core's own cache from the gathering to the scaling
_BATCHES_AT_ONCE = 16  # many more would set off the garbage collector
_LARGE = 96 << 10  # bytes of a tensor from which a call for each sample costs less than one more copy of the batch
_CACHED_SHAPES = 64
_OPAQUE = 255  # a mask's value where a sample has none

InPlace = Callable[[Tensor], Tensor]
Picked = slice | np.ndarray


class _SegmentSamples(NamedTuple):
    """A segment's positions in its load, and its bucket's number."""

    samples: slice
    bucket: int


class Collator:
    """Makes batches that share no memory with each other, or with the buffers of their load."""

    def __init__(self, schema: BatchSchema, options: BatchOptions) -> None:
        self._schema, self._device, self._dtype = schema, options.device, options.dtype
        self._on_cpu, self._pinned = self._device.type == "cpu", self._device.type == "cuda"
        self._fold = schema.normalisation.fold
        self._patch = options.pack_patch and options.pack_patch // self._fold
        self._shift, self._scale = (
            self._constant(schema.normalisation.shift),
            self._constant(schema.normalisation.scale),
        )
        self._shifted = any(schema.normalisation.shift)
        self._form = cache(lambda kind, bucket: schema.stacked(kind, schema.buckets[bucket]))

    def collate(self, load: Load, steps: Sequence[Step]) -> Iterator[tuple[slice, Batch]]:
        """Yield the batches of a load in order, each with the positions of its samples."""
        waiting: dict[int, deque[slice]] = defaultdict(deque)
        made: dict[int, deque[Tensor]] = defaultdict(deque)
        by_step, positions, start = [list[_SegmentSamples]() for _ in steps], list[slice](), 0
        for step, segments in zip(steps, by_step, strict=True):
            for segment in step.segments:
                samples = slice(start, start + segment.size)
                segments.append(_SegmentSamples(samples, segment.bucket))
                waiting[segment.bucket].append(samples)
                start += segment.size
            positions.append(slice(segments[0].samples.start, start))
        batches = self._small_values(load, positions)
        for segments, samples, batch in zip(by_step, positions, batches, strict=True):
            parts = []
            for own, bucket in segments:
                if not made[bucket]:
                    made[bucket].extend(self._next_latents(load, waiting[bucket], bucket))
                parts.append(self._bucket_tensors(load, own, bucket, made[bucket].popleft()))
            if not self._on_cpu:
                # A denoiser takes the rate as a Python number, and reading it from a GPU would wait for the last step.
                batch |= {name: self._send(batch[name]) for name in load.numbers if name != "fps"}
            for name, text in load.embeddings.items():
                batch[name] = self._text(text, samples, name)
            batch |= self._pack(parts, self._patch) if self._patch else parts[0]
            yield samples, batch

    def _small_values(self, load: Load, positions: list[slice]) -> Iterator[Batch]:
        """Yield each batch's strings, metadata and numbers, still on the CPU.

        Several are made in a row, since each batch's tensors push the interpreter out of the processor's cache.
        """
        for first in range(0, len(positions), _BATCHES_AT_ONCE):
            batches = deque[Batch]()
            for samples in positions[first : first + _BATCHES_AT_ONCE]:
                batch: Batch = {name: values[samples] for name, values in load.strings.items()}
                for name, values in load.numbers.items():
                    batch[name] = torch.from_numpy(values[samples])
                batch["model"] = self._schema.model
                if load.metadata:
                    batch["metadata"] = {name: values[samples] for name, values in load.metadata.items()}
                batches.append(batch)
            while batches:
                yield batches.popleft()  # a batch gains its large tensors later, so none may stay here

    def _next_latents(self, load: Load, waiting: deque[slice], bucket: int) -> Sequence[Tensor]:
        """Return the latents of a bucket's next batch, and on the CPU of several if they are small.

        Each call into torch passes the interpreter lock to the reading thread and back, which costs more than the
        arithmetic of one small batch.
        """
        values_in_batch = (waiting[0].stop - waiting[0].start) * prod(self._form(LATENT, bucket).shape)
        count = min(_VALUES_AT_ONCE // values_in_batch, len(waiting)) if self._on_cpu else 1
        if count <= 1:
            return [self._latents(load, waiting.popleft(), bucket, LATENT, LOGVAR)]
        taken = [waiting.popleft() for _ in range(count)]
        positions = np.array([position for samples in taken for position in range(samples.start, samples.stop)])
        latents = self._latents(load, positions, bucket, LATENT, LOGVAR)
        # "Unsafe" parts are tensors of their own to autograd, so changing one batch in place leaves the others valid.
        return latents.unsafe_split_with_sizes([samples.stop - samples.start for samples in taken])

    def _bucket_tensors(self, load: Load, samples: slice, bucket: int, latents: Tensor) -> Batch:
        """Return the tensors of a batch whose shapes depend on the bucket."""
        batch: Batch = {"latents": latents}
        if PAIR in load.tensors:
            batch["pair_latents"] = self._latents(load, samples, bucket, PAIR, PAIR_LOGVAR)
        if self._schema.has_references:
            names = REFERENCES[: len(self._schema.buckets[bucket].references)]
            batch["references"] = [self._latents(load, samples, bucket, name, None) for name in names]
        for kind in load.tensors.keys() & CONDITIONS:
            condition = self._latents(load, samples, bucket, kind, None)
            batch["image_condition"] = with_mask(condition, has_last_frame=kind == ENDS_CONDITION)
        if (mask := self._schema.mask) in load.tensors:
            masks = self._stack(load.tensors[mask].of(samples), self._form(mask, bucket), blank=_OPAQUE).div_(255)
            batch["masks"] = self._cast(avg_pool2d(masks, self._fold) if self._fold > 1 else masks)
        if load.features:
            batch["features"] = {name: self._feature(each, samples, name) for name, each in load.features.items()}
        return batch

    def _pack(self, parts: list[Batch], patch: int) -> Batch:
        latents = [part["latents"] for part in parts]
        shapes = [(1, *each.shape[2:])[-3:] for each in latents]  # (F, h, w), with one frame for a still
        counts = [each.shape[0] for each in latents]
        described = _describe_tokens(shapes, counts, patch)
        batch: Batch = {name: self._send(torch.from_numpy(values)) for name, values in described.items()}
        batch["max_seqlen"], batch["patch"] = max(prod(_grid(shape, patch)) for shape in shapes), patch
        batch["shapes"] = torch.from_numpy(np.array(shapes).repeat(counts, axis=0))
        for name in parts[0].keys() & _PACKED.keys():
            whole = [part[name] for part in parts]
            if name == "masks":  # a clip may have one mask for all its frames
                whole = [mask.expand(-1, -1, *each.shape[2:]) for mask, each in zip(whole, latents, strict=True)]
            tokens = [_to_tokens(each, patch) for each in whole]
            batch[_PACKED[name]] = torch.cat(tokens) if len(tokens) > 1 else tokens[0]
        if self._schema.has_references:
            batch["references"] = [
                [each[row] for each in part["references"]] for part in parts for row in range(len(part["latents"]))
            ]
        if names := parts[0].get("features"):
            batch["features"] = {name: [row for part in parts for row in part["features"][name]] for name in names}
        return batch

    def _latents(self, load: Load, samples: Picked, bucket: int, mean: str, logvar: str | None) -> Tensor:
        means, form = load.tensors[mean].of(samples), self._form(mean, bucket)
        if logvar not in load.tensors and self._fold == 1:
            return self._cast(self._stack(means, form, then=self._normalise))
        latents = self._stack(means, form)
        if logvar and logvar in load.tensors:
            seeds = draw(load.noise[samples], int(mean == PAIR)).tolist()
            self._add_noise(latents, self._stack(load.tensors[logvar].of(samples), form), seeds)
        return self._cast(self._normalise(self._schema.normalisation.folded(latents)))

    def _add_noise(self, means: Tensor, logvars: Tensor, seeds: list[int]) -> None:
        generator = torch.Generator(self._device)
        # One sample at a time, so that not even the rounding depends on which others share its batch.
        for mean, log_deviation, seed in zip(means, logvars.clamp_(*_LOGVAR_RANGE).mul_(0.5), seeds, strict=True):
            noise = torch.empty_like(mean).normal_(generator=generator.manual_seed(seed >> 1))
            mean += noise.mul_(log_deviation.exp_())

    def _normalise(self, folded: Tensor) -> Tensor:
        """Do what `Normalisation.apply` does after its fold, in place and with constants that stay on the device."""
        return (folded.sub_(self._shift) if self._shifted else folded).mul_(self._scale)

    def _text(self, text: LoadedText, samples: slice, name: str) -> Tensor:
        """Stack one tensor of the embeddings, padded with zeros to the longest in the batch."""
        dtype, (tokens, *token_shape), _, length = self._schema.text_layout[name]
        data = text.exact.of(samples)
        compact = [text.compact.get(position) for position in range(samples.start, samples.stop)]
        longest = int(data.lengths.max()) * tokens // length
        if not any(compact):
            return self._stack(data, StoredTensor(dtype, (longest, *token_shape)), self._delivered_dtype(dtype))
        shape = len(compact), max(longest, *(each.parts["kinds"].length for each in compact if each)), *token_shape
        stacked = (
            self._empty(shape, self._dtype)
            if self._on_cpu
            else torch.empty(shape, dtype=self._dtype, device=self._device)
        )
        for rows, each, buffer, start, size in zip(stacked, compact, *_as_lists(data), strict=True):
            count = each.parts["kinds"].length if each else size * tokens // length
            if each:
                self._expand(rows[:count], each)
            else:
                rows[:count] = self._send(
                    _as_tensor(data.buffers[buffer][start : start + size], dtype, (count, *token_shape))
                )
            rows[count:] = 0
        return stacked

    def _expand(self, rows: Tensor, compact: CompactRows) -> None:
        """Send a compact tensor's parts to the device, and fill its rows there."""
        parts = {
            name: self._send(_as_tensor(compact.buffer[compact.origin + offset :][:length], dtype, shape))
            for name, (dtype, shape, offset, length) in compact.parts.items()
        }
        if rows.dtype == torch.float32:
            expand_into(rows, parts)
        else:
            rows.copy_(expand_into(torch.empty_like(rows, dtype=torch.float32), parts))

    def _feature(self, feature: LoadedFeature, samples: slice, name: str) -> Tensor:
        layouts = [feature.slots.layouts[number] for number in set(feature.slots.layout_of[samples].tolist())]
        form, *others = {StoredTensor(each[FEATURE_TENSOR].dtype, each[FEATURE_TENSOR].shape) for each in layouts}
        if others:
            kinds = sorted(f"{shape} {_TORCH_DTYPES[dtype]}" for dtype, shape in (form, *others))
            raise LatentCacheError(
                f"The feature {name!r} is both {kinds[0]} and {kinds[1]} in one bucket, so it cannot be stacked. "
                "Encode it again under another version, with one shape and type for each size of crop."
            )
        return self._stack(feature.data.of(samples), form, self._delivered_dtype(form.dtype))

    def _delivered_dtype(self, stored: str) -> torch.dtype:
        return self._dtype if _TORCH_DTYPES[stored].is_floating_point else _TORCH_DTYPES[stored]

    def _stack(
        self,
        data: TensorBytes,
        form: StoredTensor,
        dtype: torch.dtype = torch.float32,
        then: InPlace = lambda tensor: tensor,
        blank: int = 0,
    ) -> Tensor:
        """Stack one tensor of some samples on the device, and apply `then`. `blank` fills what a sample lacks."""
        count, size, stored_dtype = len(data.starts), form.length, _TORCH_DTYPES[form.dtype]
        at_once = max(_VALUES_AT_ONCE // prod(form.shape), 1) if self._on_cpu else count
        if size < _LARGE and count <= at_once:
            return then(self._send(_gather_small(data, form, blank)).to(dtype))
        # A device is sent the stored dtype, which is half the bytes.
        stacked = self._empty((count, *form.shape), dtype if self._on_cpu else stored_dtype)
        if size < _LARGE:
            for first in range(0, count, at_once):
                samples = slice(first, first + at_once)
                then(stacked[samples].copy_(_gather_small(data.of(samples), form, blank)))
            return stacked
        for row, buffer, start, length in zip(stacked.unbind(), *_as_lists(data), strict=True):
            if length == size:
                row.copy_(_as_tensor(data.buffers[buffer][start : start + size], form.dtype, form.shape))
            else:
                filled = length // stored_dtype.itemsize
                row.view(-1)[filled:] = blank
                if filled:
                    row.view(-1)[:filled] = _as_tensor(data.buffers[buffer][start : start + length], form.dtype, [-1])
            if self._on_cpu:
                then(row)  # while it is still in the processor's cache
        return stacked if self._on_cpu else then(self._send(stacked).to(dtype))

    def _cast(self, values: Tensor) -> Tensor:
        return values if values.dtype == self._dtype else values.to(self._dtype)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._pinned:
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
        # numpy asks for huge pages. With torch's small ones, a large batch spends most of its time on page faults.
        return torch.from_numpy(aligned(prod(shape) * dtype.itemsize)).view(dtype).view(shape)

    def _send(self, tensor: Tensor) -> Tensor:
        if self._on_cpu:
            return tensor
        return (tensor.pin_memory() if self._pinned else tensor).to(self._device, non_blocking=self._pinned)

    def _constant(self, values: tuple[float, ...]) -> Tensor:
        tensor = torch.tensor(values, dtype=torch.float32, device=self._device)
        return tensor.view(-1, 1, 1, 1) if self._schema.frame_factor else tensor.view(-1, 1, 1)


def _gather_small(data: TensorBytes, form: StoredTensor, blank: int) -> Tensor:
    """Copy small tensors into a new one on the CPU, without a call into torch for each."""
    count, size = len(data.starts), form.length
    buffer_of, lengths = data.buffer_of.tolist(), data.lengths.tolist()
    if lengths.count(size) == buffer_of.count(buffer_of[0]) == count:
        rows = gather(data.buffers[buffer_of[0]], data.starts, size)
    else:
        rows = np.full(count * size, blank, np.uint8)
        target, sources = rows.data, [buffer.data for buffer in data.buffers]
        for row, buffer, start, length in zip(range(0, len(rows), size), *_as_lists(data), strict=True):
            if length:
                target[row : row + length] = sources[buffer][start : start + length]
    return _as_tensor(rows, form.dtype, (count, *form.shape))


def _as_lists(data: TensorBytes) -> tuple[list[int], list[int], list[int]]:
    return data.buffer_of.tolist(), data.starts.tolist(), data.lengths.tolist()


def _as_tensor(data: np.ndarray, dtype: str, shape: Sequence[int]) -> Tensor:
    """View bytes as a tensor, or copy them if they are not aligned."""
    # The view is taken in numpy, since each one in torch gives up the interpreter lock.
    values = data.view(_NUMPY_DTYPES[dtype]).reshape(shape)
    tensor = torch.from_numpy(values if values.flags.aligned else values.copy())
    return tensor.view(torch.bfloat16) if dtype == "BF16" else tensor


def _grid(shape: Sequence[int], patch: int) -> tuple[int, int, int]:
    """Return the frames, rows and columns of tokens that cover a latent of (F, h, w)."""
    frames, height, width = shape
    return frames, divide_up(height, patch), divide_up(width, patch)


def _to_tokens(latents: Tensor, patch: int) -> Tensor:
    """Turn (B, C, h, w) or (B, C, F, h, w) into (N, C * patch * patch), padding each side with zeros to fit."""
    count, channels, *frames, height, width = latents.shape
    if height % patch or width % patch:
        latents = pad(latents, (0, -width % patch, 0, -height % patch))
    planes, rows, columns = _grid((prod(frames), height, width), patch)
    if not latents.is_cpu:
        patches = latents.reshape(count, channels, planes * rows, patch, columns, patch)
        return patches.permute(0, 2, 4, 1, 3, 5).reshape(-1, channels * patch * patch)
    # Moving each line of a patch as one item is over ten times as fast as torch's `permute`.
    by_frame = latents.contiguous().view(torch.uint8).numpy().reshape(count, channels, planes, -1).swapaxes(1, 2)
    lines = by_frame.reshape(count * planes, -1, patch * latents.itemsize)
    tokens = lines.take(_token_order(channels, rows, patch, columns), axis=1)
    return torch.from_numpy(tokens.reshape(count * planes * rows * columns, -1)).view(latents.dtype)


@lru_cache(maxsize=_CACHED_SHAPES)
def _token_order(channels: int, rows: int, patch: int, columns: int) -> np.ndarray:
    """Return the order in which the lines of a frame's patches come in its tokens."""
    stored = np.arange(channels * rows * patch * columns).reshape(channels, rows, patch, columns)
    return stored.transpose(1, 3, 0, 2).ravel()


@lru_cache(maxsize=_CACHED_SHAPES)
def _token_positions(grid: tuple[int, int, int]) -> np.ndarray:
    return np.indices(grid).reshape(3, -1).T.copy()


def _describe_tokens(shapes: Sequence[Sequence[int]], counts: Sequence[int], patch: int) -> dict[str, np.ndarray]:
    """Return each token's position and sample, given each (F, h, w) in a pack and how many samples have it."""
    positions: list[np.ndarray] = []  # for each sample
    for shape, count in zip(shapes, counts, strict=True):
        positions += [_token_positions(_grid(shape, patch))] * count
    lengths = list(map(len, positions))
    return {
        "cu_seqlens": np.array([0, *accumulate(lengths)], np.int32),
        "positions": np.concatenate(positions),
        "sample_index": np.arange(len(lengths)).repeat(lengths),
    }


def unpack(batch: Mapping[str, Any], tokens: Tensor | None = None) -> list[Tensor]:
    """Return each sample's latent from a pack: (C, h, w), or (C, F, h, w) from a cache of clips.

    `tokens` is any (N, C * patch * patch) in the pack's order, such as a denoiser's output; by default the pack's own.
    """
    if "cu_seqlens" not in batch:
        raise UsageError("unpack takes a batch of a stream with pack=True. This one has its latents already.")
    values, patch, latents = batch["tokens"] if tokens is None else tokens, batch["patch"], []
    if values.ndim != 2 or len(values) != len(batch["positions"]) or values.shape[1] % patch**2:
        raise UsageError(
            f"unpack needs tokens of shape ({len(batch['positions'])}, C * {patch**2}), not {tuple(values.shape)}."
        )
    shapes = batch["shapes"].tolist()
    grids = [_grid(shape, patch) for shape in shapes]
    by_sample = values.split([prod(grid) for grid in grids])
    for own, grid, (_, height, width) in zip(by_sample, grids, shapes, strict=True):
        frames, rows, columns = grid
        patches = own.reshape(frames, rows, columns, -1, patch, patch).permute(3, 0, 1, 4, 2, 5)
        latent = patches.reshape(-1, frames, rows * patch, columns * patch)[..., :height, :width]
        latents.append(latent if "fps" in batch else latent[:, 0])
    return latents
