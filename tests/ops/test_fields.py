"""Fields under verify, repair, gc and drop. No source can restore the added ones."""

import json
import shutil

import pyarrow as pa
import pytest

import latentcache as lc
from latentcache.cache.fields.manifest import FieldsFile
from latentcache.cache.reader import read_rows
from latentcache.cache.writing import Commit
from tests.caches import encode, faults, files, flip_bit, gc, mend
from tests.minio import minio  # noqa: F401
from tests.support import make_folder, run

SCORES = {f"{number:03}.png": number / 2 for number in range(5)}


def add_scores(cache):
    lc.add_table(cache, pa.table({"path": list(SCORES), "score": list(SCORES.values())}), on="path")


def scores(cache):
    return {row["path"]: row["score"] for row in lc.open(cache).table().to_pylist() if row["score"] is not None}


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    encode(make_folder(folder / "photos"), folder / "cache")
    add_scores(folder / "cache")
    gc(folder / "cache")
    return folder / "cache"


@pytest.fixture
def cache(scored, tmp_path):
    return shutil.copytree(scored, tmp_path / "cache")


@pytest.mark.parametrize("harm", [lambda path: flip_bit(path, 9), lambda path: path.unlink()], ids=["flipped", "gone"])
@pytest.mark.parametrize("pattern", ["base/*.parquet", "keys/*.parquet"])
def test_a_file_that_describes_the_shards_is_restored(cache, pattern, harm):
    before = lc.open(cache).table()
    [path] = cache.glob(f"fields/{pattern}")
    harm(path)
    assert [fault.file for fault in faults(cache)] == [path.relative_to(cache).as_posix()]
    repaired = mend(cache)
    assert (repaired.lost, repaired.losses, faults(cache)) == (0, [], [])
    gc(cache)
    assert lc.open(cache).table() == before and not path.exists()


@pytest.mark.parametrize(
    ("pattern", "lost"), [("added/*", "5 values of the field score"), ("*.json", "the field score")]
)
def test_a_lost_field_costs_no_latent_and_holds_gc_back(cache, pattern, lost):
    shards = lc.open(cache).shards
    for path in cache.glob(f"fields/{pattern}"):
        flip_bit(path, path.stat().st_size - 20)
    assert [loss.what for loss in mend(cache).losses] == [lost] and faults(cache) == []
    assert lc.open(cache).shards.tobytes() == shards.tobytes() and len(lc.open(cache).table()) == 6
    before = files(cache)
    with pytest.raises(
        lc.LatentCacheError, match=rf"lacks {lost}, which a repair took out\. Run `latentcache add-table"
    ):
        gc(cache)
    assert files(cache) == before
    add_scores(cache)
    gc(cache)
    assert scores(cache) == SCORES and not list(cache.glob("damaged/*"))


@pytest.mark.parametrize("pattern", ["added/*.parquet", "*.json"])
def test_gc_refuses_while_a_file_of_the_table_is_missing(cache, pattern):
    next(cache.glob(f"fields/{pattern}")).unlink()
    with pytest.raises(lc.LatentCacheError, match="snapshot 2 needs fields/"):
        gc(cache)


def test_the_field_of_a_sample_that_a_repair_took_out_returns_with_it(cache, scored):
    opened = lc.open(cache)
    flip_bit(cache / opened.shard(0).tar, int(read_rows(opened.storage, opened.shard(0))[0]["offset"]) + 900)
    assert mend(cache).lost == 1
    [skip] = lc.open(cache).skipped()
    assert scores(cache) == {path: score for path, score in SCORES.items() if path != skip.path}
    with pytest.raises(lc.LatentCacheError, match="lacks the samples that a repair took out"):
        gc(cache)
    encode(scored.parent / "photos", cache)
    assert scores(cache) == SCORES


def test_a_manifest_that_is_nonsense_under_a_right_checksum_is_damage(cache):
    opened = lc.open(cache)
    Commit.open_existing(opened).amend(fields=FieldsFile.write(opened.storage, 2, "{}.json", b'{"pages": 7}'))
    assert [fault.cause for fault in faults(cache)] == ["it is not a manifest of these shards' fields"]
    with pytest.raises(lc.LatentCacheError, match="snapshot 3 needs fields/"):
        gc(cache)
    assert mend(cache).snapshot == 4 and faults(cache) == [] and len(lc.open(cache).table()) == 6


def test_info_lists_a_field_until_it_is_dropped(cache):
    listed = json.loads(run("info", cache, "--json").stdout)["fields"]
    assert [(field["name"], field["added"], field["lacking"]) for field in listed] == [("score", True, 1)]
    assert lc.drop(cache, "score").fields == ["score"]
    assert "score" not in lc.open(cache).table().column_names and "score" in lc.open(cache, 2).table().column_names
    gc(cache)
    assert not list(cache.glob("fields/added/*")) and faults(cache) == []


def test_upkeep_on_an_object_store(scored, minio):  # noqa: F811
    from latentcache.ops.copy import copy
    from latentcache.storage import open_storage

    store = open_storage(minio.bucket())
    copy(lc.open(scored), store)
    store.delete(next(entry.name for entry in store.entries("fields/base")))
    assert mend(store.root).losses == [] and scores(store.root) == SCORES
    lc.drop(store.root, "score")
    gc(store.root)
    assert not list(store.entries("fields/added")) and faults(store.root) == []
