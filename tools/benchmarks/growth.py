"""How `encode` copes with a growing dataset of tars, with the builtin model on tiny images, in whole commands.

Targets, at 3 million samples: the driver's peak memory is at most 1.2 times that at a tenth of them, and under 1 GB;
appending 10,000 takes at most 1.5 times as long as appending them to a hundredth; a run with nothing to do takes
under 2 s; and a run on 100,000 spends at most 3% of its time before the first latent.

With fewer --samples the driver's windows shrink in proportion, so that there are as many, except for that run.
"""

import argparse
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

FULL_SIZE = 3_000_000
SIZES = [(32, 32), (48, 32), (32, 48), (40, 30), (64, 32)]
FLAGS = ["--model", "builtin", "--resolution", "32", "--step", "16", "--device", "cpu", "--json"]
# Runs the command line. It notes when the imports are done and when the first latent is written, in CPU seconds too.
PROGRAM = """
import atexit, json, os, resource, sys, time
from latentcache.cache import ShardWriter
from latentcache.cli import app
from latentcache.pipeline import windows
for name in ("SMALL_BYTES", "SMALL_ROWS", "FIRST_ROWS", "MOST_ROWS"):
    setattr(windows, name, int(getattr(windows, name) * float(os.environ.get("WINDOW_SCALE", 1))))
marks, add = {}, ShardWriter.add
if "--executor" in sys.argv:
    import torch, latentcache.pipeline.encode
    def first_add(*arguments):
        marks["latent"], ShardWriter.add = time.process_time(), add
        return add(*arguments)
    ShardWriter.add, marks["imported"] = first_add, time.process_time()
def report():
    marks.update(end=time.process_time(), megabytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    print(json.dumps(marks), file=sys.stderr)
atexit.register(report)
app()
"""


class Run(NamedTuple):
    cpu_seconds: float  # of the driver and its workers
    seconds: float
    megabytes: float  # the driver's peak
    before_first_latent: float  # its share of the CPU time after the imports; only for --executor inline
    encoded: int


def write_tars(folder: Path, count: int, per_tar: int) -> list[str]:
    """Write captioned JPEGs unless they are there, and return the tars' names. A number makes each file its own."""
    pictures = []
    for seed in range(100):
        coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize(SIZES[seed % len(SIZES)]).save(buffer := io.BytesIO(), "JPEG")
        pictures.append(buffer.getvalue())
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"{number:05}.tar" for number in range(count // per_tar)]
    for position, name in enumerate(names):
        if (folder / name).exists():
            continue
        with tarfile.open(folder / "unfinished", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number in range(position * per_tar, (position + 1) * per_tar):
                caption = f"picture number {number}, made for a benchmark".encode()
                for ending, data in (("jpg", pictures[number % 100] + b"%d" % number), ("txt", caption)):
                    (member := tarfile.TarInfo(f"{number:09}.{ending}")).size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        (folder / "unfinished").rename(folder / name)
    time.sleep(2.1)  # a file that has only just changed has no fingerprint
    return names


def encode(source: str, cache: Path, *flags: str) -> Run:
    before, started = os.times(), time.perf_counter()
    command = [sys.executable, "-c", PROGRAM, "encode", source, str(cache), *FLAGS, *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, after, marks = time.perf_counter() - started, os.times(), json.loads(done.stderr.splitlines()[-1])
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    share = (marks["latent"] - marks["imported"]) / (marks["end"] - marks["imported"]) if "latent" in marks else 0
    return Run(cpu, seconds, marks["megabytes"], share, json.loads(done.stdout)["encoded"])


def show(what: str, run: Run, remark: str = "") -> None:
    figures = f"{run.seconds:8.1f} s{run.cpu_seconds:8.1f} s of CPU{run.megabytes:6.0f} MB{run.encoded:11,} encoded"
    print(f"{what:<34}{figures}  {remark}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=FULL_SIZE, help="in the largest cache")
    parser.add_argument("--first-latent", type=int, default=100_000, help="the samples of that run; 0 leaves it out")
    parser.add_argument("--per-tar", type=int, default=1000)
    parser.add_argument("--files", type=Path, help="a folder in which the tars are made once, and kept")
    arguments = parser.parse_args()
    most, per_tar, more = arguments.samples, arguments.per_tar, max(arguments.samples // 300, arguments.per_tar)
    with tempfile.TemporaryDirectory() as scratch:
        folder, cache = arguments.files or Path(scratch, "tars"), Path(scratch, "cache")
        names = write_tars(folder, max(most + 3 * more, arguments.first_latent), per_tar)

        def tars(count: int, first: int = 0) -> str:
            return f"{folder}/{{{names[first // per_tar][:5]}..{names[(first + count) // per_tar - 1][:5]}}}.tar"

        def first_run(count: int, *flags: str) -> Run:
            shutil.rmtree(cache, ignore_errors=True)
            return encode(tars(count), cache, *flags)

        def append() -> Run:
            return statistics.median_low(encode(tars(more, most + n * more), cache, "--append") for n in range(3))

        if count := arguments.first_latent:
            run = first_run(count, "--executor", "inline")
            show(f"{count:,}, in one process", run, f"{run.before_first_latent:.1%} before the first latent")
        os.environ["WINDOW_SCALE"] = str(most / FULL_SIZE)
        first_run(most // 100)
        show(f"{more:,} more on {most // 100:,}", to_few := append())
        show(f"{most // 10:,}", tenth := first_run(most // 10))
        show(f"{most:,}", whole := first_run(most), f"{whole.megabytes / tenth.megabytes:.2f}× the memory")
        show(f"{most:,}, nothing to do", statistics.median_low(encode(tars(most), cache) for _ in range(3)))
        show(f"{more:,} more on {most:,}", run := append(), f"{run.cpu_seconds / to_few.cpu_seconds:.2f}× the CPU")


if __name__ == "__main__":
    main()
