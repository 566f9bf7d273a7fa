"""A cache through the stock WebDataset reader."""

import os
import pickle

import fsspec
import pytest
import webdataset

from latentcache import Cache, LatentCacheError
from latentcache.ops.gc import collect, find_garbage
from tests.minio import minio  # noqa: F401
from tests.support import need
from tests.synthetic import Part, key, write_cache
from tests.web import serving

AWKWARD = "take #2 {a,b};50%20 [x]" + ("" if os.name == "nt" else "?::y")  # Windows forbids these two in names


def numbers(samples):
    known = {key(number).hex(): number for number in range(9)}
    return sorted(known[sample["__key__"]] for sample in samples)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 2, 5]),
        ({"validation": None}, [0, 1, 2, 5]),
        ({"bucket": "32x16"}, [0, 1, 2, 5]),
        ({"subset": "dog"}, [0, 1, 2]),
        ({"validation": True}, [3, 4, 6]),
        ({"validation": True, "subset": "dog"}, [3, 4]),
        ({"subset": "cat/validation"}, [6]),
    ],
    ids=str,
)
def test_held_out_samples_come_only_when_asked_for(tmp_path, options, expected):
    counts = {"dog": 3, "dog/validation": 2, "cat": 1, "cat/validation": 1}
    cache = write_cache(tmp_path, [Part(count, subset=name) for name, count in counts.items()])
    assert numbers(cache.webdataset(**options)) == expected
    assert numbers(webdataset.WebDataset(cache.shard_urls(**options), shardshuffle=False)) == expected


def test_asking_for_held_out_samples_that_do_not_exist_is_an_error(plain):
    with pytest.raises(LatentCacheError, match="validation=True"):
        plain.webdataset(validation=True)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("cached", [False, True])
def test_a_path_is_not_taken_for_a_url(tmp_path, request, remote, cached):
    if remote:
        need("s3fs")
        fsspec.get_filesystem_class("s3").clear_instance_cache()  # it may hold a connection to another test's server
    root = request.getfixturevalue("minio").bucket() if remote else tmp_path
    cache = write_cache(f"{root}/{AWKWARD}", [Part(5)], shard_samples=2)
    dataset = cache.webdataset(cache_dir=str(tmp_path) if cached else None)
    assert numbers(dataset) == numbers(pickle.loads(pickle.dumps(dataset))) == list(range(5))
    assert {sample["__url__"] for sample in dataset} == set(cache.shard_urls())


def test_a_missing_shard_goes_to_the_handler(tmp_path):
    cache = write_cache(tmp_path, [Part(5)], shard_samples=2)
    (tmp_path / cache.shard(1).tar).unlink()
    with pytest.raises(FileNotFoundError):
        list(cache.webdataset())
    assert numbers(cache.webdataset(handler=webdataset.ignore_and_continue)) == [0, 1, 4]
    assert numbers(cache.webdataset(handler=webdataset.ignore_and_stop)) == [0, 1]


@pytest.mark.parametrize("over_http", [False, True])
def test_a_snapshot_that_gc_removed_is_named(tmp_path, over_http):
    need(*["aiohttp"] * over_http)
    storage = write_cache(tmp_path, [Part(5)]).storage
    with serving(tmp_path) as server:
        old = Cache(server.url if over_http else tmp_path)
        write_cache(tmp_path, [Part(3)], first=100)
        collect(storage, find_garbage(storage, grace_days=0))
        with pytest.raises(LatentCacheError, match=r"^Snapshot 1 of .* was removed .* `latentcache gc`"):
            list(old.webdataset())
        assert list(old.webdataset(handler=webdataset.ignore_and_continue)) == []


def test_any_protocol_of_fsspec_is_opened(tmp_path):
    cache = write_cache(f"memory://{tmp_path.name}/cache", [Part(5)], shard_samples=2)
    assert numbers(cache.webdataset()) == list(range(5))
