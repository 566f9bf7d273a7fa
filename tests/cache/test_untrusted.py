"""Caches with valid checksums and hostile values."""

import json
import os
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import latentcache as lc
from latentcache.cache import Column
from latentcache.cache.layout import seal
from latentcache.cache.writing import publish
from latentcache.ops.gc import find_garbage
from latentcache.storage import open_storage
from tests.caches import encode, faults, files, gc
from tests.support import make_folder, need_links, not_on_windows

TEXT = {"name": "t5", "kind": "text", "of": "caption", "recipe": {}, "options": {}, "empty": None}


@pytest.fixture
def cache(tmp_path):
    encode(make_folder(tmp_path / "photos", 3), tmp_path / "cache")
    return tmp_path / "cache"


def reseal(cache, **changes):
    path = cache / "snapshots/000001.json"
    header = json.loads(path.read_text())
    del header["checksum"]
    path.write_bytes(seal(header | changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"shards": {"name": "../photos/000.txt", "rows": 1, "hash": "0" * 32}},
        {"skipped": {"name": "/dev/zero", "rows": 1, "hash": "0" * 32}},
        {"columns": [TEXT | {"empty": {"name": "../../photos/x", "size": 9, "hash": "00"}}]},
        {"columns": [TEXT | {"encoders": {"loaded": 1}}]},
        {"columns": [TEXT | {"name": "../t5"}]},
        {"columns": [TEXT | {"name": 5}]},
        {"columns": [TEXT | {"kind": "../photos"}]},
        {"columns": [TEXT | {"of": "two\nlines"}]},
        {"columns": [TEXT | {"of": "x" * 129}]},
        {"columns": [TEXT, TEXT]},
        {"columns": [TEXT, TEXT | {"kind": "feature"}]},
        {"columns": [TEXT | {"name": f"t{number}"} for number in range(65)]},
        {"columns": "text"},
        {"tensors": {"kinds": ["mask"], "variants": 1}},
        {"tensors": {"kinds": ["latent", ["mask"]], "variants": 1}},
        {"tensors": {"kinds": ["latent"], "variants": 10**9}},
        {"copy_of": 7},
        {"subsets": [{"name": "a", "group": "a", "repeats": 10**15, "resolution": 64, "validation": False}]},
        {"normalisation": {"shift": [0], "scale": [1], "fold": 10**9}},
        {"recipe": 7},
        {"number": 2},
    ],
)
def test_a_hostile_header_is_refused(cache, changes):
    reseal(cache, **changes)
    with pytest.raises(lc.LatentCacheError, match=r"header is not valid|holds snapshot 2"):
        lc.open(cache)


@pytest.mark.parametrize(("changes", "cause"), [({"columns": [TEXT]}, "not a shard table"), ({"subsets": []}, "range")])
def test_a_header_that_its_table_does_not_fit_is_refused(cache, changes, cause):
    reseal(cache, **changes)
    with pytest.raises(lc.LatentCacheError, match=cause):
        lc.open(cache)


@pytest.mark.parametrize(("column", "value"), [("count", 2**32 - 1), ("count", 2**18), ("tensor_count", 2**31)])
def test_huge_claims_take_no_memory(cache, column, value):
    opened = lc.open(cache)
    table = opened.shards.copy()
    table[column], table["size"] = value, 2**60
    publish(opened.storage, 1, opened.snapshot, table, [], {})
    stream = lc.LatentStream
    tracemalloc.start()
    with pytest.raises(lc.LatentCacheError):
        list(stream(cache, batch_size=2))
    assert faults(cache)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 << 20


def test_a_newer_format_is_refused_and_left_alone(cache, tmp_path):
    reseal(cache, format=4)
    before = files(cache)
    actions = (
        lambda: lc.open(cache),
        lambda: encode(tmp_path / "photos", cache),
        lambda: find_garbage(open_storage(cache)),
    )
    for action in actions:
        with pytest.raises(lc.LatentCacheError, match=r"version 4.*Upgrade"):
            action()
    assert files(cache) == before


def test_links_lead_no_write_or_delete_outside(cache, tmp_path):
    need_links(tmp_path)
    outside = shutil.move(cache / "shards/64x64", tmp_path / "outside")
    (cache / "shards/64x64").symlink_to(outside)
    before = files(outside)
    with pytest.raises(lc.LatentCacheError, match="links outside"):
        encode(make_folder(tmp_path / "photos", 3, first=3), cache)
    opened = lc.open(cache)
    publish(opened.storage, 1, replace(opened.snapshot, fields=None), np.zeros(0, opened.shards.dtype), [], {})
    gc(opened.storage.root)
    assert files(outside) == before


@not_on_windows("has no pipes among its files")
def test_a_pipe_in_place_of_a_shard_does_not_hang(cache):
    tar = next(cache.glob("shards/*/*.tar"))
    tar.unlink()
    os.mkfifo(tar)
    assert [fault.file for fault in faults(cache)] == [str(tar.relative_to(cache))]


def test_a_columns_options_of_the_wrong_type_read_as_absent():
    options = {"model": "sd15", "text_encoder": [{"a": 1}], "max_tokens": "77", "location": 5}
    assert Column.from_json(TEXT | {"options": options}).options == {"model": "sd15"}
