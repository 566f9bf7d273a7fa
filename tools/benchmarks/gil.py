"""Processor time under the GIL for one 256² image, with the VAE stubbed. It caps what one process can feed a GPU.

Target: half of what RELEASE takes, which is a folder that holds an earlier `latentcache` package.
The time is measured, not sampled, so other work on the machine hardly matters. It needs Linux and a C compiler.
"""

import argparse
import ctypes
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

HERE = Path(__file__).resolve().parent
SIZES = [(300, 300), (384, 288), (288, 384), (420, 280)]


def make_images(folder: Path, count: int) -> None:
    """Captioned JPEGs that all need resizing and cropping."""
    folder.mkdir()
    for number in range(count):
        coarse = np.random.default_rng(number).integers(0, 256, (12, 12, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize(SIZES[number % len(SIZES)]).save(folder / f"{number}.jpg")
        (folder / f"{number}.txt").write_text(f"picture number {number}, made for a benchmark")
    time.sleep(2.1)  # a file that has only just changed is not remembered


def stub_vae() -> None:
    """Batches are as large as on a GPU and are still stacked, but the network gives zeros."""
    import torch

    from latentcache.models.encoder.blocks import BlockTransform

    def zeros(self: object, images: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(images), 16, images.shape[1] // 8, images.shape[2] // 8)

    BlockTransform.__call__ = zeros


def stopwatch() -> Callable[[Callable[[], object]], tuple[float, int]]:
    """Times a call: its seconds under the GIL, less the cost of reading the clock, and how often it took the GIL."""
    clock = ctypes.CDLL(os.environ["LD_PRELOAD"])
    clock.held_seconds.restype, clock.held_turns.restype = ctypes.c_double, ctypes.c_long
    clock.start()
    overhead = 0.0

    def measure(call: Callable[[], object]) -> tuple[float, int]:
        seconds, turns = clock.held_seconds(), clock.held_turns()
        call()
        seconds, turns = clock.held_seconds() - seconds, clock.held_turns() - turns
        return seconds - turns * overhead, turns

    file = io.FileIO(os.devnull)
    seconds, turns = measure(lambda: [file.tell() for _ in range(20_000)])
    if turns < 20_000:
        sys.exit("This Python's GIL cannot be timed.")
    overhead = seconds / turns
    return measure


def measure_here(source: Path) -> None:
    import latentcache as lc

    measure, options = stopwatch(), {"model": "builtin", "resolution": 256, "batch_size": 64, "progress": False}
    options |= {"device": "cpu", "executor": "inline", "threads": 2}
    stub_vae()
    with tempfile.TemporaryDirectory() as scratch:
        assert lc.encode(str(source / "1?.jpg"), Path(scratch, "imports"), **options).encoded
        cache, summaries = Path(scratch, "cache"), []
        scan = measure(lambda: lc.encode(source, cache, scan_only=True, **options))
        total = measure(lambda: summaries.append(lc.encode(source, Path(scratch, "whole"), **options)))
    count = summaries[0].encoded
    print(json.dumps({"whole run": total, "scan alone": scan, "count": count, "package": lc.__file__}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", nargs="?", type=Path, metavar="RELEASE")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure_here(arguments.measure)
    checkouts = {"this checkout": HERE.parent.parent} | ({"release": arguments.release} if arguments.release else {})
    results: dict[str, list[dict]] = {name: [] for name in checkouts}
    with tempfile.TemporaryDirectory() as scratch:
        clock, source = Path(scratch, "gil_clock.so"), Path(scratch, "photos")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", HERE / "gil_clock.c", "-o", clock, "-ldl"], check=True)
        make_images(source, arguments.count)
        for _ in range(arguments.rounds):
            for name, checkout in checkouts.items():
                environment = os.environ | {"LD_PRELOAD": str(clock), "PYTHONPATH": str(checkout.resolve())}
                command = [sys.executable, __file__, "--measure", source]
                results[name].append(result := json.loads(subprocess.check_output(command, env=environment)))
                assert Path(result["package"]).is_relative_to(checkout.resolve()), f"{checkout} holds no latentcache"
    for part in ("whole run", "scan alone"):
        medians = {}
        for name, rounds in results.items():
            seconds, turns = statistics.median_low(result[part] for result in rounds)
            count = rounds[0]["count"]
            medians[name] = seconds
            print(f"{part:<12}{name:<15}{1000 * seconds / count:6.3f} ms an image, in {turns / count:4.1f} turns")
        if arguments.release:
            print(f"{part:<12}{medians['this checkout'] / medians['release']:.2f}× the release's time")
    return None


if __name__ == "__main__":
    main()
