"""Caches written straight through the store, whose every value can be told from the sample's number."""

from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from latentcache.cache import Cache, Column, Sample, ShardWriter, Snapshot, Subset, history, layout, tables, writing
from latentcache.cache.column import text_id
from latentcache.cache.stored_options import StoredOptions
from latentcache.hashing import digest
from latentcache.normalisation import Normalisation
from latentcache.sizes import Bucket
from latentcache.storage import open_storage

FACTOR, FRAME_FACTOR = 8, 4
NORMALISATION = Normalisation((0.25,), (0.5,))


@dataclass
class Part:
    count: int
    bucket: tuple[int, ...] = (32, 16)
    subset: str = "default"
    repeats: int = 1


def tensor(number, name, bucket, channels=4):
    rng = np.random.default_rng([number, *name.encode()])
    shape = Bucket(*bucket).latent_shape(channels, FACTOR, FRAME_FACTOR)
    if name.startswith("mask"):
        return rng.integers(0, 256, (1, *shape[-2:]), np.uint8)
    return rng.standard_normal(shape, np.float32).astype(np.float16)


def embedding(number):
    """Of a sample's caption; of the empty one for -1."""
    generator, length = torch.Generator().manual_seed(number + 1), 2 + number % 3 if number >= 0 else 1
    return {
        "prompt_embeds": torch.randn(length, 6, generator=generator).bfloat16(),
        "pooled_prompt_embeds": torch.randn(5, generator=generator).half(),
        "prompt_mask": torch.ones(length, dtype=torch.bool),
    }


def feature(number, variant=0):
    return np.random.default_rng([number, variant]).standard_normal(3, np.float32)


def description(number, bucket, variants=1):
    width, height, frames, _ = Bucket(*bucket)
    return {
        "path": f"{number}.png",
        "original_size": [1000 + number, 2000 + number],
        "resized_size": [height + 9, width + 9],
        "target_size": [height, width],
        "crops": [[variant, number % 7, variant % 2] for variant in range(variants)],
        "content": key(number).hex(),
        "metadata": {"score": number / 2} if number % 2 else {},
    } | ({"fps": 16.0, "frame_start": number} if frames > 1 else {})


def key(number):
    return digest(str(number).encode())


def numbers(batch):
    return [int(path.removesuffix(".png") or -1) for path in batch["paths"]]


def real(batches):
    """The numbers of the samples with weight 1, in order."""
    return [n for batch in batches for n, weight in zip(numbers(batch), batch["weights"], strict=True) if weight]


def draft(subsets, channels=4, kinds=("latent",), normalisation=NORMALISATION, variants=1):
    recipe = {"channels": channels, "factor": FACTOR, "logvar": "logvar" in kinds, "dtype": "float16"}
    options = StoredOptions({"masks": "mask" in kinds, "pairs": "pair" in kinds})
    return Snapshot("sdxl", recipe, normalisation, tuple(subsets), options, kinds=tuple(kinds), variants=variants)


def publish(location, header, rows, column_tables=None):
    """Without `column_tables`, the header's columns keep those of the newest snapshot."""
    storage = open_storage(location)
    if generation := history.current_generation(storage):
        header = replace(header, lineage=Cache(storage).snapshot.lineage)
    if column_tables is None:
        column_tables = {column: Cache(storage).column_tables[column] for column in header.columns}
    writing.publish(storage, generation, header, np.array(rows, tables.SHARDS), [], column_tables)
    return Cache(location)


def write_cache(
    location,
    parts,
    *,
    first=0,
    shard_samples=16,
    channels=4,
    kinds=("latent",),
    variants=1,
    text=False,
    features=(),
    normalisation=NORMALISATION,
    caption="caption {}".format,
    describe=description,
    pack=safetensors.numpy.save,
):
    """Publish a snapshot of samples numbered from `first`, part by part."""
    storage = open_storage(location)
    writing.claim(storage)
    names = [f"{kind}.{variant}" if variant else kind for kind in kinds for variant in range(variants)]
    subsets = {
        p.subset: Subset(p.subset, p.subset.split("/")[0], p.repeats, 64, p.subset.endswith("/validation"))
        for p in parts
    }

    def image(number, bucket):
        tensors = pack({name: tensor(number, name, bucket, channels) for name in names})
        ids = bytes(16 * len(names))
        return Sample.build(key(number), key(number), ids, tensors, describe(number, bucket, variants), caption(number))

    def column_shard(column, number):
        if column.kind == "text":
            text = caption(number) if number >= 0 else ""
            tensors, ids = safetensors.torch.save(embedding(number)), text_id(column.recipe_id, text)
        else:
            slots = [f"feature.{variant}" if variant else "feature" for variant in range(variants)]
            text, tensors = "", safetensors.numpy.save({slot: feature(number, n) for n, slot in enumerate(slots)})
            ids = b"".join(digest(f"{column.name} {number} {slot}".encode()) for slot in slots)
        return Sample.build(key(number), key(number), ids, tensors, {}, text)

    def accompany(column, run):
        return _write(storage, column.folder, column.recipe_id, (column_shard(column, number) for number in run))

    header = draft(subsets.values(), channels, kinds, normalisation, variants)
    header = replace(header, frame_factor=FRAME_FACTOR * any(len(part.bucket) > 2 for part in parts))
    columns = [Column(name, "feature", {"function": name}) for name in features]
    if text:
        column = Column("text", "text", {"encoder": "synthetic"}, "caption")
        columns.append(replace(column, empty=accompany(column, [-1])))
    rows, beside = [], {column: [] for column in columns}
    for part in parts:
        for start in range(first, first + part.count, shard_samples):
            run = range(start, min(start + shard_samples, first + part.count))
            folder = layout.bucket_folder(*part.bucket)
            shard = _write(storage, folder, header.recipe_id, (image(n, part.bucket) for n in run))
            rows.append(tables.shard_row(shard, list(subsets).index(part.subset), part.bucket))
            for column in columns:
                beside[column].append(tables.column_shard_row(accompany(column, run), len(run)))
        first += part.count
    return publish(
        location, header, rows, {column: np.array(beside[column], tables.COLUMN_SHARDS) for column in columns}
    )


def _write(storage, folder, recipe, samples):
    writer = ShardWriter(storage, folder, recipe, 0)
    for sample in samples:
        writer.add(sample)
    return writer.close()


def assert_same(ours, theirs):
    """Two runs of batches are equal, bit for bit."""
    for one, other in zip(ours, theirs, strict=True):
        assert one.keys() == other.keys()
        for name, value in one.items():
            assert torch.equal(value, other[name]) if torch.is_tensor(value) else value == other[name], name


def assert_true_latents(batches, channels=4):
    for batch in batches:
        for number, weight, latent in zip(numbers(batch), batch["weights"], batch["latents"], strict=True):
            raw = tensor(max(number, 0), "latent", (latent.shape[2] * FACTOR, latent.shape[1] * FACTOR), channels)
            assert not weight or np.array_equal(latent, (raw.astype(np.float32) - 0.25) * 0.5)
