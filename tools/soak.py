"""Kill updates and appends with SIGKILL at random moments. Nothing may be lost, doubled or half written.

An epoch goes on over each cache meanwhile, and must always have just the samples left that it has not seen.
"""

import argparse
import io
import os
import random
import shutil
import signal
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import latentcache as lc
from latentcache.ops.gc import collect, find_garbage
from latentcache.ops.verify import verify
from latentcache.pipeline.encode import encode
from latentcache.storage import open_storage

OPTIONS = {"model": "builtin", "resolution": 64, "step": 16, "batch_size": 1, "progress": False}


def noise(chance: random.Random) -> Image.Image:
    shape = 64, chance.choice([48, 64, 96]), 3
    return Image.fromarray(np.random.default_rng(chance.getrandbits(60)).integers(0, 256, shape, dtype=np.uint8))


def edit(source: Path, chance: random.Random, additions: int) -> None:
    old = sorted(source.glob("*.png"))
    for path in chance.sample(old, len(old) // 10):
        path.unlink() if chance.random() < 0.7 else path.with_suffix(".txt").write_text(f"edit {chance.random()}")
    for _ in range(additions):
        noise(chance).save(source / f"{chance.getrandbits(60)}.png")


def write_tars(source: Path, chance: random.Random, count: int) -> None:
    for _ in range(count):
        with tarfile.open(source / f"{chance.getrandbits(60)}.tar", "w") as tar:
            for number in range(15):
                noise(chance).save(data := io.BytesIO(), "png")
                (member := tarfile.TarInfo(f"{number}.png")).size = data.tell()
                tar.addfile(member, io.BytesIO(data.getvalue()))


def run(source: Path, cache: Path, kill_after: float | None = None, **options: object) -> bool:
    settings = {"checkpoint_seconds": 0.05, "shard_megabytes": 0.1, **OPTIONS, **options}
    return in_child(lambda: encode(source, cache, **settings), cache, kill_after)


def in_child(command: Callable[[], object], cache: Path, kill_after: float | None = None) -> bool:
    """Run a command and collect garbage in a child process, and say whether it was killed first."""
    if (child := os.fork()) == 0:
        command()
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


class Epoch:
    """A stream that follows a cache through its kills, by refreshing and by loading its state."""

    def __init__(self, cache: Path) -> None:
        self.cache, self.seen = cache, set[str]()
        self.stream: lc.LatentStream | None = None

    def check(self) -> None:
        resumed = lc.LatentStream(self.cache, 2, new_snapshot="now")
        if self.stream is None or self.stream.epoch:
            self.stream, self.seen = lc.LatentStream(self.cache, 2), set()
        resumed.load_state_dict(self.stream.state_dict())
        self.stream.refresh()
        require(resumed.state_dict() == self.stream.state_dict(), "refreshing and loading led to other states")
        left = sorted(key for batch in resumed for key in batch["keys"])
        unseen = {sample.key.hex() for sample in lc.open(self.cache).samples()} - self.seen
        require(left == sorted(unseen), "the rest of the epoch is not the samples that it has not seen")
        self.seen.update(key for batch in islice(self.stream, 2) for key in batch["keys"])
        self.stream.close()  # its threads must be gone before the next fork


def soak_removal(cache: Path, chance: random.Random, epoch: Epoch) -> tuple[list[tuple[bytes, ...]], int]:
    """Remove a few samples, with kills. Return them, and the number of kills."""
    before, kills = contents(cache), 0
    going = chance.sample(before, 3)
    after = [sample for sample in before if sample not in going]
    command = partial(lc.remove, cache, ids=[key.hex() for key, *_ in going], progress=False)
    while in_child(command, cache, chance.uniform(0, 0.2 * (1 + kills))):
        kills += 1
        require(contents(cache) in (before, after), "after a kill only some of the samples are removed")
        require(not verify(open_storage(cache)).faults, "a kill left damage")
        epoch.check()
    require(contents(cache) == after, "the removal took other samples")
    files = [path.read_bytes() for path in cache.rglob("*") if path.is_file()]
    require(not any(tensors in data for _, tensors, *_ in going for data in files), "gc left a removed latent")
    return going, kills


def soak_appends(scratch: Path, chance: random.Random, wanted: int, seconds: float) -> None:
    """Append tars that publish as they go. Each round's tars then leave, as for cold storage."""
    source, everything, cache = scratch / "incoming", scratch / "everything", scratch / "appended"
    source.mkdir()
    everything.mkdir()
    kills, rounds, before = 0, 0, set[tuple[bytes, ...]]()
    epoch, removed, removal_kills = Epoch(cache), set[tuple[bytes, ...]](), 0
    while kills < wanted:
        rounds += 1
        write_tars(source, chance, 6)
        shutil.copytree(source, everything, dirs_exist_ok=True)
        run(everything, fresh := scratch / f"whole{rounds}")
        after = [sample for sample in contents(fresh) if sample not in removed]
        while kills < wanted and run(source, cache, chance.uniform(0, seconds), append=True, publish_every=0):
            kills += 1
            if any(cache.glob("snapshots/*.json")):
                now = contents(cache)
                require(len(set(now)) == len(now), "a kill left a sample twice")
                require(before <= set(now) <= set(after), "a kill lost a published sample, or left a wrong one")
                require(not verify(open_storage(cache)).faults, "a kill left damage")
                before = set(now)
                epoch.check()
        run(source, cache, append=True)
        require(contents(cache) == after, "the appended cache differs from one encode of everything")
        going, killed = soak_removal(cache, chance, epoch)
        removed, removal_kills = removed | set(going), removal_kills + killed
        run(source, cache, append=True)
        before = set(after) - removed
        require(set(contents(cache)) == before, "an append brought a removed sample back")
        for tar in source.iterdir():
            tar.unlink()
    print(f"{kills} kills in {rounds} appends, and {removal_kills} in removals: no loss, no duplicate.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    chance, kills, updates, after_publishing = random.Random(arguments.seed), 0, 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        source, cache = Path(scratch, "photos"), Path(scratch, "cache")
        source.mkdir()
        edit(source, chance, 200)
        started = time.perf_counter()
        run(source, cache)
        seconds = time.perf_counter() - started
        epoch = Epoch(cache)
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
                epoch.check()
            run(source, cache)
            require(contents(cache) == after, "the finished cache differs from a fresh one")
        soak_appends(Path(scratch), chance, arguments.kills, seconds)
    print(f"{kills} kills in {updates} updates, {after_publishing} of them after publishing: no loss, no duplicate.")


if __name__ == "__main__":
    main()
