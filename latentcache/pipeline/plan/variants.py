"""The tensors inside a sample: each crop and flip, of the image, its pair and its mask."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from latentcache.cache.sample import LATENT, LOGVAR, MASK, PAIR, PAIR_LOGVAR, tensor_name
from latentcache.hashing import ID, digest_rows
from latentcache.options import Options
from latentcache.sizes import Size

_GOLDEN_RATIO = 0.6180339887498949


class Slot(NamedTuple):
    """One tensor of a sample."""

    name: str
    image: str  # the catalogue column of the file that it is made from
    kind: str  # mean, logvar, grey or alpha
    variant: int = 0

    @property
    def needs_vae(self) -> bool:
        return self.kind in ("mean", "logvar")


@dataclass(frozen=True)
class Variants:
    options: Options

    @cached_property
    def count(self) -> int:
        return self.options.crops * (2 if self.options.flip else 1)

    @cached_property
    def slots(self) -> list[Slot]:
        """In the order of their names, which is the order of a sample's tensor ids."""
        options = self.options
        firsts = [Slot(LATENT, "content", "mean")]
        if options.logvar:
            firsts.append(Slot(LOGVAR, "content", "logvar"))
        if options.pairs:
            firsts.append(Slot(PAIR, "pair", "mean"))
        if options.pairs and options.logvar:
            firsts.append(Slot(PAIR_LOGVAR, "pair", "logvar"))
        if options.masks:
            firsts.append(Slot(MASK, "content", "alpha") if options.masks == "alpha" else Slot(MASK, "mask", "grey"))
        return sorted(
            Slot(tensor_name(first.name, variant), first.image, first.kind, variant)
            for first in firsts
            for variant in range(self.count)
        )

    def blanks(self, bucket: Size) -> dict[str, np.ndarray]:
        """Zeros of each slot's shape and type, by its name."""
        family = self.options.family
        cells = bucket.height // family.factor, bucket.width // family.factor
        latent, mask = np.zeros((family.channels, *cells), self.options.dtype), np.zeros((1, *cells), np.uint8)
        return {slot.name: (latent if slot.needs_vae else mask).copy() for slot in self.slots}

    def crop(self, variant: int, contents: np.ndarray, bucket: np.ndarray, resized: np.ndarray) -> np.ndarray:
        """Top, left and flipped for each image. The offset is measured in the resized and flipped image."""
        flipped, crop = divmod(variant, self.options.crops)
        excess = resized - bucket
        if crop == 0:
            offset = excess // 2
        else:
            # Evenly spread for any number of crops, and unchanged when more are asked for.
            share = (unit_interval(contents, 0) + crop * _GOLDEN_RATIO) % 1
            offset = (share[:, None] * (excess + 1)).astype(np.int32)
        left, top = offset.T
        if flipped:
            left = excess[:, 0] - left
        return np.stack([top, left, np.full(len(left), flipped)], axis=1).astype("<i4")

    def tensor_ids(
        self, recipe: bytes, rows: np.ndarray, items: np.ndarray, bucket: np.ndarray, resized: np.ndarray
    ) -> np.ndarray:
        """For each sample and slot, the hash of the recipe, the file's bytes, the placement and the variant."""
        ids = np.empty((len(items), len(self.slots)), ID)
        contents = rows["content"][items]
        for position, slot in enumerate(self.slots):
            crop = self.crop(slot.variant, contents, bucket, resized)
            ids[:, position] = digest_rows(recipe + slot.kind.encode(), rows[slot.image][items], bucket, resized, crop)
        return ids


def unit_interval(ids: np.ndarray, word: int) -> np.ndarray:
    """Numbers in [0, 1) from one of the four independent words of each id."""
    words = np.ascontiguousarray(ids).view("<u4").reshape(-1, 4)
    return words[:, word] / 2**32
