"""Kill updates with SIGKILL at random moments, and check that nothing is ever lost, doubled or half written."""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import latentcache as lc
from latentcache.ops.gc import collect, find_garbage
from latentcache.ops.verify import verify
from latentcache.pipeline.encode import encode
from latentcache.storage import open_storage

OPTIONS = {"model": "builtin", "resolution": 64, "step": 16, "batch_size": 1, "progress": False}


def edit(source: Path, chance: random.Random, additions: int) -> None:
    old = sorted(source.glob("*.png"))
    for path in chance.sample(old, len(old) // 10):
        path.unlink() if chance.random() < 0.7 else path.with_suffix(".txt").write_text(f"edit {chance.random()}")
    for _ in range(additions):
        seed = chance.getrandbits(60)
        pixels = np.random.default_rng(seed).integers(0, 256, (64, chance.choice([48, 64, 96]), 3), dtype=np.uint8)
        Image.fromarray(pixels).save(source / f"{seed}.png")


def run(source: Path, cache: Path, kill_after: float | None = None) -> bool:
    """Encode and collect garbage in a child process, and say whether it was killed first."""
    if (child := os.fork()) == 0:
        encode(source, cache, checkpoint_seconds=0.05, shard_megabytes=0.1, **OPTIONS)
        collect(storage := open_storage(cache), find_garbage(storage, grace_days=0))
        os._exit(0)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    require(status in (0, -signal.SIGKILL), f"a run ended with status {status}")
    return status != 0


def contents(cache: Path) -> list[tuple[bytes, ...]]:
    return sorted((s.key, s.tensors, s.json, s.caption) for s in lc.open(cache).samples())


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        sys.exit(f"Failed: {otherwise}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, kills, updates, after_publishing = random.Random(arguments.seed), 0, 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        source, cache = Path(scratch, "photos"), Path(scratch, "cache")
        source.mkdir()
        edit(source, chance, 200)
        started = time.perf_counter()
        run(source, cache)
        seconds = time.perf_counter() - started
        while kills < arguments.kills:
            before, updates = contents(cache), updates + 1
            edit(source, chance, 60)
            run(source, fresh := Path(scratch, f"fresh{updates}"))
            after = contents(fresh)
            while kills < arguments.kills and run(source, cache, chance.uniform(0, seconds)):
                kills, now = kills + 1, contents(cache)
                after_publishing += now == after
                require(now in (before, after), "after a kill the cache is neither the old one nor the new one")
                require(not verify(open_storage(cache)).faults, "a kill left damage")
            run(source, cache)
            require(contents(cache) == after, "the finished cache differs from a fresh one")
    print(f"{kills} kills in {updates} updates, {after_publishing} of them after publishing: no loss, no duplicate.")


if __name__ == "__main__":
    main()
