"""Columns under verify, repair, gc and drop. No damage to one costs a latent or another column's value."""

import json
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import latentcache as lc
from latentcache.cache.cache import superseded_bytes
from latentcache.cache.reader import read_rows, read_samples
from latentcache.cache.tensors import take_slot
from latentcache.cache.writing import Commit
from tests import synthetic
from tests.caches import faults, files, flip_bit, gc, mend
from tests.support import run
from tests.synthetic import Part, write_cache


@pytest.fixture
def cache(tmp_path):
    parts = [Part(7), Part(3, (16, 48))]
    write_cache(tmp_path / "cache", parts, shard_samples=4, variants=2, text=True, features=["dino", "depth"])
    return tmp_path / "cache"


def held(cache, name):
    """The numbers of the samples that have a value in a column, each checked against the true one."""
    from safetensors.torch import load

    opened, numbers = lc.open(cache), set()
    column = opened.snapshot.column(name)
    for position in range(len(opened.shards)):
        pair = (
            read_samples(opened.storage, each)
            for each in (opened.shard(position), opened.column_shard(position, column))
        )
        for sample, beside in zip(*pair, strict=True):
            number = int(sample.described().path.removesuffix(".png"))
            assert beside.key == sample.key
            if tensors := take_slot(beside.tensors, 0 if name == "text" else 1):
                true = synthetic.embedding(number) if name == "text" else {"feature": synthetic.feature(number, 1)}
                torch.testing.assert_close(load(tensors), {key: torch.as_tensor(value) for key, value in true.items()})
                numbers.add(number)
    assert opened.lacking(column) == len(opened) - len(numbers)
    return numbers


def hit(cache, shard, row):
    flip_bit(cache / shard.tar, int(read_rows(lc.open(cache).storage, shard)[row]["offset"]) + 530)


@pytest.mark.parametrize("seed", range(6))
def test_a_repair_costs_exactly_what_was_hit(cache, seed):
    opened, chance = lc.open(cache), random.Random(seed)
    places = [(position, row) for position, count in enumerate(opened.shards["count"]) for row in range(count)]
    hits = {name: set(chance.sample(range(10), chance.randrange(4))) for name in (None, "text", "dino", "depth")}
    for name, numbers in hits.items():
        for position, row in (places[number] for number in numbers):
            column = name and opened.snapshot.column(name)
            hit(cache, opened.column_shard(position, column) if name else opened.shard(position), row)
    assert len(faults(cache)) == sum(map(len, hits.values()))
    left = set(range(10)) - hits.pop(None)
    assert mend(cache).lost == 10 - len(left) and faults(cache) == []
    for name, numbers in hits.items():
        assert held(cache, name) == left - numbers


@pytest.mark.parametrize("name", ["text", "dino"])
def test_a_lost_column_shard_costs_no_latent_and_holds_gc_back(cache, name):
    before = lc.open(cache)
    (cache / before.column_shard(1, before.snapshot.column(name)).tar).unlink()
    with pytest.raises(lc.LatentCacheError, match="snapshot 1 needs"):
        gc(cache)
    repaired = mend(cache)
    assert repaired.lost == 0
    assert any(loss.what.endswith(" column text") for loss in repaired.losses) == (name == "text")
    assert [loss.what for loss in repaired.losses] == [f"3 values of the column {name}"]
    assert lc.open(cache).shards_of() == before.shards_of()
    columns = json.loads(run("info", cache, "--json").stdout)["columns"]
    assert {column["name"]: column["lacking"] for column in columns}[name] == 3
    with pytest.raises(lc.LatentCacheError, match=f"lacks 3 values of the column {name}, which a repair took out"):
        gc(cache)
    lc.drop(cache, name)
    gc(cache)
    assert faults(cache) == [] and not list(cache.glob("damaged/*")) and held(cache, "depth") == set(range(10))


def test_a_lost_empty_caption_leaves_its_column(cache):
    (cache / lc.open(cache).snapshot.column("text").empty.tar).unlink()
    said = run("verify", cache, "--repair").stdout
    assert "lacks the empty caption's embedding in the column text. Run `latentcache add-text CACHE text`" in said
    assert lc.open(cache).snapshot.column("text").empty is None and held(cache, "text") == set(range(10))
    with pytest.raises(lc.LatentCacheError, match="the empty caption's embedding"):
        gc(cache)
    gc(cache, force=True)
    assert faults(cache) == []


def test_a_column_shards_lost_index_is_written_again(cache):
    before = files(cache)
    for path in [*cache.glob("features/*.idx"), *cache.glob("text/*.idx")]:
        path.unlink()
    assert mend(cache).snapshot == 1 and files(cache) == before


def test_a_dropped_column_is_freed_by_gc_and_no_other(cache):
    opened = lc.open(cache)
    gone = opened.shards_of(opened.snapshot.column("dino"))
    before = files(cache)
    assert json.loads(run("drop", cache, "dino", "--json").stdout) == {"snapshot": 2, "columns": ["dino"], "fields": []}
    assert held(cache, "depth") == set(range(10)) and lc.open(cache, 1).snapshot.column("dino")
    assert superseded_bytes(opened.storage) == sum(shard.size + shard.index_size for shard in gone)
    gc(cache)
    removed = {name for name in before.keys() - files(cache).keys() if not name.startswith(("snapshots", "tables"))}
    assert removed == {name for shard in gone for name in (shard.tar, shard.index)} and faults(cache) == []


@pytest.mark.parametrize("names", [(), ("dino", "clip"), ("latent",), ("caption",), ("text:recaption",), (5,), ([],)])
def test_a_wrong_drop_publishes_nothing(cache, names):
    before = files(cache)
    with pytest.raises(lc.LatentCacheError, match="It can drop: dino, depth, text"):
        lc.drop(cache, *names)
    assert files(cache) == before


def test_info_lists_columns_without_heavy_imports(cache):
    program = (
        "import sys; from latentcache.cli.info import info; info(sys.argv[1]);"
        "assert not {'torch', 'pyarrow', 'duckdb'} & sys.modules.keys()"
    )
    said = subprocess.run([sys.executable, "-c", program, cache], capture_output=True, text=True, check=True).stdout
    listed = said.partition("Columns\n")[2].splitlines()[:3]
    assert [line.split()[:2] for line in listed] == [
        ["dino", "features"],
        ["depth", "features"],
        ["text", "embeddings"],
    ]


def test_a_sample_is_found_by_its_key(cache):
    opened = lc.open(cache)
    for number, stored in enumerate(opened.samples()):
        sample = opened[stored.key.hex()]
        assert sample == stored == opened[stored.key] and sample.caption == b"caption %d" % number
        assert sample.fields == opened.table().slice(number, 1).to_pylist()[0]
        assert np.array_equal(sample.column("dino")["feature.1"], synthetic.feature(number, 1))
        torch.testing.assert_close(sample.column("text"), synthetic.embedding(number))
    with pytest.raises(lc.LatentCacheError, match=r"no column 'clip'\. Its columns: dino, depth, text"):
        sample.column("clip")


@pytest.mark.parametrize("key", ["0" * 32, "3.png", "", b"short", 0, None, slice(2)])
def test_an_unknown_key_is_a_key_error(cache, key):
    opened = lc.open(cache)
    with pytest.raises(KeyError, match=r"^Snapshot 1 of .* has no sample with the key") as caught:
        opened[key]
    assert isinstance(caught.value, lc.LatentCacheError) and key not in opened
    with pytest.raises(TypeError, match="not iterable"):
        list(opened)


def test_a_found_sample_pickles(cache):
    sample = pickle.loads(pickle.dumps(lc.open(cache)[synthetic.key(8)]))
    assert sample.caption == b"caption 8" and np.array_equal(sample.column("depth")["feature"], synthetic.feature(8))


def test_a_drop_that_is_overtaken_is_applied_on_top(cache, monkeypatch):
    amend = Commit.amend

    def after_another(*arguments, **header):
        monkeypatch.undo()
        lc.drop(cache, "depth")
        return amend(*arguments, **header)

    monkeypatch.setattr(Commit, "amend", after_another)
    assert lc.drop(cache, "dino").snapshot == 3
    assert [column.name for column in lc.open(cache).snapshot.columns] == ["text"]


def test_giving_up_a_snapshot_does_not_give_up_lost_values_too(cache):
    (cache / lc.open(cache).snapshot.column("text").empty.tar).unlink()
    mend(cache)
    (cache / lc.open(cache).shard(0).index).unlink()
    before = files(cache)
    with pytest.raises(lc.LatentCacheError, match=r"the empty caption's embedding.*--allow samples,values"):
        gc(cache, force=True)
    assert files(cache) == before
    gc(cache, allow="samples,values")
    assert "snapshots/000001.json" in before.keys() - files(cache).keys()
