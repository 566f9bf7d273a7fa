"""The speed and the memory of `merge`, beside copying the same tars with shutil and syncing them.

    PYTHONPATH=. python tools/benchmarks/merge.py [--samples N]

Two caches of 512² SDXL latents (32 kB each) are joined, joined when all their keys clash, and filtered to a half.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.synthetic import Part, write_cache

ROUNDS = 3
# In a process of its own, for its peak memory. ru_maxrss would begin at this one's.
MERGE = """
import re, sys, time
from latentcache.ops.merge import merge
*caches, destination, where = sys.argv[1:]
started = time.perf_counter()
merge(caches, destination, where=where or None, progress=False)
print(time.perf_counter() - started, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def copy_files(caches: list[Path], destination: Path) -> float:
    destination.mkdir()
    started = time.perf_counter()
    for number, tar in enumerate(tar for cache in caches for tar in cache.rglob("*.tar")):
        with open(shutil.copyfile(tar, destination / str(number)), "rb") as file:
            os.fsync(file.fileno())
    seconds = time.perf_counter() - started
    shutil.rmtree(destination)
    return seconds


def merge(caches: list[Path], destination: Path, where: str) -> tuple[float, float]:
    """Seconds, and megabytes at the peak."""
    seconds, kilobytes = subprocess.check_output([sys.executable, "-c", MERGE, *caches, destination, where]).split()
    shutil.rmtree(destination)
    return float(seconds), int(kilobytes) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=30_000, help="in each cache")
    count = parser.parse_args().samples
    with tempfile.TemporaryDirectory() as name:
        a, b, twin, merged = (Path(name) / each for each in ("a", "b", "twin", "merged"))
        for cache, first in ((a, 0), (b, count), (twin, 0)):
            write_cache(cache, [Part(count, (512, 512))], first=first, shard_samples=7000)
        cases = {"join": ([a, b], ""), "all keys clash": ([a, twin], ""), "keep half": ([a, b], "score IS NULL")}
        for title, (caches, where) in cases.items():
            rounds = [(copy_files(caches, merged), *merge(caches, merged, where)) for _ in range(ROUNDS)]
            copying, merging, megabytes = map(median, zip(*rounds, strict=True))
            print(f"{title:15} {merging:6.2f} s, {merging / copying:.2f} of a plain copy's time, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
