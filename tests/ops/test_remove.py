"""`remove`: what goes, that it stays out, and that `gc` leaves no byte of it."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import latentcache as lc
from latentcache.cli import app
from latentcache.executors.processes import ProcessLink
from tests import synthetic
from tests.caches import by_path, copy_cache, encode, faults, files, flip_bit, gc, mend, settle
from tests.ops.test_writers import overtake
from tests.support import make_folder, picture

CAPTION, URL, NOTE = "a private likeness of someone", "https://example.org/private/portrait-7", "a note on a person"
PRIVATE = "url LIKE '%example.org%'"
PATHS = {"000.png", "001.png", "002.png", "003.png"}
OPTIONS = {"resolution": [32, 64, 128], "upscale": False, "max_buckets": 2}
OPTIONS |= {"where": f"url = '{URL}' OR url LIKE '%site.test%'"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Four pictures and a private one, each too small for one resolution, with an added field."""
    folder = tmp_path_factory.mktemp("made")
    source = make_folder(folder / "photos", 4, sizes=[(64, 64)])
    for number in range(4):
        (source / f"{number:03}.json").write_text(json.dumps({"url": f"https://site.test/{number}"}))
    picture(64, 64, 77).save(source / "private-name.png")
    (source / "private-name.txt").write_text(CAPTION)
    (source / "private-name.json").write_text(json.dumps({"url": URL}))
    settle()  # or the scan cache would keep nothing
    encode(source, folder / "cache", **OPTIONS)
    lc.add_table(folder / "cache", pa.table({"path": ["private-name.png", "000.png"], "note": [NOTE, "plain"]}))
    return folder


@pytest.fixture
def cache(made, tmp_path):
    return shutil.copytree(made / "cache", tmp_path / "cache")


def remove(cache, where=None, **options):
    return lc.remove(cache, where, progress=False, **options)


def holding(cache, secret):
    """The files that hold these bytes, as they are or once decompressed."""
    found = set()
    for name, data in files(cache).items():
        if name.endswith(".parquet"):
            data += repr(pq.read_table(pa.BufferReader(data)).to_pylist()).encode()
        if secret in data:
            found.add(name.split("/")[0] + "." + name.rpartition(".")[2])
    return found


def rows(cache, *names):
    return sorted(zip(*lc.open(cache).table(list(names)).to_pydict().values(), strict=True))


def test_after_gc_no_byte_is_left_and_a_later_encode_brings_none_back(made, cache):
    latents = [s.arrays()["latent"].tobytes() for s in lc.open(cache).samples() if s.caption.decode() == CAPTION]
    secrets = [*latents, *(text.encode() for text in (CAPTION, URL, NOTE, "private-name"))]
    kinds = set().union(*(holding(cache, secret) for secret in secrets))
    assert kinds == {"shards.tar", "fields.parquet", "memo.scan", "tables.skipped", "snapshots.json"}

    summary = remove(cache, PRIVATE)
    assert (summary.removed, summary.samples, summary.held_by) == (2, 8, {1: [], 2: []})
    gc(cache)
    assert [holding(cache, secret) for secret in secrets] == [set()] * 6 and faults(cache) == []
    assert list(cache.glob("memo/*.scan")) and ("000.png", "plain") in rows(cache, "path", "note")

    for options in ({}, OPTIONS, {"rehash": True}):
        again = encode(made / "photos", cache, **{"resolution": OPTIONS["resolution"]} | options)
        assert (again.samples, again.encoded, again.published) == (8, 0, False)
        assert [holding(cache, secret) for secret in secrets] == [set()] * 6


def test_embeddings_and_features_go_with_their_sample(tmp_path):
    cache = tmp_path / "cache"
    synthetic.write_cache(cache, [synthetic.Part(9)], shard_samples=4, text=True, features=["dino"])
    going = [synthetic.key(number).hex() for number in (1, 8)]  # the last is alone in its shard
    secrets = [synthetic.embedding(1)["pooled_prompt_embeds"].numpy().tobytes(), synthetic.feature(1).tobytes()]
    assert all(holding(cache, secret) for secret in secrets)
    assert remove(cache, ids=going).removed == 2
    gc(cache)
    assert not any(holding(cache, secret) for secret in secrets) and faults(cache) == []
    for batch in lc.LatentStream(cache, 1, features=["dino"]):
        [number] = synthetic.numbers(batch)
        assert number not in (1, 8) and (batch["features"]["dino"][0].numpy() == synthetic.feature(number)).all()


def test_it_stays_out_under_another_name_and_in_a_copy(made, cache, tmp_path):
    source = shutil.copytree(made / "photos", tmp_path / "photos")
    remove(cache, PRIVATE)
    copy_cache(cache, tmp_path / "copy")
    (source / "private-name.png").rename(source / "renamed.png")
    encode(source, tmp_path / "copy", resolution=64, unset="where", allow="removal,recipe")
    assert by_path(tmp_path / "copy").keys() == PATHS


@pytest.mark.parametrize("how", ["the same text", "ids", "another filter", "true"])
def test_undo_lets_the_next_encode_bring_it_back(made, cache, how):
    before = rows(cache, "key", "id", "caption")
    remove(cache, PRIVATE)
    if how != "another filter":
        gc(cache)
    with pytest.raises(lc.LatentCacheError, match="matches none of the 2 samples"):
        remove(cache, "path = '000.png'", undo=True)
    where = {"the same text": PRIVATE, "another filter": "path LIKE 'private%'", "true": "true"}.get(how)
    ids = None if where else [file for _, file, caption in before if caption == CAPTION]
    assert remove(cache, where, ids=ids, undo=True).restored == 2
    encode(made / "photos", cache, **OPTIONS)
    assert rows(cache, "key", "id", "caption") == before and faults(cache) == []


def test_only_the_chosen_samples_of_a_file_go(made, cache):
    summary = remove(cache, "path = '000.png' AND width = 32")
    assert (summary.removed, summary.same_file) == (1, 1)
    assert not encode(made / "photos", cache, **OPTIONS).published
    assert [row for row in rows(cache, "path", "width") if row[0] == "000.png"] == [("000.png", 64)]


def test_the_values_of_an_absent_picture_go_by_its_id(made, cache, tmp_path):
    source = shutil.copytree(made / "photos", tmp_path / "photos")
    file = dict(rows(cache, "path", "id"))["private-name.png"]
    (source / "private-name.png").unlink()
    encode(source, cache, **OPTIONS)
    gc(cache)
    assert holding(cache, NOTE.encode())
    summary = remove(cache, ids=[file])
    assert (summary.removed, summary.unknown, summary.held_by) == (0, 1, {3: []})
    gc(cache)
    assert not holding(cache, NOTE.encode()) and not remove(cache, ids=[file]).published


@pytest.mark.parametrize("options", [{}, {"model": "builtin", "resolution": 64}])
def test_it_stays_out_of_a_new_cache_that_reuses_this_one(made, cache, tmp_path, options):
    remove(cache, "path = 'private-name.png'")
    options = {"reuse": cache, "unset": "where", "progress": False} | options
    planned = lc.encode(made / "photos", new := tmp_path / "new", dry_run=True, **options)
    assert lc.encode(made / "photos", new, **options).samples == planned.samples
    shutil.rmtree(cache)
    encode(made / "photos", new)
    assert set(by_path(new)) == PATHS and not holding(new, CAPTION.encode()) and faults(new) == []
    remove(new, "path = 'private-name.png'", undo=True)
    encode(made / "photos", new)
    assert "private-name.png" in by_path(new)


def test_a_merge_keeps_out_what_its_inputs_do_unless_one_has_it(made, cache, tmp_path):
    def comes_back():
        probe = shutil.copytree(merged, tmp_path / f"probe{lc.open(merged).snapshot.number}")
        lc.encode(made / "photos", probe, append=True, unset="where", progress=False)
        return "private-name.png" in by_path(probe)

    merged, both = tmp_path / "merged", tmp_path / "both"
    remove(cache, PRIVATE)
    lc.merge([cache], merged, progress=False)
    assert not comes_back() and not lc.merge([cache], merged, progress=False).published
    lc.merge([cache, made / "cache"], both, progress=False)
    assert "private-name.png" in by_path(both) and not len(lc.open(both).removed)
    remove(cache, PRIVATE, undo=True)
    lc.merge([cache], merged, progress=False)
    assert comes_back()


def test_it_stays_out_of_a_merge_into_the_cache(cache, tmp_path):
    other, merged = shutil.copytree(cache, tmp_path / "other"), tmp_path / "merged"
    lc.merge([cache, other], merged, progress=False)
    remove(merged, PRIVATE)
    remove(merged, "path = '000.png' AND source = 'other'")  # these have other keys in the merge
    before = rows(merged, "source", "path", "width")
    assert lc.merge([cache, other], merged, progress=False).removed == 6
    assert rows(merged, "source", "path", "width") == before and len(before) == 14
    gc(merged)
    assert not holding(merged, CAPTION.encode()) and not holding(merged, URL.encode())


@pytest.mark.parametrize("first", ["remove", "add-table"])
def test_a_table_that_is_added_meanwhile_keeps_nothing_of_it(cache, monkeypatch, first):
    table = pa.table({"path": ["private-name.png", "001.png"], "more": ["another secret", "fine"]})
    writers = {"remove": lambda: remove(cache, PRIVATE), "add-table": lambda: lc.add_table(cache, table)}
    overtake(monkeypatch, writers.pop(first))
    writers.popitem()[1]()
    gc(cache)
    assert not holding(cache, b"another secret") and ("001.png", "fine") in rows(cache, "path", "more")
    assert by_path(cache).keys() == PATHS and faults(cache) == []


def test_a_damaged_list_stops_an_encode_and_says_what_to_do(made, cache):
    remove(cache, PRIVATE)
    flip_bit(cache / (name := lc.open(cache).snapshot.removed.name), 3)
    assert mend(cache).remaining == [name]
    with pytest.raises(lc.LatentCacheError, match="--undo --where true"):
        encode(made / "photos", cache, **OPTIONS)
    remove(cache, "true", undo=True)
    assert encode(made / "photos", cache, **OPTIONS).samples == 10


@pytest.mark.parametrize("form", ["txt", "utf-16", "csv", "parquet"])
def test_the_command_takes_ids_as_people_save_them_and_names_the_tags(made, cache, tmp_path, form):
    def command(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        return result.output

    listed = tmp_path / f"ids.{form}"
    if form in ("csv", "parquet"):
        command("query", cache, f"SELECT path, id FROM samples WHERE {PRIVATE}", "--out", listed)
    else:
        file = dict(rows(cache, "path", "id"))["private-name.png"]
        listed.write_bytes(f" {file.upper()}\r\n\r\n".encode("utf-8-sig" if form == "txt" else form))
    encode(made / "photos", cache, tag="v1", **OPTIONS)
    before = files(cache)
    assert "Would remove 2 samples" in command("remove", cache, "--ids", listed, "--dry-run") and files(cache) == before
    said = command("remove", cache, "--ids", listed)
    assert "Removed 2 samples" in said and "snapshot 1, snapshot 2 (tag v1)" in said
    assert "tags/v1.json" in said


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either --where or --ids"),
        ({"where": "true"}, "all 10 samples"),
        ({"where": "ulr = 'a'"}, "Did you mean 'url'"),
        ({"ids": ["000.png"]}, "not a sample's id or key"),
        ({"ids": []}, "has no ids"),
    ],
)
def test_a_wrong_request_changes_nothing(cache, options, message):
    before = files(cache)
    with pytest.raises(lc.LatentCacheError, match=message):
        remove(cache, **options)
    assert files(cache) == before


def test_commands_without_a_model_run_on_other_processes(cache, tmp_path, monkeypatch):
    started, start = [], ProcessLink.__init__
    monkeypatch.setattr(ProcessLink, "__init__", lambda *arguments: (started.append(1), start(*arguments))[1])
    for command in (
        ["remove", cache, "--where", PRIVATE],
        ["copy", cache, tmp_path / "copy"],
        ["merge", tmp_path / "copy", tmp_path / "merged"],
        ["verify", tmp_path / "merged"],
    ):
        result = CliRunner().invoke(app, [*map(str, command), "--executor", "processes"], catch_exceptions=False)
        assert result.exit_code == 0 and started.pop() and not started
    assert by_path(tmp_path / "merged").keys() == PATHS
