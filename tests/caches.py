"""Small caches, and an independent reading of what they hold."""

import io
import json
import tarfile
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
from safetensors.numpy import load

import latentcache as lc
from latentcache.cache.writing import Commit
from latentcache.ops.copy import copy
from latentcache.ops.gc import collect, find_garbage
from latentcache.ops.repair import repair
from latentcache.ops.verify import verify
from latentcache.storage import open_storage

SMALL = {"model": "builtin", "resolution": 64, "step": 16}
SMALL_FLAGS = ["--model", "builtin", "--resolution", "64", "--step", "16"]


def encode(source, cache, **options):
    return lc.encode(source, cache, **{**SMALL, "progress": False, **options})


def contents(location, snapshot=None):
    """By key: the subset, JSON, caption and tensors of each sample, as `tarfile` reads them."""
    cache, samples = lc.open(location, snapshot), {}
    for position, row in enumerate(cache.shards):
        data = b"".join(cache.storage.blocks(cache.shard(position).tar))
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            members = [(member.name, tar.extractfile(member).read()) for member in tar]
        for (name, tensors), (_, description), (_, caption) in zip(*[iter(members)] * 3, strict=True):
            key = name.removesuffix(".safetensors")
            assert key not in samples
            samples[key] = {
                **json.loads(description),
                "subset": cache.snapshot.subsets[row["subset"]].name,
                "caption": caption.decode(),
                "tensors": load(tensors),
            }
    assert len(samples) == len(cache)
    return samples


def by_path(location, snapshot=None):
    return {sample["path"]: sample for sample in contents(location, snapshot).values()}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for key, sample in expected.items():
        apart = {"tensors": None, "checksum": None}
        assert actual[key] | apart == sample | apart
        assert actual[key]["tensors"].keys() == sample["tensors"].keys()
        for name, tensor in sample["tensors"].items():
            np.testing.assert_allclose(actual[key]["tensors"][name], tensor, rtol=2e-3, atol=1e-3)


def fresh(source, **options):
    with tempfile.TemporaryDirectory() as folder:
        encode(source, folder, **options)
        return contents(folder)


def assert_fresh(source, cache, **options):
    """The cache is sound, and equals a first encode of the source."""
    assert_same(contents(cache), fresh(source, **options))
    assert faults(cache) == []


def faults(cache):
    return verify(open_storage(cache)).faults


def mend(cache):
    return repair(storage := open_storage(cache), verify(storage))


def gc(cache, **options):
    collect(storage := open_storage(cache), find_garbage(storage, grace_days=0, **options))


def copy_cache(cache, destination):
    return copy(lc.open(cache), open_storage(destination))


def files(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def flip_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def settle():
    """Wait until files are old enough for their stamps to be trusted."""
    time.sleep(2.1)


@contextmanager
def two_writers_at_once():
    """Give a pool of threads, in which two commands wait for each other before they first try to publish."""
    both_ready, amend = threading.Barrier(2, timeout=60), Commit.amend
    waiting = [both_ready.wait] * 2

    def together(*arguments, **header):
        if waiting:
            waiting.pop()()
        return amend(*arguments, **header)

    with patch.object(Commit, "amend", together), ThreadPoolExecutor() as pool:
        yield pool
