"""What a field costs: the bytes of a recaptioning, and `add_table` against Lance's `merge` of the same table.

    python tools/benchmarks/table.py [--samples 1000000] [--rounds 3]

It needs `pip install pylance`. Neither side reads an image or a latent, so both hold the same small columns alone.
Each round runs in a new process, and its time runs from the parquet file on disk to the published version.
"""

import argparse
import json
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latentcache.cache import Cache, Sample, Shard, ShardWriter, Snapshot, Subset, layout, tables, writing
from latentcache.cache.fields.writing import ShardRows, carry_fields
from latentcache.normalisation import Normalisation
from latentcache.ops.table.add_table import add_table
from latentcache.phrases import byte_size, table
from latentcache.storage import open_storage

SHARD_SAMPLES = 2000
LATENT_BYTES = 4 * 128 * 128 * 2  # SDXL's at 1024², the smallest of the families' at that size
RNG = np.random.default_rng(0)
WORDS = np.array(["".join(RNG.choice(list("etaoinshrdlcumwfgypb"), RNG.integers(2, 9))) for _ in range(20_000)], object)


def captions(count, words):
    """Made-up words with the frequencies of Zipf's law."""
    weights = 1 / np.arange(1, len(WORDS) + 1)
    parts = (min(50_000, count - start) for start in range(0, count, 50_000))
    return [" ".join(row) for part in parts for row in RNG.choice(WORDS, (part, words), p=weights / weights.sum())]


def path_of(number):
    return f"{number // 10_000:05}.tar/{number:09}.jpg"


def write_cache(folder, count, with_latents):
    storage, rows, described = open_storage(folder), [], []
    writing.claim(storage)
    for start in range(0, count, SHARD_SAMPLES):
        size = min(SHARD_SAMPLES, count - start)
        keys, ids = np.frombuffer(RNG.bytes(32 * size), "V16").reshape(2, -1)
        paths = list(map(path_of, range(start, start + size)))
        described.append(ShardRows(keys, ids, paths, captions(size, 10), [{}] * size))
        place = layout.bucket_folder(1024, 1024)
        shard = Shard(place, layout.unique_name(0), size, 1, size * LATENT_BYTES, bytes(16))
        if with_latents:
            writer = ShardWriter(storage, place, bytes(16), 0)
            for key in keys.tolist():
                writer.add(Sample.build(key, key, bytes(16), bytes(LATENT_BYTES), {}, ""))
            shard = writer.close()
        rows.append(tables.shard_row(shard, 0, (1024, 1024)))
    subsets, shards = (Subset("default", "default", 1, 1024, source="tars"),), np.array(rows, tables.SHARDS)
    pending = Snapshot("sdxl", {}, Normalisation((0.0,), (1.0,)), subsets, kinds=("latent",), variants=1)
    file = carry_fields(storage, 0, pending, shards, [], described.__getitem__).file
    writing.publish(storage, 0, replace(pending, fields=file), shards, [], {})


def write_table(file, count, kind):
    columns = {"path": list(map(path_of, RNG.permutation(count).tolist()))}
    if kind == "scores":
        columns |= {"aesthetic": RNG.normal(5, 1, count), "watermark": RNG.random(count)}
    else:
        columns["recaption"] = captions(count, {"captions": 30, "long captions": 120}[kind])
    pq.write_table(pa.table(columns), file)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def recaptioning(work):
    write_cache(work / "whole", 1000, with_latents=True)
    write_table(work / "long.parquet", 1000, "long captions")
    before = size_of(work / "whole")
    add_table(work / "whole", work / "long.parquet")
    written = size_of(work / "whole") - before
    print(f"Recaptioning 1,000 latents of 1024² with 120 words each: {byte_size(written)}, {written / before:.2%}\n")


def join(tool, folder, file):
    """Runs in a process of its own."""
    pa.array([0])  # which imports pandas where it is installed, on either side
    if tool == "lance":
        import lance

        started = time.perf_counter()
        lance.dataset(folder).merge(pq.read_table(file), "path")
    else:
        started = time.perf_counter()
        assert not add_table(folder, file).unmatched_samples
    seconds, status = time.perf_counter() - started, Path("/proc/self/status")
    # On Linux, getrusage also counts what the parent held.
    lines = status.read_text().splitlines() if status.exists() else []
    peaks = [int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")]
    print(json.dumps([seconds, *(peaks or [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss])]))


def measure(tool, work, file):
    shutil.copytree(work / tool, work / "copy")
    answer = subprocess.run(
        [sys.executable, __file__, "--join", tool, work / "copy", file], stdout=subprocess.PIPE, check=True
    )
    shutil.rmtree(work / "copy")
    return json.loads(answer.stdout)


def joins(work, count, rounds):
    import lance

    write_cache(work / "latentcache", count, with_latents=False)
    lance.write_dataset(Cache(work / "latentcache").table(), work / "lance")
    for kind in ("scores", "captions"):
        write_table(work / "table.parquet", count, kind)
        runs = [
            [measure(tool, work, work / "table.parquet") for tool in ("latentcache", "lance")] for _ in range(rounds)
        ]
        (ours, memory), (theirs, their_memory) = (map(statistics.median, zip(*each)) for each in zip(*runs))  # noqa: B905
        ratio = f"{ours / theirs:.2f}×"
        yield f"{count:,}", kind, f"{ours:.2f} s", f"{theirs:.2f} s", ratio, *map(byte_size, (memory, their_memory))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--join", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.join:
        return join(*arguments.join)
    rows = [("Samples", "Table", "add_table", "Lance", "Ratio", "Memory", "Lance's")]
    with tempfile.TemporaryDirectory() as folder:
        recaptioning(Path(folder))
        for count in (arguments.samples // 10, arguments.samples):
            rows += joins(Path(folder, str(count)), count, arguments.rounds)
    return print("\n".join(table(rows, "><>>>>>")))


if __name__ == "__main__":
    main()
