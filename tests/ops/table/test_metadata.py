"""A source's metadata in the table, and tables that are joined by it."""

import json
import shutil
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import latentcache as lc
from latentcache.cache.fields import metadata, writing
from tests.caches import by_path, encode, faults, files
from tests.support import picture

URLS = [f"https://example.invalid/{number}.png" for number in range(4)]
KEYS = [f"{number:09}" for number in range(4)]
PATHS = [f"{key}.png" for key in KEYS]
LONG = [f"long {number}" for number in range(4)]


def download(folder, records):
    """Each image has a shape of its own, and so a shard."""
    folder.mkdir(exist_ok=True)
    for number, record in enumerate(records):
        picture(*[(64, 64), (96, 48), (48, 96), (64, 64)][number], number).save(folder / PATHS[number])
        if record is not None:
            (folder / f"{KEYS[number]}.json").write_text(json.dumps(record))
    return folder


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    records = [{"key": KEYS[n], "url": URLS[n], "label": n % 2, "caption": f"alt {n}"} for n in range(4)]
    encode(download(folder / "data", records), folder / "cache")
    return folder


@pytest.fixture
def cache(made, tmp_path):
    return shutil.copytree(made / "cache", tmp_path / "cache")


def column(cache, name):
    return lc.open(cache).table(["path", name]).sort_by("path")[name].to_pylist()


@pytest.mark.parametrize(
    ("table", "options", "remedy"),
    [
        ({"key": KEYS[::-1], "url": URLS}, {}, "--on url"),
        ({"key": KEYS[::-1], "URL": URLS}, {"on": "key", "columns": "long"}, "--on url"),
        ({"key": KEYS[::-1], "image_url": URLS}, {}, "--on url=image_url"),
        ({"path": [*PATHS[:2], *PATHS[:1:-1]], "url": URLS}, {}, "--on url"),
        ({"path": PATHS, "url": [url + "?other" for url in URLS]}, {}, "--on url"),
        ({"key": list("abcd"), "url": URLS}, {}, "--on url"),
        ({"url": URLS}, {}, "--on url"),
    ],
)
def test_rows_of_another_download_are_refused(cache, table, options, remedy):
    before = files(cache)
    with pytest.raises(lc.LatentCacheError, match=f"{remedy}[,.;]"):
        lc.add_table(cache, pa.table(table | {"long": LONG}), **options)
    assert files(cache) == before


def test_rows_of_images_that_have_changed_are_refused(cache):
    ids = [*column(cache, "id")[:3], "0" * 32]
    with pytest.raises(lc.LatentCacheError, match=r"1 sample would take a row with another id.*--on id"):
        lc.add_table(cache, pa.table({"path": PATHS, "id": ids, "long": LONG}))


@pytest.mark.parametrize(
    ("table", "on"),
    [
        ({"key": KEYS[::-1], "URL": URLS}, "url"),
        ({"link": URLS}, "url=link"),
        ({"caption": [f"alt {number}" for number in range(4)]}, "caption"),
        ({"key": KEYS, "url": [None, "", URLS[2].replace("https", "http"), URLS[3]]}, None),
        ({"file_name": PATHS, "id": [7, 8, 9, 10]}, "file_name"),
    ],
)
def test_a_table_joins_on_any_field_and_leaves_the_urls(cache, table, on):
    assert lc.add_table(cache, pa.table(table | {"long": LONG}), on=on).fields == {"long": "string"}
    assert (column(cache, "long"), column(cache, "url")) == (LONG, URLS)


def test_the_sources_own_values_are_not_added_again(cache):
    summary = lc.add_table(cache, lc.open(cache).table().append_column("long", pa.array(LONG)))
    assert list(lc.open(cache).fields.added) == ["long"] and summary.replaced == []


def test_a_row_goes_to_every_sample_with_its_value(cache, tmp_path):
    (tmp_path / "classes.csv").write_text("label,name\n1.0,dog\n0,cat\n")
    lc.add_table(cache, tmp_path / "classes.csv", on="label")
    assert column(cache, "name") == ["cat", "dog", "cat", "dog"]


def test_a_gap_among_scores_is_null_in_the_table_the_filters_and_the_stream(tmp_path, caplog):
    scores = [6.5, "n/a", 4, "N/A"]
    source, cache = download(tmp_path / "data", [{"score": score} for score in scores]), tmp_path / "cache"
    encode(source, cache)
    assert column(cache, "score") == [6.5, None, 4, None] and "is text" not in caplog.text
    assert lc.open(cache).fields.describe() == [{"name": "score", "type": "double", "added": False, "lacking": 2}]
    shown = {batch["paths"][0]: batch["metadata"]["score"][0] for batch in lc.LatentStream(cache, metadata="score")}
    assert shown == dict(zip(PATHS, [6.5, None, 4, None], strict=True))
    assert encode(source, tmp_path / "best", where="score > 5").samples == 1


def test_a_sources_csv_gives_numbers_and_lists(tmp_path):
    source = download(tmp_path / "data", [None] * 2)
    rows = f"{PATHS[0]};[1];6,5;['a', 'b'];False\n{PATHS[1]};[2];n/a;[];True\n"
    (source / "metadata.csv").write_text(f"file_name;text;score;words;safe\n{rows}")
    encode(source, tmp_path / "cache")
    found = [column(tmp_path / "cache", name) for name in ("score", "words", "safe")]
    assert found == [[6.5, None], [["a", "b"], []], [False, True]]


@pytest.mark.parametrize(("scores", "cause"), [([6.5, "error", 4], "error"), (["6,5", "7", "n/a"], "6,5")])
def test_scores_that_stay_text_are_explained(tmp_path, caplog, scores, cause):
    records = [{"score": score, "key": key, "day": "01.02.2024"} for score, key in zip(scores, KEYS, strict=False)]
    encode(download(tmp_path / "data", records), tmp_path / "cache")
    assert f"'score' is text, because of {cause!r}" in caplog.text and caplog.text.count("is text") == 1


def test_metadata_that_the_table_leaves_out_is_named_and_can_be_added(tmp_path, caplog):
    source, names = download(tmp_path / "data", [None]), [f"tag{number:03}" for number in range(300)]
    (source / "metadata.csv").write_text(f"file_name,{','.join(names)}\n{PATHS[0]},{','.join(map(str, range(300)))}\n")
    encode(source, cache := tmp_path / "cache")
    assert "leaves out 44 columns of the source's metadata, such as 'tag256'" in caplog.text
    assert next(iter(lc.LatentStream(cache, metadata="tag299")))["metadata"] == {"tag299": [299]}
    with pytest.raises(lc.LatentCacheError, match="Only the 256 commonest"):
        lc.LatentStream(cache, where="tag299 > 0")
    lc.add_table(cache, source / "metadata.csv", columns="tag299")
    assert column(cache, "tag299") == [299]


@pytest.mark.parametrize("page_rows", [1, 100])
def test_a_field_of_very_wide_metadata_has_every_value_of_its_samples(tmp_path, monkeypatch, page_rows):
    monkeypatch.setattr(writing, "PAGE_ROWS", page_rows)
    wide = {f"a{number:03}": number for number in range(300)} | {"label": 7}
    records = [wide | {"score": 0, "weight": 0}, {"score": 1}, {"weight": 2}, {"weight": 3}]
    for count in (2, 3, 4):
        encode(download(tmp_path / "data", records[:count]), cache := tmp_path / "cache")
        names = list(lc.open(cache).fields.from_source)
        assert len(names) == 256 and {"label", "score"} <= {*names} and faults(cache) == []
        rows = lc.open(cache).table(["path", *names]).sort_by("path").select(names).to_pylist()
        assert rows == [{name: record.get(name) for name in names} for record in records[:count]]
    assert "weight" in names


def test_a_label_that_the_table_had_no_room_for_is_published(tmp_path, monkeypatch):
    with monkeypatch.context() as first_release:
        first_release.setattr("latentcache.cache.fields.manifest.LABELS", ())
        record = {f"a{number:03}": number for number in range(300)} | {"label": 7}
        encode(download(tmp_path / "data", [record]), tmp_path / "cache")
    assert "label" not in lc.open(tmp_path / "cache").fields.names
    lc.publish(tmp_path / "cache", tmp_path / "public", progress=False)
    assert by_path(tmp_path / "public")[PATHS[0]]["metadata"] == {"label": 7}


def test_an_update_gives_todays_types_to_fields_that_an_earlier_release_left_as_text(tmp_path, monkeypatch):
    records = [{"score": 6.5, "long": ["a", "b"]}, {"score": "n/a", "long": "c"}]
    source, cache = download(tmp_path / "data", records), tmp_path / "cache"
    with monkeypatch.context() as first_release:
        first_release.setattr(writing, "REVISION", 0)
        first_release.setattr(metadata, "typed_array", metadata._as_text)
        encode(source, cache)
    lc.add_table(cache, pa.table({"path": PATHS[:2], "rank": [1, 2]}))
    assert column(cache, "score") == ["6.5", "n/a"]
    summary = encode(source, cache)
    assert (summary.published, summary.encoded) == (True, 0)
    assert [column(cache, name) for name in ("score", "long", "rank")] == [[6.5, None], [["a", "b"], ["c"]], [1, 2]]
    assert lc.open(cache, 1).table(["score"])["score"].type == pa.string() and not encode(source, cache).published


@pytest.mark.parametrize("form", ["csv", "jsonl", "json", "parquet"])
def test_a_table_of_very_many_columns_is_refused_quickly(made, cache, tmp_path, form):
    row = {"file_name": PATHS[0]} | {f"c{number}": "1" for number in range(20_000)}
    file = shutil.copytree(made / "data", tmp_path / "data") / f"metadata.{form}"
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist([row]), file)
    else:
        file.write_text(f"{','.join(row)}\n{','.join(row.values())}\n" if form == "csv" else json.dumps(row))
    started = time.process_time()
    with pytest.raises(lc.LatentCacheError, match=r"more than 4,096 columns|at most 1,024"):
        lc.add_table(cache, file)
    with pytest.raises(lc.LatentCacheError, match="more than 4,096 columns"):
        encode(file, tmp_path / "new")
    assert time.process_time() - started < 3


def test_a_parquet_footer_that_would_fill_the_memory_is_not_parsed(cache, tmp_path):
    (file := tmp_path / "metadata.parquet").write_bytes(b"PAR1" + (65 << 20).to_bytes(4, "little") + b"PAR1")
    for read in (lambda: lc.add_table(cache, file), lambda: encode(file, tmp_path / "new")):
        with pytest.raises(lc.LatentCacheError, match="footer is larger than the limit of 64 MiB"):
            read()
