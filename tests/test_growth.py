"""A cache that real processes append to, remove from and train on at once, on a disk and on MinIO."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack

import pyarrow as pa
import pytest
from xxhash import xxh3_128_hexdigest

import latentcache as lc
from latentcache.storage import open_storage
from tests.caches import contents, encode, faults, gc
from tests.growth_job import wait_until
from tests.minio import minio  # noqa: F401
from tests.support import ROOT, needs_gloo
from tests.tars import image, write_tars
from tests.warm import python


class Jobs(ExitStack):
    def __init__(self, folder, cache):
        super().__init__()
        self.folder, self.cache, self.running = folder, cache, []

    def start(self, kind, *arguments):
        command = [python(), "-m", "tests.growth_job", kind, self.folder, self.cache, *map(str, arguments)]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        process = self.enter_context(subprocess.Popen(command, cwd=ROOT, env=environment))
        self.callback(process.terminate)
        self.running.append(process)
        return process

    def wait_for(self, pattern, count):
        def has_appeared():
            assert not any(process.poll() for process in self.running)
            return len(list(self.folder.glob(pattern))) >= count

        wait_until(has_appeared)

    def appends(self, tars):
        """Start a job for each tar, and wait until all are about to publish."""
        processes = [self.start("append", tar) for tar in tars]
        self.wait_for("ready-*", len(processes))
        return processes


def finish(processes):
    assert [process.wait(240) for process in processes] == [0] * len(processes)


def pictures(numbers):
    return sorted(f"picture {number}" for number in numbers)


def captions(cache):
    return sorted(sample["caption"] for sample in contents(cache).values())


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_jobs_that_know_nothing_of_each_other_begin_one_cache(tmp_path, request, store):
    cache = str(tmp_path / "cache") if store == "disk" else request.getfixturevalue("minio").bucket()
    with Jobs(tmp_path, cache) as jobs:
        appending = jobs.appends(sorted(write_tars(tmp_path / "tars", range(2)).iterdir()))
        (tmp_path / "publish").touch()
        while any(process.poll() is None for process in appending):
            gc(cache)
            time.sleep(0.05)
        finish(appending)
    gc(cache)
    assert captions(cache) == pictures(range(8)) and faults(cache) == []
    assert lc.open(cache).snapshot.number == 2


@needs_gloo
def test_each_surviving_sample_is_seen_once_and_no_removed_one_after_its_removal(tmp_path, minio):  # noqa: F811
    cache, tars = minio.bucket(), tmp_path / "tars"
    encode(write_tars(tars, range(6)) / "*.tar", cache, append=True)  # pictures 0 to 23

    def seen(pattern):
        return [caption for note in tmp_path.glob(pattern) for caption in json.loads(note.read_text())]

    def train_up_to(step):
        for earlier in range(step):
            (tmp_path / f"after-{earlier}").touch()
        jobs.wait_for(f"seen-2-{step:03}-*", 2)

    with Jobs(tmp_path, cache) as jobs:
        ranks = [jobs.start("train", rank, 2) for rank in range(2)]
        write_tars(tars, range(6, 10))  # 24 to 39
        appending = jobs.appends([tars / f"{number:02}.tar" for number in range(6, 10)])
        train_up_to(1)

        # All that follows comes between the jobs' work and their snapshots. Picture 25 has yet to arrive.
        known = lc.open(cache).table(["id", "caption"]).to_pylist()
        lc.add_table(cache, pa.table({"id": [row["id"] for row in known], "score": range(24)}))
        lc.remove(cache, ids=[xxh3_128_hexdigest(image(25))], progress=False)
        gc(cache)
        (tmp_path / "publish").touch()
        lc.add_table(cache, pa.table({"id": [row["id"] for row in known], "rank": range(24)}))
        train_up_to(3)
        finish(appending)
        train_up_to(4)

        before = seen("seen-2-*")
        removed = {*before[:2], *[each for each in pictures(range(0, 40, 3)) if each not in before][:6]}
        assert lc.remove(cache, f"caption IN {tuple(removed)}", progress=False).removed == 8
        train_up_to(6)
        (tmp_path / "after-6").mkdir()
        finish(ranks)

        shutil.rmtree(tars)
        encode(write_tars(tars, range(10, 12)) / "*.tar", cache, append=True)  # 40 to 47
        gc(cache)
        finish([jobs.start("train", rank, 3) for rank in range(3)])

    surviving = sorted(set(pictures(range(48))) - removed - {"picture 25"})
    assert captions(cache) == surviving and faults(cache) == []
    assert sorted(seen("seen-*")) == sorted({*surviving, *before}) and "picture 25" not in before
    values = {row["caption"]: (row["score"], row["rank"]) for row in lc.open(cache).table().to_pylist()}
    numbers = {row["caption"]: (number, number) for number, row in enumerate(known)}
    assert values == {caption: numbers.get(caption, (None, None)) for caption in surviving}
    storage = open_storage(cache)
    stored = b"".join(block for file in storage.entries() for block in storage.blocks(file.name))
    assert not re.search(rb"picture 25\b", stored) and re.search(rb"picture 47\b", stored)
