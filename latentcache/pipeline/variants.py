"""The tensors inside a sample: each crop and flip, of the image, its pair, its mask and its references."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from latentcache.cache.sample import (
    CONDITION,
    CONDITIONS,
    ENDS_CONDITION,
    LATENT,
    LOGVAR,
    MASK,
    MOVING_MASK,
    PAIR,
    PAIR_LOGVAR,
    REFERENCES,
    Description,
    tensor_name,
)
from latentcache.hashing import ID, NO_ID, digest_rows
from latentcache.media.video import VIDEO_VERSION
from latentcache.options import Options
from latentcache.sizes import Bucket

LAST_REVISION = 1  # the highest that a still's header or a video's probe gives
_KINDS_OF_THE_IMAGE = {
    LATENT: b"mean",
    LOGVAR: b"logvar",
    MASK: b"alpha",
    **{kind: kind.encode() for kind in CONDITIONS},
}
_GOLDEN_RATIO = 0.6180339887498949
_TIMING = np.dtype([("version", "<i4"), ("frames", "<i4"), ("start", "<i4"), ("fps", "<f8")])


class Slot(NamedTuple):
    """One tensor of a sample."""

    name: str
    image: str  # the file that it is made from: a column of the catalogue, or one of `REFERENCES`
    kind: str  # mean, logvar, condition, grey or alpha
    variant: int = 0

    @property
    def needs_vae(self) -> bool:
        return self.kind in ("mean", "logvar", *CONDITIONS)

    @property
    def is_condition(self) -> bool:
        return self.kind in CONDITIONS


@dataclass(frozen=True)
class Variants:
    """The crops and flips that are stored of each sample. The unflipped ones come first."""

    options: Options
    flip: bool

    @cached_property
    def count(self) -> int:
        return self.options.crops * (2 if self.flip else 1)

    @cached_property
    def slots(self) -> list[Slot]:
        """A sample's tensors besides its references, in the order of their names, which is that of their ids."""
        options = self.options
        firsts = [Slot(LATENT, "content", "mean")]
        if options.logvar:
            firsts.append(Slot(LOGVAR, "content", "logvar"))
        if options.pairs:
            firsts.append(Slot(PAIR, "pair", "mean"))
        if options.pairs and options.logvar:
            firsts.append(Slot(PAIR_LOGVAR, "pair", "logvar"))
        if options.image_condition or options.last_frame:
            kind = ENDS_CONDITION if options.last_frame else CONDITION
            firsts.append(Slot(kind, "content", kind))
        if options.moving_masks:
            firsts.append(Slot(MOVING_MASK, "mask", "grey"))
        elif options.masks:
            firsts.append(Slot(MASK, "content", "alpha") if options.masks == "alpha" else Slot(MASK, "mask", "grey"))
        return self._with_variants(firsts)

    def slots_with(self, references: int) -> list[Slot]:
        """Return the tensors of a sample with so many references. Those of a sample with fewer come first."""
        if not references:
            return self.slots
        return self.slots + self._with_variants([Slot(name, name, "mean") for name in REFERENCES[:references]])

    def _with_variants(self, firsts: list[Slot]) -> list[Slot]:
        return sorted(
            Slot(tensor_name(first.name, variant), first.image, first.kind, variant)
            for first in firsts
            for variant in range(self.count)
        )

    def blanks(self, bucket: Bucket) -> dict[str, np.ndarray]:
        """Return zeros of each slot's shape and type, by its name."""
        family = self.options.family
        shape = bucket.latent_shape(family.channels, family.factor, family.frame_factor)
        latent = np.zeros(shape, self.options.dtype)
        mask = np.zeros((1, *shape[1 if self.options.moving_masks else -2 :]), np.uint8)
        blanks = {slot.name: (latent if slot.needs_vae else mask).copy() for slot in self.slots}
        for slot in self.slots_with(len(bucket.references))[len(self.slots) :]:
            shown = Bucket(*bucket.references[REFERENCES.index(slot.image)])
            blanks[slot.name] = np.zeros(shown.latent_shape(family.channels, family.factor, 1), self.options.dtype)
        return blanks

    def bytes_per_cell(self, frames: np.ndarray) -> np.ndarray:
        """Return what all slots take for one cell of the latent's height and width, in samples of so many frames."""
        family, latents = self.options.family, sum(slot.needs_vae for slot in self.slots)
        masks = len(self.slots) - latents
        latent_frames = 1 + (frames.astype(np.int64) - 1) // family.frame_factor
        per_frame = latents * family.channels * np.dtype(self.options.dtype).itemsize
        return latent_frames * per_frame + masks * (latent_frames if self.options.moving_masks else 1)

    def crop(self, variant: int, contents: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """Return top, left and flipped for each sample. The offset is measured in the resized and flipped image.

        A sample whose subset has no flips repeats its other variants.
        """
        is_later, crop = divmod(variant, self.options.crops)
        excess, flipped = samples["resized"] - samples["bucket"], samples["flip"] & bool(is_later)
        if crop == 0:
            offset = excess // 2
        else:
            # Evenly spread for any number of crops, and unchanged when more are asked for.
            share = (unit_interval(contents, 0) + crop * _GOLDEN_RATIO) % 1
            offset = (share[:, None] * (excess + 1)).astype(np.int32)
        left, top = offset.T
        return np.stack([top, np.where(flipped, excess[:, 0] - left, left), flipped], axis=1).astype("<i4")

    def tensor_ids(self, recipe: bytes, rows: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """Return, for each sample and slot, a hash of the recipe, the file's bytes, the placement and the variant."""
        ids = np.empty((len(samples), len(self.slots)), ID)
        for position, slot in enumerate(self.slots):
            frames = samples["frames"] if slot.needs_vae or self.options.moving_masks else None
            ids[:, position] = self.crop_ids(recipe + slot.kind.encode(), rows, samples, slot, frames)
            # Of one frame, it is the latent itself. The other condition keeps an id of its own, or a still's would not
            # show which of the two names it is stored under.
            if slot.kind == CONDITION:
                alone = samples["frames"] == 1
                ids[alone, position] = self.crop_ids(recipe + b"mean", rows, samples[alone], slot, 1)
        return ids

    def reference_ids(self, recipe: bytes, flips: np.ndarray, references: np.ndarray) -> np.ndarray:
        """Return the ids of the slots that follow `slots`, with zeros where a sample has fewer references.

        `references` are those of `place_references`, and `flips` says for each sample whether each variant is flipped.
        """
        slots = self.slots_with(references.shape[1])[len(self.slots) :]
        ids = np.zeros((len(references), len(slots)), ID)
        for position, slot in enumerate(slots):
            shown = references[:, REFERENCES.index(slot.image)]
            has_one = shown["content"] != NO_ID
            shown, flipped = shown[has_one], flips[has_one, slot.variant]
            excess = shown["resized"] - shown["size"]
            left, top = (excess // 2).T
            crops = np.stack([top, np.where(flipped, excess[:, 0] - left, left), flipped], axis=1).astype("<i4")
            columns = shown["content"], shown["size"], shown["resized"], crops
            ids[has_one, position] = _pixel_ids(recipe + b"mean", columns, None, shown["revision"])
        return ids

    def crop_ids(
        self, salt: bytes, rows: np.ndarray, samples: np.ndarray, slot: Slot, frames: np.ndarray | int | None
    ) -> np.ndarray:
        """Return the ids of one slot. A clip's cover its timing too, with so many `frames`; None leaves that out."""
        items, bucket, resized = samples["item"], samples["bucket"], samples["resized"]
        crops = self.crop(slot.variant, rows["content"][items], samples)
        timing = None
        if frames is not None and samples["fps"].any():
            timing = _timings(frames, samples["start"], samples["fps"])
        revisions = None if slot.kind in ("grey", "alpha") else rows[f"{slot.image}_revision"][items]
        return _pixel_ids(salt, (rows[slot.image][items], bucket, resized, crops), timing, revisions)


def id_under_recipe(
    recipe: bytes, old_recipe: bytes, old_id: bytes, name: str, described: Description, frames: int
) -> bytes:
    """Return the id that `Variants.tensor_ids` gives a stored tensor under another recipe that gives the same one.

    A pair or a mask file keeps its id, as its file's hash is not stored. Nor is the revision, so each is tried.
    """
    slot, _, variant = name.partition(".")
    slot = LATENT if slot == CONDITION and frames == 1 else slot
    revisions = np.arange(LAST_REVISION + 1, dtype=np.uint8)
    with suppress(LookupError, ValueError, OverflowError):
        crop, count = described.crops[int(variant or 0)], len(revisions)
        if slot in REFERENCES:  # its id is that of a still's latent
            shown = described.references[REFERENCES.index(slot)]
            described = described._replace(content=shown.content, bucket=shown.size, resized=shown.resized, fps=0)
            slot, crop = LATENT, shown.crop(crop.flipped)
        kind, files = _KINDS_OF_THE_IMAGE[slot], np.frombuffer(bytes.fromhex(described.content) * count, ID)
        geometry = np.array([[*described.bucket, *described.resized, *crop]] * count, "<i4")
        timing = None
        if described.fps and slot != MASK:
            timing = _timings(frames, np.full(count, int(described.frame_start)), described.fps)
        revision = _pixel_ids(old_recipe + kind, (files, geometry), timing, revisions).tolist().index(old_id)
        return _pixel_ids(recipe + kind, (files, geometry), timing, revisions)[revision].tobytes()
    return old_id


def _pixel_ids(
    salt: bytes, columns: Sequence[np.ndarray], timing: np.ndarray | None, revisions: np.ndarray | None
) -> np.ndarray:
    """Return the ids of tensors, given each one's file, bucket, resized size and crop. This is their one formula.

    A revision changes the ids of files that an earlier release decoded otherwise, so that only those are made again.
    """
    ids = digest_rows(salt, *columns)
    if timing is not None:
        clips = timing["fps"] > 0
        ids[clips] = digest_rows(salt, *(column[clips] for column in (*columns, timing)))
    if revisions is not None and (changed := revisions > 0).any():
        ids[changed] = digest_rows(b"", ids[changed], revisions[changed])
    return ids


def _timings(frames: np.ndarray | int, starts: np.ndarray, fps: np.ndarray | float) -> np.ndarray:
    """Return all that decides which frames these clips have, and how they are decoded."""
    timing = np.empty(len(starts), _TIMING)
    timing["version"], timing["frames"], timing["start"], timing["fps"] = VIDEO_VERSION, frames, starts, fps
    return timing


def unit_interval(ids: np.ndarray, word: int) -> np.ndarray:
    """Return numbers in [0, 1) from one of the four independent words of each id."""
    words = np.ascontiguousarray(ids).view("<u4").reshape(-1, 4)
    return words[:, word] / 2**32
