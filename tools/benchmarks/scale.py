"""How `encode` grows with the dataset, with the builtin model on small images. Each run is a whole command.

Targets: ten times the images take at most 11 times as long, in under 1.5 GB; a run with nothing to do on 100,000 takes
under 10 s; adding 1% costs at most 10% of the first run; two single-threaded workers reach 1.8 times one.
"""

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

SIZES = [(64, 64), (96, 64), (64, 96), (80, 60), (128, 64)]
FLAGS = ["--model", "builtin", "--resolution", "64", "--step", "16", "--device", "cpu"]


class Run(NamedTuple):
    seconds: float
    megabytes: float
    encoded: int


def add_images(folder: Path, first: int, count: int) -> None:
    """Captioned JPEGs, a thousand to a folder. A number after the picture makes each file's bytes its own."""
    pictures = []
    for seed in range(100):
        coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize(SIZES[seed % len(SIZES)]).save(buffer := io.BytesIO(), "JPEG")
        pictures.append(buffer.getvalue())
    for number in range(first, first + count):
        part = folder / f"{number // 1000:04}"
        if number % 1000 == 0 or number == first:
            part.mkdir(parents=True, exist_ok=True)
        (part / f"{number}.jpg").write_bytes(pictures[number % 100] + b"%d" % number)
        (part / f"{number}.txt").write_text(f"picture number {number}, made for a benchmark")
    os.sync()
    time.sleep(2.1)  # a file that has only just changed is not remembered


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
    return Run(time.perf_counter() - started, usage.ru_maxrss / 1024, json.loads(output)["encoded"])


def show(what: str, run: Run, remark: str = "") -> None:
    print(f"{what:<34}{run.seconds:8.1f} s{run.megabytes:7.0f} MB{run.encoded:10,} encoded  {remark}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[100_000], help="such as: 100000 1000000")
    parser.add_argument("--no-workers", action="store_true", help="leave out the comparison of one worker with two")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, cache = Path(scratch, "photos"), Path(scratch, "cache")
        made, smallest = 0, None
        for count in sorted(arguments.counts):
            add_images(source, made, count - made)
            if smallest is None and not arguments.no_workers:
                runs = []
                for workers in (1, 2):
                    flags = [*FLAGS[:-2], "--executor", "processes", "--devices", ",".join(["cpu"] * workers)]
                    runs.append(encode(source, cache, [*flags, "--threads", "1"], cores=workers))
                    show(
                        f"{workers} workers on {workers} cores", runs[-1], f"{runs[0].seconds / runs[-1].seconds:.2f}×"
                    )
                    shutil.rmtree(cache)
            first = encode(source, cache, FLAGS)
            smallest = smallest or first
            show(f"{count:,} images", first, f"{first.seconds / smallest.seconds:.1f}× the smallest")
            show("  nothing to do", encode(source, cache, FLAGS))
            add_images(source, count, count // 100)
            update = encode(source, cache, FLAGS)
            show("  1% more", update, f"{update.seconds / first.seconds:.1%} of the first run")
            made = count + count // 100
            shutil.rmtree(cache)


if __name__ == "__main__":
    main()
