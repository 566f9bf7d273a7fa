"""Merges of caches whose sources are gone, against the inputs' own tars."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys

import pyarrow as pa
import pytest

import latentcache as lc
from latentcache.cache import writing
from latentcache.errors import DamageError, UsageError
from latentcache.storage import LocalStorage
from tests.caches import assert_same, contents, encode, faults, files, flip_bit, fresh, gc
from tests.minio import minio  # noqa: F401
from tests.support import KILL, KILLED, ROOT, make_folder, picture, run

FROZEN = ROOT / "tests/cache/format1-full"
ONE_SIZE = [(64, 64)]


def merge(caches, destination, **options):
    summary = lc.merge(caches, destination, progress=False, **options)
    assert faults(destination) == []
    return summary


def make(folder, name, count=6, first=0, sizes=ONE_SIZE, named_from=None, **options):
    """A cache of the source `name`. `named_from` numbers its files otherwise than its pictures."""
    source = folder / "sources" / name
    source.mkdir(parents=True)
    for seed in range(first, first + count):
        stem = f"{seed if named_from is None else seed - first + named_from:03}"
        picture(*sizes[seed % len(sizes)], seed).save(source / f"{stem}.png")
        (source / f"{stem}.txt").write_text(f"picture {seed}")
    encode(source, cache := folder / f"{source.name}-cache-{first}", **options)
    return cache


def stored(*caches):
    """All that a merge must keep of each sample, as `tarfile` reads it."""
    samples = [sample for cache in caches for sample in contents(cache).values()]
    tensors = [{name: tensor.tobytes() for name, tensor in sorted(s["tensors"].items())} for s in samples]
    kept = [(s["caption"], s["path"], s["crops"], s["metadata"], t) for s, t in zip(samples, tensors, strict=True)]
    return sorted(kept, key=repr)


def score(cache, name="score", value=lambda seed: seed):
    table = lc.open(cache).table()
    values = [value(int(caption.split()[-1])) for caption in table["caption"].to_pylist()]
    lc.add_table(cache, pa.table({"key": table["key"], name: values}), on="key")


def by_caption(cache, name):
    table = lc.open(cache).table()
    return dict(zip(table["caption"].to_pylist(), table[name].to_pylist(), strict=True))


def served(cache, *names, **options):
    """What a stream gives for each caption, held out or not."""
    found = {}
    for validation in {subset.validation for subset in lc.open(cache).snapshot.subsets}:
        for batch in lc.LatentStream(cache, 1, validation=validation, shuffle=False, **options):
            values = batch | batch.get("features", {})
            found[batch["captions"][0]] = [values[name][0].tolist() for name in names]
    return found


def test_whole_shards_are_copied_with_their_keys_subsets_and_splits(tmp_path):
    a = make(tmp_path, "photos", 12, validation=0.3, shard_megabytes=0.01)
    make_folder(tmp_path / "sources/art/3_cats", 4, ONE_SIZE, first=20)
    encode(tmp_path / "sources/art", b := tmp_path / "b")
    shutil.rmtree(tmp_path / "sources")
    before = files(a), files(b)
    summary = merge([a, lc.open(b)], merged := tmp_path / "merged", tag="v1")
    assert (summary.samples, summary.rekeyed, summary.shards_packed) == (16, 0, 0)
    assert (files(a), files(b)) == before
    tars = [sorted(path.read_bytes() for cache in each for path in cache.rglob("*.tar")) for each in ([merged], [a, b])]
    assert tars[0] == tars[1]
    subsets = [(s.name, s.repeats, s.validation) for s in lc.open(merged, "v1").snapshot.subsets]
    assert subsets == [("art/3_cats", 3, False), ("photos", 1, False), ("photos/validation", 1, True)]
    for options in ({}, {"validation": True}):
        shown = [
            sorted(k for batch in lc.LatentStream(c, 1, **options) for k in batch["keys"]) for c in (merged, [a, b])
        ]
        assert shown[0] == shown[1] != []
    assert set(by_caption(merged, "source").values()) == {"photos", "art"}
    assert len(lc.LatentStream(merged, 1, subsets=["b/3_cats"])) == 12  # its name in a mix of the inputs

    state = files(merged)
    assert not merge([a, b], merged, tag="v1").published
    assert files(merged) == state


def test_keys_stay_distinct_when_names_repeat(tmp_path):
    a, b = make(tmp_path / "x", "tars"), make(tmp_path / "y", "tars", first=10, named_from=3)
    for cache in (a, b):
        score(cache)
    summary = merge([a, b], merged := tmp_path / "merged")
    assert (summary.rekeyed, summary.subsets) == (3, {a.name: 6, b.name: 6})
    assert stored(merged) == stored(a, b)
    assert contents(merged).keys() > contents(a).keys() | contents(b).keys()
    assert by_caption(merged, "score") == by_caption(a, "score") | by_caption(b, "score")
    assert by_caption(merged, "key") == {sample["caption"]: key for key, sample in contents(merged).items()}
    with pytest.raises(lc.LatentCacheError, match=r"003\.png"):
        lc.add_table(merged, pa.table({"path": ["003.png"], "n": [1]}), on="path")

    again = merge({"all": merged, "more": b}, tmp_path / "again")
    assert len(contents(tmp_path / "again")) == 18
    assert again.subsets == {f"all/{a.name}": 6, f"all/{b.name}": 6, "more": 6}


@pytest.mark.parametrize("share", [2, 5, 40])
def test_a_filter_leaves_well_filled_shards(tmp_path, share):
    cache = make(tmp_path, "photos", 40, shard_megabytes=0.02)
    score(cache)
    summary = merge(cache, merged := tmp_path / "merged", where=f"score % {share} = 0")
    assert stored(merged) == [sample for sample in stored(cache) if int(sample[0].split()[-1]) % share == 0]
    assert (summary.samples, summary.left_out, summary.subsets) == (
        40 // share,
        40 - 40 // share,
        {"default": 40 // share},
    )
    assert contents(merged).keys() < contents(cache).keys()
    full, counts = int(lc.open(cache).shards["count"].max()), lc.open(merged).shards["count"]
    assert counts.max() <= full + 1
    assert len(counts) <= -(-2 * summary.samples // full)


def test_fields_that_only_some_inputs_have_are_null_and_unlike_types_are_refused(tmp_path, caplog):
    a, b = make(tmp_path, "a", 3), make(tmp_path, "b", 3, first=2, named_from=5)  # they share picture 2
    score(a), score(a, "alone")
    score(b, value=lambda seed: seed + 0.5)
    summary = merge([a, b], tmp_path / "merged", where="alone IS NULL OR alone > 0")
    rows = lc.open(tmp_path / "merged").table(["source", "score", "alone"]).to_pylist()
    expected = [("a", 1, 1), ("a", 2, 2), ("b", 2.5, None), ("b", 3.5, None), ("b", 4.5, None)]
    assert sorted(tuple(row.values()) for row in rows) == expected
    assert summary.lacking == {"alone": 3}
    assert f"The field alone is null for the samples of {b}" in caplog.text

    score(b, value=str)
    with pytest.raises(UsageError, match=r"'score' is int64 in .* and string in"):
        merge([a, b], tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    merge([a, b], tmp_path / "without", without="score")
    assert list(lc.open(tmp_path / "without").fields.added) == ["alone"]


def test_columns_follow_and_those_of_some_inputs_are_reported(tmp_path, caplog):
    def colour(version):
        return {"colour": lc.Feature(lambda pixels: pixels.float().mean((2, 3)), version)}

    a, b = (
        make(tmp_path, name, first=first, named_from=0, features=colour(1)) for name, first in (("a", 0), ("b", 10))
    )
    merge([a, b], merged := tmp_path / "merged", where="caption <> 'picture 3'")
    expected = served(a, "colour", features=["colour"]) | served(b, "colour", features=["colour"])
    del expected["picture 3"]
    assert served(merged, "colour", features=["colour"]) == expected

    bare = make(tmp_path, "bare", 2, first=20)
    assert merge([bare, a], tmp_path / "some").lacking == {"colour": 2}
    assert "colour has no value for 2 samples" in caplog.text
    assert len(served(tmp_path / "some", "colour", features=["colour"], subsets=["a"])) == 6

    other = make(tmp_path, "other", 2, first=30, features=colour(2))
    with pytest.raises(lc.LatentCacheError, match=r"column colour has another recipe.*version.*--without colour"):
        merge([a, other], tmp_path / "refused")
    assert merge([a, other], tmp_path / "without", without=["colour"]).samples == 8
    assert lc.open(tmp_path / "without").snapshot.columns == ()


def test_a_cache_of_the_first_release_merges_with_one_of_today(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FROZEN, tmp_path / "frozen"))
    for caption in (tmp_path / "frozen").glob("*/?.txt"):
        caption.write_text(f"new {caption.stem}")
    like_it = {"resolution": 32, "step": 8, "flip": True, "masks": "masks", "pairs": "pairs", "max_buckets": 2}
    encode(["photos", "drawings"], "today", model="sd15", vae="model", text_encoder="model", validation=0.3, **like_it)
    summary = merge(["cache", "today"], "merged")
    assert stored("merged") == stored("cache", "today")
    assert summary.rekeyed == len(lc.open("cache"))
    assert {"cache/photos", "cache/photos/validation", "today/drawings"} < summary.subsets.keys()
    merged, old, new = (served(cache, "prompt_embeds") for cache in ("merged", "cache", "today"))
    assert merged.pop("") in (old.pop(""), new.pop(""))  # both have it, and processors round it differently
    assert merged == old | new
    assert len(list(lc.open("merged").skipped())) == 2 * len(list(lc.open("cache").skipped()))


def test_a_logvar_cache_gives_its_means(tmp_path, through_vae):
    variants = {"flip": True, "crops": 2, "sizes": [(96, 70)], "masks": "alpha"}
    rich, plain = make(tmp_path, "rich", 3, logvar=True, **variants), make(tmp_path, "plain", 2, first=5, **variants)
    summary = merge([rich, plain], merged := tmp_path / "merged")
    assert (summary.samples, summary.means_only) == (5, 3)
    assert lc.open(merged).snapshot.recipe_id == lc.open(plain).snapshot.recipe_id
    means = [(*s[:-1], {n: t for n, t in s[-1].items() if "logvar" not in n}) for s in stored(rich, plain)]
    assert stored(merged) == means

    assert merge(rich, tmp_path / "alone", logvar=False).means_only == 3
    through_vae()
    del variants["sizes"]
    encode(tmp_path / "sources/rich", tmp_path / "reusing", reuse=tmp_path / "alone", **variants)
    assert through_vae() == 0
    expected = fresh(tmp_path / "sources/rich", **variants)
    assert_same(contents(tmp_path / "reusing"), expected)
    ids = [
        {key: sample["tensor_ids"] for key, sample in each.items()} for each in (contents(tmp_path / "alone"), expected)
    ]
    assert ids[0] == ids[1]
    assert merge(rich, tmp_path / "kept").means_only == 0
    assert stored(tmp_path / "kept") == stored(rich)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"dtype": "float32"}, "the stored dtype"),
        ({"background": "black"}, "the background colour"),
        ({"flip": True}, "--flip and --crops"),
        ({"masks": "alpha"}, "whether masks are stored"),
    ],
)
def test_unlike_recipes_are_refused_by_name(tmp_path, options, named):
    a, b = make(tmp_path, "a", 1), make(tmp_path, "b", 1, **options)
    with pytest.raises(lc.LatentCacheError, match=re.escape(f"{a} and {b} differ in ") + f".*{named}"):
        merge([a, b], tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_slips_of_the_hand_change_nothing(tmp_path):
    a, b, c = (make(tmp_path, name, 2, first=first) for name, first in (("a", 0), ("b", 2), ("c", 4)))
    merge([a, b], merged := tmp_path / "merged", tag="v1")
    before, new = files(tmp_path), tmp_path / "new"
    for caches, destination, options, message in [
        ([a], b, {"force": True}, "no merge made"),
        ([a, b], b, {}, "both an input and the destination"),
        ([a, a], new, {}, "given twice"),
        ([], new, {}, "at least one cache"),
        ([a, 3], new, {}, "not int"),
        ([a, tmp_path / "sources"], new, {}, "is not a cache"),
        ([a], tmp_path / "sources", {}, "holds other files"),
        ([a, c], merged, {}, "merged from other caches"),
        ([a], new, {"where": "scroe > 1"}, "scroe"),
        ([a], new, {"where": "width < 0"}, "No sample meets"),
        ([a], new, {"without": "caption"}, "names no added field"),
        ([a], new, {"logvar": True}, "no log-variance"),
        ([a], new, {"tag": "1"}, "cannot be a tag"),
    ]:
        with pytest.raises(lc.LatentCacheError, match=message):
            merge(caches, destination, **options)
    assert files(tmp_path) == before
    with pytest.raises(lc.LatentCacheError, match="already names snapshot 1"):
        merge([a, b, c], merged, tag="v1")
    score(merged)
    with pytest.raises(lc.LatentCacheError, match="changed or repaired since"):
        merge([a, b, c], merged)
    with pytest.raises(lc.LatentCacheError, match=r"changed or repaired since.*--allow replace,changes"):
        merge([a, c], merged, force=True)
    with pytest.raises(lc.LatentCacheError, match=r"already names snapshot 1.*--allow changes,tag"):
        merge([a, b], merged, tag="v1", force=True)
    summary = merge([a, b, c], merged, force=True)
    assert (summary.samples, summary.shards_present, summary.shards_copied) == (6, 2, 1)
    assert lc.open(merged).snapshot.lineage == lc.open(merged, 1).snapshot.lineage != lc.open(a).snapshot.lineage


def test_encode_updates_a_merged_cache_without_the_vae_unless_that_undoes_the_merge(tmp_path, through_vae):
    a, b = make(tmp_path, "a", 3), make(tmp_path, "b", 3, first=10, named_from=1)
    score(a), score(b)
    sources = [tmp_path / "sources/a", tmp_path / "sources/b"]
    merge([a, b], merged := tmp_path / "merged")
    scores = by_caption(merged, "score")
    through_vae()
    summary = lc.encode(sources, merged, progress=False)
    assert (through_vae(), summary.samples, summary.removed, summary.skipped) == (0, 6, 0, [])
    assert (stored(merged), by_caption(merged, "score")) == (stored(a, b), scores)

    merge([a, b], tmp_path / "filtered", where="score > 0")
    with pytest.raises(lc.LatentCacheError, match=r"bring back the samples that its --where left out.*--force"):
        lc.encode(sources, tmp_path / "filtered", progress=False)
    assert lc.encode(sources, tmp_path / "filtered", progress=False, force=True).encoded == 1
    merge([a, make(tmp_path, "c", 3, first=20, validation=0.5)], tmp_path / "unlike")
    with pytest.raises(lc.LatentCacheError, match="differed in --validation"):
        lc.encode([sources[0], tmp_path / "sources/c"], tmp_path / "unlike", progress=False)


@pytest.mark.parametrize("where", [None, "caption <> 'picture 0'"])
def test_damage_in_an_input_stops_the_merge(tmp_path, where):
    cache = make(tmp_path, "photos")
    tar = next(cache.rglob("*.tar"))
    for position in (600, tar.stat().st_size // 2):
        flip_bit(tar, position)
    with pytest.raises(DamageError, match=tar.name):
        merge(cache, tmp_path / "merged", where=where)
    assert list(files(tmp_path / "merged")) == ["latentcache.json"]


def test_a_failure_at_every_write_publishes_all_or_nothing_and_resumes(tmp_path, monkeypatch):
    a, b = make(tmp_path, "a", 2), make(tmp_path, "b", 3, first=10, named_from=0)
    score(a)
    expected, commit = stored(a, b), LocalStorage.commit
    for at in itertools.count():
        merged, calls = tmp_path / f"merged{at}", itertools.count()

        def failing(storage, staged, name, at=at, calls=calls):
            if next(calls) >= at:
                raise lc.LatentCacheError("No space left")
            commit(storage, staged, name)

        with monkeypatch.context() as patch:
            patch.setattr(LocalStorage, "commit", failing)
            try:
                lc.merge([a, b], merged, progress=False)
                break
            except lc.LatentCacheError as error:
                assert "No space" in str(error)
        assert not list(merged.glob("snapshots/*"))
        complete = len(list(merged.rglob("*.idx")))
        assert merge([a, b], merged).shards_present == complete
        assert stored(merged) == expected
    assert at > 8
    assert stored(merged) == expected


def test_a_killed_merge_resumes_and_rewrites_what_was_damaged_since(tmp_path):
    cache, merged = make(tmp_path, "photos", 12, shard_megabytes=0.008), tmp_path / "merged"
    program = f"""
import os, latentcache as lc
from latentcache.storage import LocalStorage
commit = LocalStorage.commit
def dying(storage, staged, name):
    if len([file for file in storage.entries("shards") if file.name.endswith(".idx")]) >= 2:
        os.kill(os.getpid(), {KILL})
    commit(storage, staged, name)
LocalStorage.commit = dying
lc.merge({str(cache)!r}, {str(merged)!r})
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=300).returncode == KILLED
    complete = list(merged.rglob("*.idx"))
    flip_bit(complete[0].with_suffix(".tar"), 700)
    assert merge(cache, merged).shards_present == len(complete) - 1 > 0
    gc(merged)
    assert stored(merged) == stored(cache)


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path):
    return request.getfixturevalue("minio").bucket() if request.param == "s3" else str(tmp_path / "store")


def test_the_second_of_two_writers_loses_cleanly(tmp_path, root, monkeypatch):
    a, b = f"{root}/a", make(tmp_path, "b", 3, first=10, named_from=0)
    encode(make_folder(tmp_path / "photos", 3, ONE_SIZE), a)
    score(a)
    publish = writing.publish

    def overtaken(*arguments):
        monkeypatch.undo()
        merge([a, b], f"{root}/merged", where="score = 1")
        publish(*arguments)

    with monkeypatch.context() as patch, pytest.raises(lc.LatentCacheError, match="Another writer"):
        monkeypatch = patch
        patch.setattr(writing, "publish", overtaken)
        lc.merge([a, b], f"{root}/merged", progress=False)
    assert by_caption(f"{root}/merged", "score") == {"picture 1": 1}
    assert merge([a, b], f"{root}/merged").snapshot == 2
    assert stored(f"{root}/merged") == stored(a, b)


def test_the_command_needs_no_torch(tmp_path):
    a, b = make(tmp_path, "a", 2, logvar=True), make(tmp_path, "b", 2, first=10, named_from=0)
    (tmp_path / "shadow").mkdir()
    (tmp_path / "shadow/torch.py").write_text("raise ImportError")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "shadow"), str(ROOT)])}
    done = run("merge", a, b, tmp_path / "merged", "--where", "caption <> 'picture 0'", env=environment)
    for said in ("has 3 samples; --where left out 1", "New keys for 1 sample", "Only the means of 1 sample"):
        assert said in done.stdout, done.stderr
    assert json.loads(run("merge", a, tmp_path / "plain", "--no-logvar", "--json").stdout)["means_only"] == 2
    assert run("merge", a).returncode == 2


def test_what_one_input_holds_out_is_not_trained_on_from_another(tmp_path):
    split, whole = make(tmp_path, "a", 12, validation=0.5), make(tmp_path, "b", 14)
    held_out = {batch["captions"][0] for batch in lc.LatentStream(split, 1, validation=True)}
    summary = merge([whole, split], tmp_path / "merged", where="caption != 'picture 13'")
    trained = sorted(batch["captions"][0] for batch in lc.LatentStream(tmp_path / "merged", 1))
    captions = [f"picture {seed}" for seed in (*range(12), *range(13))]
    assert held_out and trained == sorted(caption for caption in captions if caption not in held_out)
    assert (summary.held_out, summary.left_out) == (len(held_out), 1)


def test_encoding_a_merge_keeps_namesakes_that_came_later(tmp_path):
    sources = [make_folder(tmp_path / name, 2, first=first) for name, first in (("a", 0), ("b", 10))]
    for source in sources:
        encode(source, tmp_path / f"{source.name}-cache")
    lc.merge([tmp_path / "a-cache", tmp_path / "b-cache"], both := tmp_path / "both", progress=False)
    keys = set(contents(both))
    (make_folder(tmp_path / "new", 1, first=20) / "020.png").rename(tmp_path / "b/000.png")
    summary = encode(sources, both, allow="unmerge")
    assert (summary.samples, summary.encoded, summary.skipped) == (5, 1, [])
    assert keys < set(contents(both)) and not encode(sources, both).published
