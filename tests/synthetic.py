"""Caches written straight through the store, whose every value can be told from the sample's number."""

from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from latentcache.cache import Cache, Sample, ShardWriter, Snapshot, Subset, Text, history, layout, tables
from latentcache.hashing import digest
from latentcache.normalisation import Normalisation
from latentcache.storage import open_storage

FACTOR = 8
NORMALISATION = Normalisation((0.25,), (0.5,))


@dataclass
class Part:
    count: int
    bucket: tuple[int, int] = (32, 16)
    subset: str = "default"
    repeats: int = 1


def tensor(number, name, bucket, channels=4):
    rng = np.random.default_rng([number, *name.encode()])
    size = (bucket[1] // FACTOR, bucket[0] // FACTOR)
    if name.startswith("mask"):
        return rng.integers(0, 256, (1, *size), np.uint8)
    return rng.standard_normal((channels, *size), np.float32).astype(np.float16)


def embedding(number):
    """Of a sample's caption; of the empty one for -1."""
    generator, length = torch.Generator().manual_seed(number + 1), 2 + number % 3 if number >= 0 else 1
    return {
        "prompt_embeds": torch.randn(length, 6, generator=generator).bfloat16(),
        "pooled_prompt_embeds": torch.randn(5, generator=generator).half(),
        "prompt_mask": torch.ones(length, dtype=torch.bool),
    }


def description(number, bucket, variants=1):
    width, height = bucket
    return {
        "path": f"{number}.png",
        "original_size": [1000 + number, 2000 + number],
        "resized_size": [height + 9, width + 9],
        "target_size": [height, width],
        "crops": [[variant, number % 7, variant % 2] for variant in range(variants)],
        "content": key(number).hex(),
        "metadata": {"score": number / 2} if number % 2 else {},
    }


def key(number):
    return digest(str(number).encode())


def numbers(batch):
    return [int(path.removesuffix(".png") or -1) for path in batch["paths"]]


def real(batches):
    """The numbers of the samples with weight 1, in order."""
    return [n for batch in batches for n, weight in zip(numbers(batch), batch["weights"], strict=True) if weight]


def draft(subsets, channels=4, kinds=("latent",), normalisation=NORMALISATION, text=None, variants=1):
    recipe = {"channels": channels, "factor": FACTOR, "logvar": "logvar" in kinds, "dtype": "float16"}
    options = {"masks": "mask" in kinds, "pairs": "pair" in kinds}
    return Snapshot(
        "sdxl", recipe, normalisation, tuple(subsets), options, text=text, kinds=tuple(kinds), variants=variants
    )


def publish(location, header, rows, companions=None):
    storage = open_storage(location)
    if generation := history.current_generation(storage):
        header = replace(header, lineage=Cache(storage).snapshot.lineage)
    history.publish(storage, generation, header, np.array(rows, tables.SHARDS), [], companions)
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
    normalisation=NORMALISATION,
    caption="caption {}".format,
    describe=description,
    pack=safetensors.numpy.save,
):
    """Publish a snapshot of samples numbered from `first`, part by part."""
    storage = open_storage(location)
    history.claim(storage)
    names = [f"{kind}.{variant}" if variant else kind for kind in kinds for variant in range(variants)]
    subsets = {
        p.subset: Subset(p.subset, p.subset.split("/")[0], p.repeats, 64, p.subset.endswith("/validation"))
        for p in parts
    }

    def image(number, bucket):
        tensors = pack({name: tensor(number, name, bucket, channels) for name in names})
        ids = bytes(16 * len(names))
        return Sample.build(key(number), key(number), ids, tensors, describe(number, bucket, variants), caption(number))

    def words(number):
        return Sample.build(key(number), key(number), bytes(16), safetensors.torch.save(embedding(number)), {}, "")

    rows = []
    for part in parts:
        for start in range(first, first + part.count, shard_samples):
            run = range(start, min(start + shard_samples, first + part.count))
            shard = _write(storage, layout.bucket_folder(*part.bucket), (image(n, part.bucket) for n in run))
            companion = _write(storage, layout.TEXT_FOLDER, map(words, run)) if text else None
            rows.append(tables.shard_row(shard, list(subsets).index(part.subset), companion))
        first += part.count
    embedded = Text({"encoder": "synthetic"}, _write(storage, layout.TEXT_FOLDER, [words(-1)])) if text else None
    return publish(location, draft(subsets.values(), channels, kinds, normalisation, embedded, variants), rows)


def _write(storage, folder, samples):
    writer = ShardWriter(storage, folder, bytes(16), 0)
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
