"""Time and memory to a first batch on 1,024 ranks: of 100 million samples, and of 10 million under a filter.

The snapshot's table lists one real shard for each bucket, over and over; the stream takes each row for another shard.
The filtered cache's fields are real files, with other values for every sample.
Each figure is the median of three new processes, counted from the moment that torch has been imported.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch  # noqa: F401

import latentcache as lc

SAMPLES, RANKS, BATCH_SIZE, SHARD_SAMPLES = 100_000_000, 1024, 8, 500
BUCKETS = [(width, 65_536 // width // 16 * 16) for width in range(128, 400, 16)]
FURTHER_STEPS = 2000  # enough to fill the read-ahead
MODES = {"one bucket": {}, "own bucket": {"same_bucket": False}, "packs": {"pack": True, "token_budget": 2048}}
FILTERS = {
    "two added fields": "aesthetic > 5.5 AND watermark < 0.2",
    "the source's metadata": "similarity > 0.9",
    "a word in the caption": "caption LIKE '%dog%'",
}
WORDS = ["a", "the", "photo", "of", "dog", "cat", "house", "tree", "red", "blue", "small", "on", "in", "street"]


def repeated_shards(folder, samples):
    """A cache with a shard for each bucket, and a table that lists them over and over."""
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from tests.synthetic import Part, write_cache

    cache = write_cache(folder, [Part(SHARD_SAMPLES, bucket) for bucket in BUCKETS], shard_samples=SHARD_SAMPLES)
    shares = 1 / np.arange(1, len(BUCKETS) + 1)
    rows = np.random.default_rng(0).choice(len(BUCKETS), samples // SHARD_SAMPLES, p=shares / shares.sum())
    return cache, cache.shards[rows]


def build_plain(folder):
    cache, shards = repeated_shards(folder, SAMPLES)
    from tests.synthetic import publish

    return publish(folder, cache.snapshot, shards)


def build_with_fields(folder, samples):
    import pyarrow as pa

    from latentcache.cache import tables
    from latentcache.cache.fields import editing, manifest, parquet, store, writing

    cache, shards = repeated_shards(folder, samples)
    from tests.synthetic import publish

    for position, row in enumerate(shards):  # fields tell shards apart by name, whose end seeds the index's checksums
        real = tables.shard_of(row)
        row["name"] = bytes.fromhex(f"{real.name[:8]}{position:08x}{real.name[16:]}")
        linked = tables.shard_of(row)
        os.link(Path(folder, real.tar), Path(folder, linked.tar))
        os.link(Path(folder, real.index), Path(folder, linked.index))
    rng = np.random.default_rng(0)
    phrases = [" ".join(words) for words in rng.choice(WORDS, (10_000, 4)).tolist()]

    def rows(position):
        keys, ids = np.frombuffer(rng.bytes(32 * SHARD_SAMPLES), "V16").reshape(2, -1)
        pairs = rng.integers(len(phrases), size=(SHARD_SAMPLES, 2)).tolist()
        paths = [f"{position}/{row}.jpg" for row in range(SHARD_SAMPLES)]
        metadata = [{"similarity": value} for value in rng.random(SHARD_SAMPLES).tolist()]
        return writing.ShardRows(keys, ids, paths, [f"{phrases[a]} {phrases[b]}" for a, b in pairs], metadata)

    def scores(number):
        count = fields.pages[number].rows
        table = pa.table({"aesthetic": rng.normal(5.5, 1, count), "watermark": rng.random(count)})
        return {name: parquet.AddedValues(table[name], np.full(count, manifest.BY_PATH)) for name in table.column_names}

    followed = writing.carry_fields(cache.storage, 1, cache.snapshot, shards, [], rows)
    fields = store.Fields(cache.storage, replace(cache.snapshot, fields=followed.file), shards)
    scored = editing.with_fields(fields, 1, pa.schema({"aesthetic": pa.float64(), "watermark": pa.float64()}), scores)
    return publish(folder, replace(cache.snapshot, fields=scored), shards)


def states(cache, **options):
    """The state before one rank's epoch, and in its middle."""
    stream = lc.LatentStream(cache, BATCH_SIZE, rank=0, world_size=RANKS, **options)
    middle = len(stream) // 2
    return [None, next(stream.state_dict() for _ in stream if stream.step == middle)]


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def measure(folder, state=None, **options):
    started, memory, files = time.perf_counter(), megabytes("VmRSS"), len(os.listdir("/proc/self/fd"))
    stream = lc.LatentStream(folder, BATCH_SIZE, rank=RANKS - 1, world_size=RANKS, snapshot=2, **options)
    if state:
        stream.load_state_dict(state)
    batches = iter(stream)
    next(batches)
    seconds, first = time.perf_counter() - started, megabytes("VmHWM") - memory
    opened = [len(os.listdir("/proc/self/fd")) - files for _ in zip(range(FURTHER_STEPS), batches, strict=False)]
    print(json.dumps([seconds, first, megabytes("VmHWM") - memory, max(opened, default=0)]))


def show(label, **arguments):
    command = [sys.executable, __file__, "--measure", json.dumps(arguments)]
    seconds, first, later, files = np.median([json.loads(subprocess.check_output(command)) for _ in range(3)], 0)
    print(f"{label:24}{seconds:9.2f} s{first:7.0f} MB{later:9.0f} MB{files:12.0f}", flush=True)


def show_heading(cache, targets):
    print(f"{len(cache):,} samples in {len(cache.shards):,} shards, {RANKS:,} ranks (targets: {targets})")
    print(f"{'':24}first batch      peak  later peak  open files")


def plain(folder):
    cache = build_plain(folder)
    show_heading(cache, "3 s, 300 MB")
    for mode, options in MODES.items():
        for state in states(cache, **options):
            show(f"{mode}, step {state['step'] if state else 0:,}", folder=folder, state=state, **options)


def filtered(folder, samples):
    cache = build_with_fields(folder, samples)
    show_heading(cache, "3 s, 400 MB at 10 million")
    for label, where in FILTERS.items():
        show(label, folder=folder, where=where)
    selection = f"{folder}.selection"
    lc.LatentStream(cache, where=FILTERS["two added fields"]).save_selection(selection)
    show("a stored selection", folder=folder, selection=selection)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["plain", "filtered"])
    parser.add_argument("--filtered-samples", type=int, default=10_000_000)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(**json.loads(arguments.measure))
        return
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "filtered":
            plain(f"{folder}/plain")
        if arguments.only != "plain":
            filtered(f"{folder}/filtered", arguments.filtered_samples)


if __name__ == "__main__":
    main()
