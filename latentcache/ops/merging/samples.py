"""A stored sample under another key or another recipe, or with other JSON."""

import struct
from contextlib import suppress
from dataclasses import replace

import numpy as np
from safetensors.numpy import save

from latentcache.cache import Sample
from latentcache.cache.sample import CONDITION, LATENT, Description
from latentcache.cache.tensors import join_slots
from latentcache.hashing import ID, digest, digest_json
from latentcache.ops.merging.agreement import LOGVAR_KINDS
from latentcache.ops.merging.inputs import JsonEdit
from latentcache.pipeline.variants import LAST_REVISION, revised, timings

_OWN_IDS = ("id", "tensor_ids", "checksum")
_KINDS_OF_THE_IMAGE = {"latent": b"mean", "logvar": b"logvar", "mask": b"alpha", CONDITION: b"condition"}


def as_latent(sample: Sample, key: bytes, old_recipe: bytes, recipe: bytes, means_only: bool, frames: int) -> Sample:
    if key == sample.key and old_recipe == recipe:
        return sample
    tensors, tensor_ids = sample.tensors, sample.tensor_ids
    if old_recipe != recipe:
        arrays, described = sample.arrays(), sample.described()
        if len(arrays) != sample.tensor_count:
            raise sample.invalid("tensors")
        ids = dict(zip(sorted(arrays), _split(tensor_ids), strict=True))
        kept = [name for name in ids if not (means_only and name.partition(".")[0] in LOGVAR_KINDS)]
        tensors = save({name: arrays[name] for name in kept})
        tensor_ids = b"".join(_id_under(recipe, old_recipe, ids[name], name, described, frames) for name in kept)
    sample_id = digest(key + tensor_ids + sample.id)
    return replace(Sample.build(key, sample_id, tensor_ids, tensors, _without_ids(sample), ""), caption=sample.caption)


def with_json(sample: Sample, edit: JsonEdit) -> Sample:
    """Edit a sample's JSON. Its new id depends on nothing that the edit took out."""
    sample.described()  # refuses JSON of another shape than the edit expects
    description = edit.apply(_without_ids(sample))
    sample_id = digest(sample.key + sample.tensor_ids + digest_json(description) + sample.caption)
    edited = Sample.build(sample.key, sample_id, sample.tensor_ids, sample.tensors, description, "")
    return replace(edited, caption=sample.caption)


def as_column_row(sample: Sample, key: bytes, slots: int, text_recipe: bytes | None) -> Sample:
    """With this many slots. `text_recipe` is given if its one text is to get the id that it has under that."""
    tensor_ids = sample.tensor_ids
    if text_recipe and any(tensor_ids):
        tensor_ids = digest(text_recipe + digest(sample.caption))
    tensor_ids = tensor_ids.ljust(slots * ID.itemsize, b"\0")
    if (key, tensor_ids) == (sample.key, sample.tensor_ids):
        return sample
    sample_id = digest(key + tensor_ids) if any(sample.id) else sample.id
    return replace(Sample.build(key, sample_id, tensor_ids, sample.tensors, {}, ""), caption=sample.caption)


def without_value(key: bytes, slots: int) -> Sample:
    return Sample.build(key, bytes(ID.itemsize), bytes(slots * ID.itemsize), join_slots([None] * slots), {}, "")


def _id_under(recipe: bytes, old_recipe: bytes, old_id: bytes, name: str, described: Description, frames: int) -> bytes:
    """The id that `encode` would look for. A pair or a mask file keeps its own, as its file's hash is not stored."""
    kind, _, variant = name.partition(".")
    kind = LATENT if kind == CONDITION and frames == 1 else kind
    with suppress(LookupError, ValueError, OverflowError):
        geometry = struct.pack("<7i", *described.bucket, *described.resized, *described.crops[int(variant or 0)])
        if described.fps:
            geometry += timings(frames, np.array([int(described.frame_start)]), described.fps).tobytes()
        made_of = _KINDS_OF_THE_IMAGE[kind] + bytes.fromhex(described.content) + geometry
        for revision in np.arange(LAST_REVISION + 1, dtype=np.uint8):
            ids = np.array([digest(old_recipe + made_of), digest(recipe + made_of)], ID)
            old, new = revised(ids, np.full(2, revision)).tolist()
            if old == old_id:
                return new
    return old_id


def _without_ids(sample: Sample) -> dict[str, object]:
    return {name: value for name, value in sample.description().items() if name not in _OWN_IDS}


def _split(ids: bytes) -> list[bytes]:
    return [ids[start : start + ID.itemsize] for start in range(0, len(ids), ID.itemsize)]
