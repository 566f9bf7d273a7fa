"""What an epoch wastes on many ranks, and how well it hides the source's order. Every figure is a count.

The schedules run on shard tables alone. The last part encodes sorted tars with `builtin`, and streams them.
"""

import io
import sys
import tarfile
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image

import latentcache as lc
from latentcache.storage import LocalStorage
from latentcache.stream.order.schedule import Position

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.stream.order.schedules import mix_of, schedule_of

RNG = np.random.default_rng(0)
CLIPS = [(832, 480, 33), (480, 832, 33), (832, 480, 81), (480, 832, 81), (624, 624, 81)]
CLASSES, CLASS_IMAGES, BATCH_SIZE = 20, 410, 64


def photographs(count, resolution):
    """The default buckets, as photographs of the usual shapes fill them."""
    aspects = RNG.choice([1, 4 / 3, 3 / 2, 16 / 9, 3 / 4, 2 / 3, 9 / 16], count) * np.exp(RNG.normal(0, 0.1, count))
    sizes = np.stack([2000 * aspects, np.full(count, 2000)], axis=1).astype(int)
    buckets, counts = np.unique(lc.Buckets.generate(resolution).place_all(sizes)[0], axis=0, return_counts=True)
    return [(number, tuple(bucket), 1) for number, bucket in zip(counts.tolist(), buckets.tolist(), strict=True)]


def tokens(schedule):
    """For each rank and step."""
    ranks = (schedule.steps(Position(0), rank) for rank in range(schedule.world_size))
    return np.array([[sum(s.size * schedule.tokens[s.bucket] for s in step.segments) for step in own] for own in ranks])


def padding():
    buckets = [(1024 + 64 * n, 2**20 // (1024 + 64 * n) // 64 * 64) for n in range(-8, 22)]
    counts = 1 + RNG.multinomial(1000 - 30, RNG.dirichlet(np.ones(30)))
    mix = mix_of([(count, bucket, 1) for count, bucket in zip(counts.tolist(), buckets, strict=True)])
    print("Padding with 1,000 images in 30 buckets, 8 ranks, batch 4 (targets: 10%, and 3% with short)")
    for options in ({}, {"same_bucket": False}, {"same_bucket": False, "leftovers": "short"}):
        print(f"  {schedule_of(mix, 4, 8, **options).padding():6.1%}  {options}")


def balance():
    mix = mix_of([*photographs(40_000, 256), *photographs(20_000, 1024), *((400, clip, 1) for clip in CLIPS)], 1000)
    print("The slowest of 64 ranks' tokens over the mean, with 256², 1024² and clips (target: 1.05×)")
    budget = {"token_budget": 32_768}
    for size, options in (
        (4, {"same_bucket": False}),
        (None, budget | {"same_bucket": False}),
        (None, budget | {"pack": True}),
    ):
        costs = tokens(schedule_of(mix, size, 64, **options))
        ratios = costs.max(axis=0) / costs.mean(axis=0)
        over_epoch = costs.max(axis=0).sum() / costs.mean(axis=0).sum()
        print(
            f"  {over_epoch:.3f}× over {len(ratios)} steps, the median step {np.median(ratios):.3f}×  {size=} {options}"
        )


def fill():
    small, large, clips = photographs(40_000, 256), photographs(20_000, 1024), [(400, clip, 1) for clip in CLIPS]
    cases = {
        "256²": (small, 16_384),
        "1024²": (large, 16_384),
        "256², 512² and 1024²": (small + photographs(20_000, 512) + large, 16_384),
        "256², 1024² and clips": (small + large + clips, 32_768),
        "1,000 images of 512² and 1024²": (photographs(500, 512) + photographs(500, 1024), 16_384),
        "1024² under a budget that is no multiple of it": (large, 10_000),
    }
    print("A pack's fill (target: 97%)")
    for name, (parts, budget) in cases.items():
        packs = tokens(schedule_of(mix_of(parts, 1000), None, pack=True, token_budget=budget))
        print(f"  {packs.mean() / budget:6.1%}  {name}")


class CountingDisk(LocalStorage):
    """Is read as an object store would be."""

    remote, requests = True, 0

    def read(self, name, start, stop):
        self.requests += 1
        return super().read(name, start, stop)


def write_sorted_tars(folder):
    folder.mkdir()
    for label in range(CLASSES):
        with tarfile.open(folder / f"{label:02}.tar", "w") as tar:
            for number in range(label * CLASS_IMAGES, (label + 1) * CLASS_IMAGES):
                Image.fromarray(RNG.integers(0, 256, (32, 32, 3), np.uint8)).save(data := io.BytesIO(), "jpeg")
                member = tarfile.TarInfo(f"{number:06}.jpg")
                member.size = data.tell()
                tar.addfile(member, io.BytesIO(data.getvalue()))


def source_order(folder):
    write_sorted_tars(folder / "tars")
    lc.encode(folder / "tars", folder / "cache", "builtin", buckets="32x32", progress=False)

    def numbers(batch):
        return np.array([int(Path(path).stem) for path in batch["paths"]])

    disk = CountingDisk(folder / "cache")
    steps = list(map(numbers, lc.LatentStream(lc.Cache(disk), BATCH_SIZE, threads=1)))
    ideal = np.array_split(RNG.permutation(CLASSES * CLASS_IMAGES), len(steps))
    ours, least = (
        np.mean([np.isin(now, [before - 1, before + 1]).mean() for before, now in pairwise(each)])
        for each in (steps, ideal)
    )
    print(f"Neighbours in consecutive steps: {ours:.1%} in {disk.requests:,} requests (ideal {least:.1%}, target 5%)")
    tenth = np.concatenate(list(map(numbers, lc.LatentStream(folder / "cache", BATCH_SIZE, repeats={"default": 0.1}))))
    by_class = np.bincount(tenth // CLASS_IMAGES, minlength=CLASSES)
    print(f"A tenth of {CLASSES} classes of {CLASS_IMAGES}: {by_class.min()} to {by_class.max()} samples a class")


if __name__ == "__main__":
    padding()
    balance()
    fill()
    with tempfile.TemporaryDirectory() as scratch:
        source_order(Path(scratch))
