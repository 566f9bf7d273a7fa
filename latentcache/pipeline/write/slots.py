"""What is the same for every sample of a task, worked out once: which slots share a crop, and how they are saved."""

import json
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save

from latentcache.pipeline.plan.samples import SampleSpec
from latentcache.pipeline.plan.variants import Slot, Variants


class Cut(NamedTuple):
    """The slots that are made from one variant of one file."""

    variant: int
    latents: list[Slot]
    mask: Slot | None


class Slots:
    def __init__(self, variants: Variants) -> None:
        self._variants, self.factor = variants, variants.options.family.factor
        self._all = _by_file(variants.slots)
        self._layouts: dict[tuple[int, ...], tuple[bytes, dict[str, np.ndarray]]] = {}

    def to_make(self, order: SampleSpec) -> dict[str, list[Cut]]:
        """The slots that have an id, by the file that they are made from."""
        if any(order.id):
            return self._all
        return _by_file(
            slot for i, slot in enumerate(self._variants.slots) if any(order.tensor_ids[16 * i : 16 * i + 16])
        )

    def full(self, mask: Slot, order: SampleSpec) -> np.ndarray:
        """A mask that hides nothing."""
        return self._variants.blank(mask, *order.bucket) + 255

    def save(self, tensors: dict[str, np.ndarray], order: SampleSpec) -> bytes:
        """What `safetensors.numpy.save` gives, with zeros in the slots that were not made."""
        bucket = tuple(order.bucket)
        header, blanks = self._layouts.get(bucket) or self._layouts.setdefault(bucket, self._layout(*bucket))
        return b"".join(
            [header, *[np.ascontiguousarray(tensors.get(name, blank)).data for name, blank in blanks.items()]]
        )

    def _layout(self, width: int, height: int) -> tuple[bytes, dict[str, np.ndarray]]:
        """The header of a bucket's files, and zeros for each tensor in the order of its bytes."""
        blanks = {slot.name: self._variants.blank(slot, width, height) for slot in self._variants.slots}
        data = save(blanks)
        header = data[: 8 + int.from_bytes(data[:8], "little")]
        places = json.loads(header[8:])
        return header, {name: blanks[name] for name in sorted(blanks, key=lambda name: places[name]["data_offsets"])}


def _by_file(slots: Iterable[Slot]) -> dict[str, list[Cut]]:
    sharing: dict[tuple[str, int], list[Slot]] = {}
    for slot in slots:
        sharing.setdefault((slot.image, slot.variant), []).append(slot)
    cuts: dict[str, list[Cut]] = {}
    for (file, variant), group in sharing.items():
        mask = next((slot for slot in group if not slot.needs_vae), None)
        cuts.setdefault(file, []).append(Cut(variant, [slot for slot in group if slot.needs_vae], mask))
    return cuts
