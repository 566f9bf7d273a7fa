"""Time and memory to open a simulated billion samples with text, to take its first batch, and to append one tar.

One tar is encoded for real. The shard table, the manifest of fields and the partitions are then blown up to full size,
as real files. The shards and pages that they list are aliases, which the measured process resolves to the real ones.
So the figures leave out the time to list the shard folders, which an append does.
Each figure is that of a new process, counted from the moment that torch has been imported.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch  # noqa: F401

import latentcache as lc
from latentcache.cache import writing
from latentcache.cache.fields import manifest
from latentcache.cache.partitions import InputCounts, Partition, write_partitions
from latentcache.storage import LocalStorage

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.pipeline.embeddings import Encoder
from tests.tars import write_tar

SHARD_SAMPLES, PAGE_SHARDS, TAR_SAMPLES, PARTITION_SHARDS = 500, 128, 10_000, 400
OPTIONS = {"model": "builtin", "resolution": 64, "step": 16, "progress": False}
ALIAS = "fffffff0"  # an alias has this in place of its generation


def aliases(name, count):
    """Names that end as the real one does, since that seeds its index's checksums."""
    names = np.tile(np.frombuffer(name.tobytes(), ">u4"), (count, 1))
    names[:, 0], names[:, 1] = int(ALIAS, 16), np.arange(count)
    return names.view("V16").ravel()


def build(folder, samples, added):
    cache = f"{folder}/cache"
    lc.encode(write_tar(Path(folder, "tars/first.tar"), range(0, 2 * SHARD_SAMPLES, 2)), cache, append=True, **OPTIONS)
    lc.add_text(cache, "t5", Encoder(Path(folder, "t5")).folder, progress=False)
    if added:
        paths = lc.open(cache).table(["path"])["path"]
        lc.add_table(cache, pa.table({"path": paths, "score": np.arange(len(paths))}))
    real, count = lc.open(cache), samples // SHARD_SAMPLES
    tables = [np.repeat(table, count) for table in (real.shards, *real.column_tables.values())]
    for table in tables:
        table["name"] = aliases(table["name"][0], count)
    shards, [page] = tables[0], real.fields.pages
    runs = (list(range(start, min(start + PAGE_SHARDS, count))) for start in range(0, count, PAGE_SHARDS))
    pages = [replace(page, shards=run, rows=len(run) * SHARD_SAMPLES) for run in runs]
    source = real.snapshot.options.source_names[0]["key_label"]
    tars = PARTITION_SHARDS * SHARD_SAMPLES // TAR_SAMPLES
    partitions = [
        Partition(
            [(source, f"{start}-{number}.tar", "0" * 32) for number in range(tars)],
            shards["name"][start : start + PARTITION_SHARDS].tobytes().hex(),
            InputCounts(),
        )
        for start in range(0, count, PARTITION_SHARDS)
    ]
    storage, number = real.storage, real.snapshot.number
    header = replace(
        real.snapshot,
        fields=manifest.write_manifest(storage, number, manifest.Manifest(pages, []), shards),
        partitions=write_partitions(storage, number, partitions),
    )
    writing.publish(storage, number, header, shards, [], dict(zip(real.column_tables, tables[1:], strict=True)))
    write_tar(Path(folder, "tars/new.tar"), range(5000, 5100))
    return count


def resolve_aliases(cache):
    real = {path.stem[16:]: path.stem for path in Path(cache).rglob("*.idx")}
    url = LocalStorage.url
    LocalStorage.url = lambda self, name: url(self, re.sub(rf"{ALIAS}\w{{8}}(\w{{16}})", lambda m: real[m[1]], name))


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def measure(folder, work):
    cache = f"{folder}/cache"
    resolve_aliases(cache)
    if work == "append":  # which loads the text encoder
        from transformers import T5EncoderModel  # noqa: F401
    started, cpu, memory = time.perf_counter(), time.process_time(), megabytes("VmRSS")
    if work == "open":
        len(lc.open(cache))
    elif work == "first batch":
        assert "prompt_embeds" in next(iter(lc.LatentStream(cache, 8, text="t5", rank=1023, world_size=1024)))
    else:
        assert lc.encode(f"{folder}/tars/new.tar", cache, append=True, **OPTIONS).encoded == 100
    peak = megabytes("VmHWM")
    print(json.dumps([time.perf_counter() - started, time.process_time() - cpu, peak - memory, peak]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000_000)
    parser.add_argument("--added", action="store_true", help="give the cache an added field")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(*arguments.measure)
        return
    with tempfile.TemporaryDirectory() as folder:
        count = build(folder, arguments.samples, arguments.added)
        print(f"{arguments.samples:,} samples in {count:,} shards (targets: 10 s, 2,000 MB)")
        print(f"{'':12}     wall      CPU    growth      peak")
        for work in ("open", "first batch", "append"):
            output = subprocess.check_output([sys.executable, __file__, "--measure", folder, work])
            wall, cpu, growth, peak = json.loads(output)
            print(f"{work:12}{wall:7.1f} s{cpu:7.1f} s{growth:7.0f} MB{peak:7.0f} MB", flush=True)


if __name__ == "__main__":
    main()
