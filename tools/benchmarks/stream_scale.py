"""Time and memory to a first batch, fresh and resumed, on a snapshot of 100 million samples read by 1,024 ranks.

The snapshot's table lists one real shard for each bucket, over and over; the stream takes each row for another shard.
Each figure is the median of three new processes, counted from the moment that torch has been imported.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch  # noqa: F401

import latentcache as lc

SAMPLES, RANKS, BATCH_SIZE, SHARD_SAMPLES = 100_000_000, 1024, 8, 500
BUCKETS = [(width, 65_536 // width // 16 * 16) for width in range(128, 400, 16)]
FURTHER_STEPS = 2000  # enough to fill the read-ahead


def build(folder):
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from tests.synthetic import Part, publish, write_cache

    cache = write_cache(folder, [Part(SHARD_SAMPLES, bucket) for bucket in BUCKETS], shard_samples=SHARD_SAMPLES)
    shares = 1 / np.arange(1, len(BUCKETS) + 1)
    rows = np.random.default_rng(0).choice(len(BUCKETS), SAMPLES // SHARD_SAMPLES, p=shares / shares.sum())
    return publish(folder, cache.snapshot, cache.shards[rows])


def states(cache):
    """The state after several steps of one rank's epoch."""
    stream = lc.LatentStream(cache, BATCH_SIZE, rank=0, world_size=RANKS)
    wanted = {len(stream) // 2, len(stream) - 1}
    return [None, *(stream.state_dict() for _ in stream if stream.step in wanted)]


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def measure(folder, state):
    started, memory, files = time.perf_counter(), megabytes("VmRSS"), len(os.listdir("/proc/self/fd"))
    stream = lc.LatentStream(folder, BATCH_SIZE, rank=RANKS - 1, world_size=RANKS, snapshot=2)
    if state:
        stream.load_state_dict(state)
    batches = iter(stream)
    next(batches)
    seconds, first = time.perf_counter() - started, megabytes("VmHWM") - memory
    opened = [len(os.listdir("/proc/self/fd")) - files for _ in zip(range(FURTHER_STEPS), batches, strict=False)]
    print(json.dumps([seconds, first, megabytes("VmHWM") - memory, max(opened, default=0)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    if child := parser.parse_args().measure:
        return measure(child[0], json.loads(child[1]))
    with tempfile.TemporaryDirectory() as folder:
        cache = build(folder)
        print(f"{len(cache):,} samples in {len(cache.shards):,} shards, {RANKS:,} ranks (targets: 3 s, 300 MB)")
        print("from step  first batch      peak  later peak  open files")
        for state in states(cache):
            command = [sys.executable, __file__, "--measure", folder, json.dumps(state)]
            seconds, first, later, files = np.median(
                [json.loads(subprocess.check_output(command)) for _ in range(3)], 0
            )
            print(f"{state['step'] if state else 0:9,}{seconds:8.2f} s{first:9.0f} MB{later:9.0f} MB{files:12.0f}")
    return None


if __name__ == "__main__":
    main()
