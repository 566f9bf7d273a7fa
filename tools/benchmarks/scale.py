"""How `encode` grows with the dataset, with the builtin model on small images. Each run is a whole command.

Targets: ten times the images take at most 11 times as long, in under 1.5 GB; a run with nothing to do on 100,000 takes
under 10 s; adding 1% costs at most 10% of the first run; two single-threaded workers reach 1.8 times one.
"""

import argparse
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

SIZES = [(64, 64), (96, 64), (64, 96), (80, 60), (128, 64)]
FLAGS = ["--model", "builtin", "--resolution", "64", "--step", "16"]
ON_CPU = [*FLAGS, "--device", "cpu"]


class Run(NamedTuple):
    seconds: float
    megabytes: float  # of the largest process
    disk_megabytes: float  # read from the disk rather than the page cache
    encoded: int


def add_images(folder: Path, first: int, count: int) -> None:
    """Captioned JPEGs, a thousand to a folder. A number after the picture makes each file's bytes its own."""
    pictures = []
    for seed in range(100):
        coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize(SIZES[seed % len(SIZES)]).save(buffer := io.BytesIO(), "JPEG")
        pictures.append(buffer.getvalue())
    for number in range(first, first + count):
        if number % 1000 == 0 or number == first:
            (part := folder / f"{number // 1000:04}").mkdir(parents=True, exist_ok=True)
        (part / f"{number}.jpg").write_bytes(pictures[number % 100] + b"%d" % number)
        (part / f"{number}.txt").write_text(f"picture number {number}, made for a benchmark")
    os.sync()
    time.sleep(2.1)  # a file that has only just changed is not remembered


def dataset(files: Path, count: int) -> Path:
    """A folder of `count` images, made unless an earlier run left it."""
    source = files / str(count)
    if not source.exists():
        add_images(unfinished := files / f"{count}.part", 0, count)
        unfinished.rename(source)
    shutil.rmtree(source / "more", ignore_errors=True)
    return source


def evict(source: Path) -> None:
    """Drop the files from the page cache, or a small dataset would come from memory and a large one from disk."""
    for folder in source.iterdir():
        for entry in os.scandir(folder):
            os.posix_fadvise(descriptor := os.open(entry, os.O_RDONLY), 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(descriptor)


def encode(source: Path, cache: Path, flags: list[str], cores: int | None = None) -> Run:
    command = [sys.executable, "-m", "latentcache", "encode", str(source), str(cache), *flags, "--json"]
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    started = time.perf_counter()
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, preexec_fn=lambda: os.sched_setaffinity(0, allowed)
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(command)}")
    seconds = time.perf_counter() - started
    return Run(seconds, usage.ru_maxrss / 1024, usage.ru_inblock / 2048, json.loads(output)["encoded"])


def first_run(source: Path, cache: Path, flags: list[str], rounds: int, cores: int | None = None) -> Run:
    """The median of several runs into an empty cache."""
    runs = []
    for _ in range(rounds):
        shutil.rmtree(cache, ignore_errors=True)
        evict(source)
        runs.append(encode(source, cache, flags, cores))
    return statistics.median_low(runs)


def show(what: str, run: Run, remark: str = "") -> None:
    figures = f"{run.seconds:8.1f} s{run.megabytes:7.0f} MB{run.disk_megabytes:7.0f} MB from disk"
    print(f"{what:<30}{figures}{run.encoded:10,} encoded  {remark}", flush=True)


def compare_workers(source: Path, cache: Path, rounds: int) -> None:
    runs = []
    for workers in (1, 2):
        flags = [*FLAGS, "--executor", "processes", "--devices", ",".join(["cpu"] * workers), "--threads", "1"]
        runs.append(first_run(source, cache, flags, rounds, cores=workers))
        show(f"{workers} workers on {workers} cores", runs[-1], f"{runs[0].seconds / runs[-1].seconds:.2f}×")


def update(source: Path, cache: Path, count: int, first: Run, rounds: int) -> None:
    show("  nothing to do", statistics.median_low(encode(source, cache, ON_CPU) for _ in range(rounds)))
    runs, more = [], count // 100
    for number in range(rounds):
        add_images(source / "more", count + number * more, more)
        runs.append(encode(source, cache, ON_CPU))
    run = statistics.median_low(runs)
    show("  1% more", run, f"{run.seconds / first.seconds:.1%} of the first run")
    shutil.rmtree(source / "more")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[100_000], help="such as: 100000 1000000")
    parser.add_argument("--files", type=Path, help="a folder in which the images are made once, and kept")
    parser.add_argument("--rounds", type=int, default=3, help="of each run; 0 only makes the images")
    parser.add_argument("--largest-once", action="store_true", help="run the largest count for one round only")
    parser.add_argument("--no-updates", action="store_true", help="leave out the runs on an existing cache")
    parser.add_argument("--no-workers", action="store_true", help="leave out the comparison of one worker with two")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sources = {count: dataset(arguments.files or Path(scratch), count) for count in sorted(arguments.counts)}
        cache, smallest = Path(scratch, "cache"), None
        for count, source in sources.items() if arguments.rounds else ():
            if smallest is None and not arguments.no_workers:
                compare_workers(source, cache, arguments.rounds)
            rounds = 1 if arguments.largest_once and count == max(sources) else arguments.rounds
            first = first_run(source, cache, ON_CPU, rounds)
            smallest = smallest or first
            show(f"{count:,} images, {rounds} rounds", first, f"{first.seconds / smallest.seconds:.1f}× the smallest")
            if not arguments.no_updates:
                update(source, cache, count, first, rounds)


if __name__ == "__main__":
    main()
