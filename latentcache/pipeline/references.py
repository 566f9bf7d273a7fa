"""The references of many samples: the size at which each is stored, and what identifies its pixels."""

from functools import partial

import numpy as np

from latentcache.cache.sample import Reference
from latentcache.hashing import ID, NO_ID, digest_json, digest_rows
from latentcache.media.images import PREPROCESSING_VERSION
from latentcache.models.families import Family
from latentcache.models.families.references import ReferenceRule, shrunk
from latentcache.options import Options
from latentcache.pipeline.catalogue import REFERENCE
from latentcache.sizes import Size, references_name

PLACED = np.dtype([*REFERENCE.descr, ("resized", "<i4", 2), ("size", "<i4", 2), ("id", "V16")])


def reference_rule(family: Family) -> ReferenceRule:
    """Return a family's own rule, or else FLUX.2's in the family's multiple."""
    return family.references or ReferenceRule(partial(shrunk, multiple=family.multiple))


def place_references(found: np.ndarray, resolutions: np.ndarray, options: Options) -> np.ndarray:
    """Size the result of `Catalogue.references` by the family's rule, given a resolution for each row."""
    placed = np.zeros(found.shape, PLACED)
    for name in REFERENCE.names or ():
        placed[name] = found[name]
    exists = found["content"] != NO_ID
    if exists.any():
        shown = placed[exists]
        cases = np.column_stack([shown["original"], resolutions[np.nonzero(exists)[0]]])
        cases, case_of = np.unique(cases, axis=0, return_inverse=True)
        sizes = [reference_rule(options.family).fit(*case) for case in cases.tolist()]
        shown["resized"], shown["size"] = np.array(sizes)[case_of.ravel()].swapaxes(0, 1)
        salt = digest_json([PREPROCESSING_VERSION, options.background])
        shown["id"] = digest_rows(salt, *(shown[name] for name in ("content", "revision", "resized", "size")))
        placed[exists] = shown
    return placed


def number_shapes(placed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the different lists of sizes, named as in a shard table, and the number of each sample's."""
    if not placed.size:
        return np.array([b""]), np.zeros(len(placed), np.uint32)
    shapes, numbers = np.unique(placed["size"], axis=0, return_inverse=True)
    names = [references_name(tuple(Size(*size) for size in sizes if any(size))) for sizes in shapes.tolist()]
    return np.array(names, bytes), numbers.ravel()


def described(placed: np.ndarray) -> tuple[Reference, ...]:
    """Return one sample's references as its JSON has them."""
    return tuple(
        Reference(content.hex(), Size(*original.tolist()), Size(*resized.tolist()), Size(*size.tolist()), pixels.hex())
        for content, original, _, resized, size, pixels in placed[placed["content"] != NO_ID].tolist()
    )


def joined_ids(ids: np.ndarray, more: np.ndarray) -> np.ndarray:
    """Hash each id with its row of `more`, up to the first zero. So an id does not depend on the longest row."""
    ids = ids.astype(ID)
    for column in more.T:
        has_one = column != NO_ID
        ids[has_one] = digest_rows(b"", ids[has_one], column[has_one])
    return ids
