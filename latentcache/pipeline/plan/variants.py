"""The tensors inside a sample: each crop and flip, of the image, its pair and its mask."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from latentcache.hashing import ID, digest_rows
from latentcache.options import Options

_GOLDEN_RATIO = 0.6180339887498949


class Slot(NamedTuple):
    """One tensor of a sample."""

    name: str
    image: str  # the catalogue column of the file that it is made from
    kind: str  # mean, logvar, grey or alpha
    variant: int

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
        kinds = [("latent", "content", "mean"), *[("logvar", "content", "logvar")] * options.logvar]
        if options.pairs:
            kinds += [("pair", "pair", "mean"), *[("pair_logvar", "pair", "logvar")] * options.logvar]
        if options.masks:
            kinds.append(("mask", "content", "alpha") if options.masks == "alpha" else ("mask", "mask", "grey"))
        return sorted(
            Slot(f"{name}.{variant}" if variant else name, image, kind, variant)
            for name, image, kind in kinds
            for variant in range(self.count)
        )

    def blank(self, slot: Slot, width: int, height: int) -> np.ndarray:
        """Zeros of a slot's shape and type."""
        family = self.options.family
        channels, dtype = (family.channels, self.options.dtype) if slot.needs_vae else (1, "uint8")
        return np.zeros((channels, height // family.factor, width // family.factor), dtype)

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
        left = excess[:, 0] - offset[:, 0] if flipped else offset[:, 0]
        return np.stack([offset[:, 1], left, np.full(len(left), flipped)], axis=1).astype("<i4")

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
    return np.ascontiguousarray(ids).view("<u4")[word::4] / 2**32
