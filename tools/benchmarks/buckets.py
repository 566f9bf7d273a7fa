"""Fitting and placing a million image sizes, in CPU time. It fails if fitting takes over 5 s.

With --report, also plans a source of a million images and writes its report, which must be under 10 MB.
"""

import argparse
import io
import sys
import tempfile
import time
from collections.abc import Callable, Container, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from latentcache import Buckets, Item, Source, Unit

COUNT = 1_000_000


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def place_one_by_one(sizes: list[tuple[int, int]], buckets: Buckets) -> list[int]:
    """What trainers do: one argmin over the list's ratios for each image. It does not even work out the resize."""
    ratios = np.array([width / height for width, height in buckets.sizes])
    return [int(np.abs(ratios - width / height).argmin()) for width, height in sizes]


class Noise(Source):
    """A million names for a hundred files. Noise is the worst case for the report's JPEGs."""

    def __init__(self) -> None:
        random, self._files = np.random.default_rng(0), []
        for height, width in random.integers(150, 500, (100, 2)):
            file = io.BytesIO()
            Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)).save(file, "JPEG")
            self._files.append(file.getvalue())

    def units(self) -> Iterator[Unit]:
        return (Unit(str(number)) for number in range(COUNT // 1000))

    def read(self, unit: Unit, names: Container[str] | None = None) -> Iterator[Item]:
        return (Item(f"{unit.name}/{i}.jpg", self._files[i % 100] if i else b"", "noise") for i in range(1000))


def report_megabytes() -> float:
    from latentcache.report.data.planned import PlannedDataset
    from latentcache.report.documents import write_report

    with tempfile.TemporaryDirectory() as folder:
        write_report(PlannedDataset([Noise()], batch_size=256), page := Path(folder, "report.html"))
        return page.stat().st_size / 1e6


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", action="store_true")
    arguments = parser.parse_args()
    array = np.random.default_rng(0).integers(300, 4000, (COUNT, 2))
    pairs, buckets = [(width, height) for width, height in array.tolist()], Buckets.generate(1024)
    jobs = {
        "fit 17 buckets, step 64": lambda: Buckets.fit(pairs, 17, 1024),
        "fit 40 buckets, step 8": lambda: Buckets.fit(pairs, 40, 1024, step=8),
        "place_all": lambda: buckets.place_all(array),
        "place one by one": lambda: place_one_by_one(pairs, buckets),
    }
    times = dict(zip(jobs, np.median([list(map(seconds, jobs.values())) for _ in range(3)], axis=0), strict=True))
    for name, taken in times.items():
        print(f"{name:<26}{taken:6.2f} s")
    print(f"place_all is {times['place one by one'] / times['place_all']:.1f} times as fast as the loop")
    met = all(taken < 5 for name, taken in times.items() if name.startswith("fit"))
    if arguments.report:
        start, size = time.process_time(), report_megabytes()
        print(f"report of {COUNT:,} images: {size:.2f} MB, in {time.process_time() - start:.0f} s with the scan")
        met &= size < 10
    return met


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
