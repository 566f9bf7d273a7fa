"""What is the same for many samples, worked out once: which slots share a crop, and how a bucket's are saved."""

import json
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save

from latentcache.cache.layout import bucket_folder
from latentcache.hashing import ID, NO_ID
from latentcache.pipeline.samples import SampleSpec
from latentcache.pipeline.variants import Slot, Variants
from latentcache.sizes import Bucket

_LENGTH_BYTES = 8  # a safetensors file begins with the length of its JSON header
_PLACEHOLDER = NO_ID.tobytes()


class Cut(NamedTuple):
    """The slots that are made from one variant of one file."""

    variant: int
    latents: list[Slot]
    mask: Slot | None


class BucketSlots:
    """The slots of one bucket's samples."""

    def __init__(self, variants: Variants, bucket: Bucket) -> None:
        self.size, self.folder, self.factor = bucket.size, bucket_folder(*bucket), variants.options.family.factor
        blanks = variants.blanks(bucket)
        data = save(blanks)
        self._header = data[: _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")]
        entries = json.loads(self._header[_LENGTH_BYTES:])
        in_stored_order = sorted(blanks, key=lambda name: entries[name]["data_offsets"])
        self._blanks = {name: blanks[name] for name in in_stored_order}

    def full(self, mask: Slot) -> np.ndarray:
        """A mask that hides nothing."""
        return np.full_like(self._blanks[mask.name], 255)

    def save(self, tensors: dict[str, np.ndarray]) -> bytes:
        """What `safetensors.numpy.save` gives, with zeros in the slots that were not made."""
        filled = self._blanks | tensors
        return b"".join([self._header, *map(np.ascontiguousarray, filled.values())])  # type: ignore[list-item]


class Slots:
    def __init__(self, variants: Variants) -> None:
        self._variants = variants
        self._all = _by_file(variants.slots)
        self._buckets: dict[tuple[int, ...], BucketSlots] = {}

    def to_make(self, spec: SampleSpec) -> dict[str, list[Cut]]:
        """The slots that have an id, by the file that they are made from."""
        if spec.id != _PLACEHOLDER:
            return self._all
        has_id = np.frombuffer(spec.tensor_ids, ID) != NO_ID
        return _by_file(slot for slot, made in zip(self._variants.slots, has_id, strict=True) if made)

    def of_bucket(self, spec: SampleSpec) -> BucketSlots:
        bucket = *spec.bucket, spec.frames
        if bucket not in self._buckets:
            self._buckets[bucket] = BucketSlots(self._variants, Bucket(*bucket))
        return self._buckets[bucket]


def _by_file(slots: Iterable[Slot]) -> dict[str, list[Cut]]:
    sharing: dict[tuple[str, int], list[Slot]] = {}
    for slot in slots:
        sharing.setdefault((slot.image, slot.variant), []).append(slot)
    cuts: dict[str, list[Cut]] = {}
    for (file, variant), group in sharing.items():
        mask = next((slot for slot in group if not slot.needs_vae), None)
        cuts.setdefault(file, []).append(Cut(variant, [slot for slot in group if slot.needs_vae], mask))
    return cuts
