"""Time to move a state in mid-epoch to a new snapshot of 10 million samples, as one rank does for the job.

The shard tables and the fields, with a key for every sample, are real. A move reads no shard, so none is written.
"""

import argparse
import json
import logging
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

import latentcache as lc
from latentcache.cache.fields import writing

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.synthetic import Part, publish, write_cache

RANKS, BATCH_SIZE, SHARD_SAMPLES = 64, 32, 2000
BUCKETS = [(width, 65_536 // width // 16 * 16) for width in range(128, 400, 16)]
REFRESHES = 20
WHERE = "id < 'c'"  # three quarters


class Builder:
    """Publishes snapshots whose shards have these keys."""

    def __init__(self, folder):
        self.folder, self.rng, self.keys = folder, np.random.default_rng(0), {}
        self.templates = write_cache(folder, [Part(1, bucket) for bucket in BUCKETS])
        self.cache = None

    def shard(self, bucket, keys):
        row = self.templates.shards[bucket : bucket + 1].copy()
        row["name"], row["hash"] = bytes(4) + self.rng.bytes(12), self.rng.bytes(16)
        row["count"], row["size"] = len(keys), len(keys) << 17
        self.keys[row["name"].tobytes()] = bucket, keys
        return row

    def new_shards(self, samples):
        shares = 1 / np.arange(1, len(BUCKETS) + 1)
        buckets = self.rng.choice(len(BUCKETS), max(samples // SHARD_SAMPLES, 1), p=shares / shares.sum())
        keys = np.frombuffer(self.rng.bytes(16 * SHARD_SAMPLES * len(buckets)), "V16").reshape(len(buckets), -1)
        return np.concatenate(list(map(self.shard, buckets, keys)))

    def without_one_each(self, shards):
        held = (self.keys[name] for name in shards["name"].tolist())
        return np.concatenate(
            [self.shard(bucket, np.delete(keys, self.rng.integers(len(keys)))) for bucket, keys in held]
        )

    def publish(self, shards):
        def rows(position):
            _, keys = self.keys[shards["name"][position].tobytes()]
            return writing.ShardRows(keys, keys, [""] * len(keys), [""] * len(keys), [{}] * len(keys))

        header, earlier = self.templates.snapshot, [self.cache.fields] if self.cache else []
        fields = writing.carry_fields(self.templates.storage, 1, header, shards, earlier, rows).file
        self.cache = publish(self.folder, replace(header, fields=fields), shards)
        return self.cache


def stream_of(cache, **options):
    return lc.LatentStream(cache, BATCH_SIZE, rank=0, world_size=RANKS, new_snapshot="now", **options)


def skip(stream, steps):
    """Take steps without reading their batches."""
    stream._position = next(islice(stream._current_schedule().steps(stream._position, 0), steps - 1, None)).after


@contextmanager
def timed(label, stream, shown=True):
    started, cpu = time.perf_counter(), time.process_time()
    yield
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    if shown:
        print(f"{label:52}{seconds:7.1f} s{cpu:7.1f} s{len(json.dumps(stream.state_dict())):9,} B", flush=True)


def show(label, old, new, share=0.5, **options):
    saved, stream = stream_of(old, **options), stream_of(new, **options)
    skip(saved, int(len(saved) * share))
    with timed(label, stream):
        stream.load_state_dict(saved.state_dict())


def show_many(builder, first):
    """Time one refresh after many, and loading the state that they leave."""
    stream, shards = stream_of(first), first.shards
    for _ in range(REFRESHES):
        skip(stream, len(stream) // (2 * REFRESHES))
        shards = np.append(shards, builder.new_shards(SHARD_SAMPLES))
        cache = builder.publish(shards)
        with timed(
            f"{REFRESHES} appends: the last refresh", stream, shown=len(shards) == len(first.shards) + REFRESHES
        ):
            stream.refresh()
    resumed = stream_of(cache)
    with timed(f"{REFRESHES} appends: loading their state", resumed):
        resumed.load_state_dict(stream.state_dict())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000_000)
    samples = parser.parse_args().samples
    logging.disable()  # each move but the last is to an older snapshot than the newest
    with tempfile.TemporaryDirectory() as folder:
        builder = Builder(folder)
        first = builder.publish(builder.new_shards(samples))
        grown = builder.publish(np.append(first.shards, builder.new_shards(samples // 100)))
        tenth = len(first.shards) // 10
        cut = builder.publish(np.append(builder.without_one_each(first.shards[:tenth]), first.shards[tenth:]))
        rewritten = builder.publish(builder.without_one_each(first.shards))
        print(f"{len(first):,} samples in {len(first.shards):,} shards (target: 10 s)")
        print(f"{'Halfway, after':52}{'wall':>9}{'CPU':>9}{'state':>11}")
        show("an append of 1%", first, grown)
        show("the same, 95% into the epoch", first, grown, 0.95)
        show("a takedown from every tenth shard", first, cut)
        show("the same under a filter", first, cut, where=WHERE)
        show("a takedown from every shard", first, rewritten)
        show_many(builder, first)


if __name__ == "__main__":
    main()
