"""Reading a load's samples from their latent shards: the variant that each shows, its tensors and its description.

A checksum proves only who wrote a sample, so all of it is still untrusted input.
"""

import json
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from latentcache.cache.column import view_id
from latentcache.cache.index import CAPTION, FIRST_SLOT, JSON, PATH, tensor_form
from latentcache.cache.legacy import scan_descriptions
from latentcache.cache.ranges import Buffers, Map
from latentcache.cache.reader import ScatteredSamples
from latentcache.cache.sample import JSON_ERRORS, MASKS, REFERENCES, parse_description, parse_descriptions, tensor_name
from latentcache.stream.batches.schema import BatchSchema
from latentcache.stream.batches.slots import TensorBytes, groups, parse_headers
from latentcache.stream.order.permutations import below

_ID_BYTES = 16

# The columns of the geometry. Each pair has the height first.
_ORIGINAL, _CORNER, _TARGET, _FLIPPED = slice(0, 2), slice(2, 4), slice(4, 6), 6

T = TypeVar("T")


class LatentReader:
    """Reads a load's samples, each once however often it comes.

    Most index rows describe their samples. For any other, the JSON and the tensors' header are parsed.
    """

    def __init__(
        self,
        stored: ScatteredSamples,
        sample_of: np.ndarray,
        schema: BatchSchema,
        bucket: np.ndarray,
        has_masks: np.ndarray,
    ) -> None:
        """Take the arrays by position in the load. `sample_of` has each position's sample in `stored`."""
        self._stored, self._sample_of, self._schema = stored, sample_of, schema
        self._bucket, self._has_masks = bucket, has_masks
        self._described = (stored.lengths[:, PATH] > 0) & (stored.variants > 0)
        # By position:
        count = len(sample_of)
        self.variant = np.zeros(count, np.int64)
        self.paths, self.ids = [""] * count, hexadecimal(stored.rows["content"][sample_of])
        self._geometry = np.zeros((count, _FLIPPED + 1), np.int64)
        self._fps, self._frame_start = stored.rows["fps"][sample_of], stored.rows["frame_start"][sample_of]
        self._starts = {kind: np.zeros(count, np.int64) for kind in schema.names}  # in the buffer
        self._lengths = {kind: np.zeros(count, np.int64) for kind in schema.names}

    def read(self, variant_bits: np.ndarray, with_json: np.ndarray, buffers: Buffers, run: Map) -> None:
        """Draw each position's variant and fetch its tensors. `with_json` marks samples whose metadata is wanted."""
        stored, sample_of = self._stored, self._sample_of
        described = np.flatnonzero(self._described[sample_of])
        self.variant[described] = below(variant_bits[described], stored.variants[sample_of[described]])
        wanted = np.zeros(stored.lengths.shape, bool)
        wanted[:, CAPTION] = wanted[:, PATH] = True
        wanted[:, JSON] = with_json
        parts = {kind: self._find_in_rows(kind, described) for kind in self._schema.names}
        for positions, part in parts.values():
            wanted[sample_of[positions], part] = True
        stored.read(wanted, buffers, run, whole=~self._described)

        for kind, (positions, part) in parts.items():
            self._starts[kind][positions] = stored.locations[sample_of[positions], part]
        if len(described):
            self._describe_from_rows(described)
        if len(described) < len(sample_of):
            others = np.flatnonzero(~self._described[sample_of])
            self._describe_from_json(others, variant_bits[others])
            self._find_in_headers(others)

    def tensors(self) -> dict[str, TensorBytes]:
        """Return the byte ranges of each kind of tensor. A sample that has failed a check so far has none."""
        is_valid, first_buffer = self._stored.valid()[self._sample_of], np.zeros_like(self._sample_of)
        return {
            kind: TensorBytes([self._stored.buffer], first_buffer, self._starts[kind], self._lengths[kind] * is_valid)
            for kind in self._schema.names
        }

    def numbers(self) -> dict[str, np.ndarray]:
        """Return each position's sizes, crop and flip, under their names in a batch."""
        geometry = self._geometry
        numbers: dict[str, np.ndarray] = {
            "original_size": geometry[:, _ORIGINAL].copy(),
            "crop_top_left": geometry[:, _CORNER].copy(),
            "target_size": geometry[:, _TARGET].copy(),
            "time_ids": geometry[:, :_FLIPPED].astype(np.float32),
            "flipped": geometry[:, _FLIPPED].astype(bool),
        }
        if self._schema.frame_factor:
            numbers |= {"fps": self._fps.astype(np.float32), "frame_start": self._frame_start.astype(np.int64)}
        return numbers

    def captions(self) -> list[str]:
        """Return each position's caption."""
        captions = self._stored.copies(CAPTION, self._sample_of)
        try:
            return list(map(bytes.decode, captions))
        except UnicodeDecodeError:
            return [caption.decode(errors="replace") for caption in captions]

    def metadata(self, with_json: np.ndarray) -> list[dict[str, object]]:
        """Return the source's metadata for each position, or nothing where the JSON was not read."""
        if not with_json.any():
            return [{}] * len(self._sample_of)
        found: list[dict[str, object]] = [{}] * len(with_json)
        samples = np.flatnonzero(with_json)
        for sample, text in zip(samples.tolist(), self._stored.copies(JSON, samples), strict=True):
            if description := parse_description(text):
                found[sample] = description.metadata
            else:
                self._stored.mark_corrupt([sample], "has no valid JSON")
        return pick(found, self._sample_of)

    def views(self) -> list[bytes]:
        """Return the id of the references that each position shows. The JSON of those that have any has been read."""
        views = [b""] * len(self._sample_of)
        has_references = self._schema.holds(REFERENCES[0], self._bucket) & self._stored.valid()[self._sample_of]
        positions = np.flatnonzero(has_references)
        for position, text in zip(positions, self._stored.copies(JSON, self._sample_of[positions]), strict=True):
            description = parse_description(text)
            if description and description.references:
                views[position] = view_id(description.references, self._geometry[position, _FLIPPED])
            else:
                self._stored.mark_corrupt([self._sample_of[position]], "does not describe its references")
        return views

    def _find_in_rows(self, kind: str, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return those of these positions whose rows list the tensor that they show, and the part that holds it."""
        positions = positions[self._schema.holds(kind, self._bucket[positions])]
        forms, lengths = np.zeros(len(positions), np.uint32), np.zeros(len(positions), np.int64)
        for alike, bucket, variant in groups(self._bucket[positions], self.variant[positions]):
            expected = self._schema.stored(kind, self._schema.buckets[bucket])
            forms[alike] = tensor_form(tensor_name(kind, variant), expected.dtype, tuple(expected.shape))
            lengths[alike] = expected.length
        samples = self._sample_of[positions]
        slot = (self._stored.rows["forms"][samples] == forms[:, None]).argmax(axis=1)
        part = FIRST_SLOT + slot
        found = (self._stored.rows["forms"][samples, slot] == forms) & (self._stored.lengths[samples, part] == lengths)
        self._mark_missing(kind, positions[~found])
        self._lengths[kind][positions] = lengths * found
        return positions[found], part[found]

    def _mark_missing(self, kind: str, positions: np.ndarray) -> None:
        if kind in MASKS:  # a cache without masks may be mixed with one that has them
            positions = positions[self._has_masks[positions]]
        self._stored.mark_corrupt(self._sample_of[positions], "lacks the tensors that its bucket and recipe call for")

    def _describe_from_rows(self, positions: np.ndarray) -> None:
        rows, samples = self._stored.rows, self._sample_of[positions]
        sizes = rows["sizes"][samples]
        self._set_geometry(positions, sizes[:, 0], sizes[:, 2], rows["crops"][samples, self.variant[positions]])
        positions = positions[self._stored.valid()[samples]]
        samples = self._sample_of[positions]
        quoted = self._stored.copies(PATH, samples)
        paths = _parse_strings(quoted) or list(map(self._parse_path, samples.tolist(), quoted))
        _scatter(self.paths, positions, paths)

    def _parse_path(self, sample: int, quoted: bytes) -> str:
        found = _parse_strings([quoted])
        if found is None:
            self._stored.mark_corrupt([sample], "has no valid path")
        return found[0] if found else ""

    def _describe_from_json(self, positions: np.ndarray, variant_bits: np.ndarray) -> None:
        samples = np.flatnonzero(~self._described)
        texts = self._stored.copies(JSON, samples)
        found = scan_descriptions(texts)
        if found is None:
            found, invalid = parse_descriptions(texts)
            self._stored.mark_corrupt(samples[invalid], "has no valid JSON")
        own = np.searchsorted(samples, self._sample_of[positions])
        _scatter(self.paths, positions, pick(found.paths, own))
        _scatter(self.ids, positions, pick(found.contents, own))
        variant = self.variant[positions] = below(variant_bits, found.variants[own])
        first_crop = np.cumsum(found.variants) - found.variants
        sizes = found.sizes[own]
        self._set_geometry(positions, sizes[:, :2], sizes[:, 2:], found.crops[first_crop[own] + variant])
        if self._schema.frame_factor:
            for position, sample in zip(positions, own, strict=True):
                if clip := parse_description(texts[sample]):
                    self._fps[position], self._frame_start[position] = clip.fps, clip.frame_start

    def _find_in_headers(self, positions: np.ndarray) -> None:
        stored = self._stored
        positions = positions[stored.valid()[self._sample_of[positions]]]
        headers, header_of = parse_headers(stored, np.flatnonzero(~self._described & stored.valid()))
        columns = header_of[self._sample_of[positions]], self._bucket[positions], self.variant[positions]
        for alike, header, bucket, variant in groups(*columns):
            here = positions[alike]
            for kind in (name for name in self._schema.names if self._schema.holds(name, bucket)):
                tensor = headers[header].get(tensor_name(kind, variant))
                if tensor and (tensor.dtype, tensor.shape) == self._schema.stored(kind, self._schema.buckets[bucket]):
                    self._starts[kind][here] = stored.member_starts(self._sample_of[here]) + tensor.offset
                    self._lengths[kind][here] = tensor.length
                else:
                    self._mark_missing(kind, here)

    def _set_geometry(self, positions: np.ndarray, original: np.ndarray, target: np.ndarray, crops: np.ndarray) -> None:
        self._geometry[positions] = np.hstack([original, crops[:, :2], target, crops[:, 2:]])


def hexadecimal(ids: np.ndarray) -> list[str]:
    return ids.tobytes().hex(" ", _ID_BYTES).split(" ")


def pick(values: Sequence[T], positions: np.ndarray) -> list[T]:
    return np.fromiter(values, object, len(values))[positions].tolist()


def _parse_strings(quoted: list[bytes]) -> list[str] | None:
    """Parse many JSON strings in one call. Return None if any is something else."""
    try:
        values = json.loads(f"[{b','.join(quoted).decode()}]")
    except JSON_ERRORS:
        return None
    return values if len(values) == len(quoted) and set(map(type, values)) <= {str} else None


def _scatter(column: list[str], positions: np.ndarray, values: list[str]) -> None:
    if len(values) == len(column):
        column[:] = values
    else:
        for position, value in zip(positions.tolist(), values, strict=True):
            column[position] = value
