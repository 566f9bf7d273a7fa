import json
import pickle
import random
from contextlib import suppress
from dataclasses import replace

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import latentcache as lc
from latentcache.cache import Shard, Subset, layout, tables
from latentcache.cache.fields import editing, parquet, writing
from latentcache.cache.fields.manifest import BY_PATH
from latentcache.cache.fields.metadata import join_pieces, metadata_table
from latentcache.cache.fields.store import Fields
from latentcache.cache.fields.writing import ShardRows, carry_fields
from latentcache.cache.writing import Change, Commit, FieldSources
from latentcache.errors import DamageError
from latentcache.hashing import ID, digest
from latentcache.storage import LocalStorage
from tests import synthetic
from tests.caches import flip_bit
from tests.support import need


class CountingStorage(LocalStorage):
    requests = received = 0

    def read(self, name, start, stop):
        data = super().read(name, start, stop)
        self.requests, self.received = self.requests + 1, self.received + len(data)
        return data


class Paper:
    """Fields for shards that exist only as rows. A sample is a path and the name of its content."""

    def __init__(self, folder, metadata=lambda path: {}):
        self.storage, self.metadata, self.names, self.fields = CountingStorage(str(folder)), metadata, {}, None
        self.snapshot = synthetic.draft([Subset("default", "default", 1, 64, source="photos")])

    def update(self, shards, **options):
        def row(samples):
            name = self.names.setdefault(tuple(samples), layout.unique_name(0))
            return tables.shard_row(Shard("", name, len(samples), 1, 1 << 30, bytes(16)), 0, (64, 64))

        def rows(position):
            paths, contents = map(list, zip(*shards[position], strict=True))
            keys, ids = (np.array([digest(text.encode()) for text in each], ID) for each in (paths, contents))
            return ShardRows(keys, ids, paths, [f"of {each}" for each in contents], list(map(self.metadata, paths)))

        table = np.array(list(map(row, shards)), tables.SHARDS)
        earlier = [self.fields] if self.fields else []
        followed = carry_fields(self.storage, 0, self.snapshot, table, earlier, rows, **options)
        self.fields = Fields(self.storage, replace(self.snapshot, fields=followed.file), table)
        return followed.dropped

    def add(self, join=BY_PATH, **functions):
        def values(number):
            paths = self.fields.read(self.fields.manifest.all_pages[number], ["path"])["path"].to_pylist()
            table, joins = pa.table({n: list(map(f, paths)) for n, f in functions.items()}), np.full(len(paths), join)
            return {name: parquet.AddedValues(table[name], joins) for name in functions}

        schema = pa.schema([(name, each.values.type) for name, each in values(0).items()])
        self._use(editing.with_fields(self.fields, 0, schema, values))

    def drop(self, *names):
        self._use(editing.without_fields(self.fields, 0, names))

    def values(self, name):
        return dict(zip(*self.fields.table(["path", name]).to_pydict().values(), strict=True))

    def _use(self, file):
        self.fields = Fields(self.storage, replace(self.snapshot, fields=file), self.fields.shards)


def numbered(count, each):
    return [[(str(n), f"image {n}") for n in range(start, start + each)] for start in range(0, count, each)]


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(writing, "PAGE_ROWS", 12)
    monkeypatch.setattr(parquet, "_MOST_ADDED_ROWS", 4)


@pytest.mark.parametrize("seed", range(4))
def test_values_follow_their_samples_through_random_updates(tmp_path, small_pages, seed):
    rng, paper, shards = random.Random(seed), Paper(tmp_path), numbered(40, 5)
    paper.update(shards)
    paper.add(score=int, note="note {}".format)
    scores = {f"image {n}": n for n in range(40)}
    for step in range(12):
        loose = [sample for _ in range(2) for sample in shards.pop(rng.randrange(len(shards)))]
        rng.shuffle(loose)
        (edited, old_content), (_, renamed), *rest = loose
        loose = [(edited, f"edit {step}"), (f"renamed {step}", renamed), (f"new {step}", f"new {step}"), *rest]
        cut = rng.randrange(1, len(loose))
        shards += [loose[:cut], loose[cut:]]
        rng.shuffle(shards)
        assert paper.update(shards) == (old_content in scores)
        samples = [sample for shard in shards for sample in shard]
        assert list(paper.values("score").items()) == [(path, scores.get(content)) for path, content in samples]
        assert paper.fields.added["note"].lacking == sum(content not in scores for _, content in samples)
        places = [(position, row) for position, shard in enumerate(shards) for row in range(len(shard))]
        chosen = rng.choices(range(len(places)), k=20)
        fetched = paper.fields.fetch(["score", "path"], *np.array(places)[chosen].T)
        assert fetched == {
            "score": [scores.get(samples[n][1]) for n in chosen],
            "path": [samples[n][0] for n in chosen],
        }


def test_copies_of_one_image_keep_their_own_values(tmp_path):
    paper = Paper(tmp_path)
    paper.update([[("a", "same")], [("b", "same"), ("c", "same")]])
    paper.add(label=str.upper)
    paper.update([[("a", "same")], [("renamed", "same"), ("b", "same")]])
    assert paper.values("label") == {"a": "A", "b": "B", "renamed": "C"}


def test_many_small_updates_keep_few_pages_and_write_little(tmp_path):
    paper, shards = Paper(tmp_path), numbered(5000, 500)
    paper.update(shards)
    first = paper.fields.pages[0].base
    for step in range(40):
        paper.update(shards := [*shards, [(f"new {step} {n}", f"{step} {n}") for n in range(5)]])
    assert first in [page.base for page in paper.fields.pages]
    assert len(paper.fields.pages) <= 6
    record = paper.fields.snapshot.fields
    paper.update(shards)
    assert paper.fields.snapshot.fields == record


def test_other_readers_take_the_files_as_they_are(tmp_path, small_pages):
    paper = Paper(tmp_path, lambda path: {"rank": int(path) if int(path) < 20 else int(path) + 0.5})
    paper.update(numbered(40, 5))
    paper.add(score=int)
    paper.update(numbered(40, 5)[1:])
    samples, scores = paper.fields.parquet_urls(), paper.fields.parquet_urls("score")
    expected = [(str(n), n + 0.5 * (n >= 20), n) for n in range(5, 40)]
    statement = "SELECT path, rank, score FROM read_parquet(?, union_by_name = true) JOIN read_parquet(?) USING (key)"
    assert duckdb.connect().execute(f"{statement} ORDER BY score", [samples, scores]).fetchall() == expected
    need("pandas")
    import pandas as pd

    frame = pd.concat(map(pd.read_parquet, samples)).merge(pd.concat(map(pd.read_parquet, scores)), on="key")
    assert list(frame.sort_values("score")[["path", "rank", "score"]].itertuples(index=False)) == expected


def test_a_dropped_field_is_in_none_of_the_files(tmp_path):
    paper = Paper(tmp_path)
    paper.update(numbered(10, 5))
    paper.add(secret=lambda path: "hush", score=int)
    paper.drop("secret")
    assert paper.values("score") == {str(n): n for n in range(10)}
    assert not any(b"secret" in file.read(paper.storage) for file in paper.fields.files())
    assert pq.read_table(paper.fields.parquet_urls("score")[0]).column_names == ["key", "score"]
    with pytest.raises(lc.LatentCacheError, match="a part of every cache"):
        paper.drop("caption")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, None, 2.5], [1.0, None, 2.5]),
        ([1, "n/a", True], ["1", "n/a", "true"]),
        ([1, "n/a", 2.5, " NaN", ""], [1.0, None, 2.5, None, None]),
        (["none", "n/a"], ["none", "n/a"]),
        (["none", "cat"], ["none", "cat"]),
        ([2**64 - 1, 1], ["18446744073709551615", "1"]),
        ([[], [1], [0.5, None]], [[], [1.0], [0.5, None]]),
        ([["é"], "b", {"c": [1]}], [["é"], ["b"], ['{"c": [1]}']]),
        ([[1], "b"], ["[1]", "b"]),
        ([[[1]], [2]], ["[[1]]", "[2]"]),
        ([None, None], [None, None]),
        (["\ud800"], ["?"]),
    ],
)
def test_metadata_has_one_type_however_it_is_split(tmp_path, monkeypatch, values, expected):
    rows = [{"a.b": value} for value in values]
    assert metadata_table(rows)["a.b"].to_pylist() == expected
    assert join_pieces([metadata_table([row]) for row in [*rows, {}]])["a.b"].to_pylist() == [*expected, None]
    monkeypatch.setattr(writing, "PAGE_ROWS", 1)
    paper = Paper(tmp_path, lambda path: rows[int(path)])
    paper.update(numbered(len(rows), 1))
    assert list(paper.values("a.b").values()) == expected


def test_metadata_keeps_apart_from_the_base_columns_and_from_itself(tmp_path):
    rows = [{"width": 1, "Score": 2, "": 0, "source_width": 3}, {"score": 4, "KEY": "k"}]
    paper = Paper(tmp_path, lambda path: rows[int(path)])
    paper.update(numbered(1, 1))
    paper.update(numbered(2, 1))
    table = paper.fields.table()
    assert table["width"].to_pylist() == [64, 64]
    assert table.select(table.column_names[9:]).to_pydict() == {
        "source_KEY": [None, "k"],
        "Score_": [2, None],
        "score": [None, 4],
        "source_width": [3, None],
        "source_width_": [1, None],
    }


def test_a_column_or_a_row_is_fetched_alone(tmp_path):
    paper = Paper(tmp_path)
    paper.update(numbered(20_000, 2000))
    paper.add(label=int, text=lambda path: digest(path.encode()).hex() * 4)
    fields = pickle.loads(pickle.dumps(paper.fields))
    storage = fields.storage
    assert len(fields.pages) == 1
    size = sum(part.file.size for part in fields.pages[0].added)
    storage.requests = storage.received = 0
    assert fields.fetch(["text"], np.array([3, 7]), np.array([5, 9]))["text"][1] == digest(b"14009").hex() * 4
    assert storage.requests == 3  # the footer, and a row group for each
    storage.requests = storage.received = 0
    fields.fetch(["text"], np.array([4, 8]), np.array([5, 9]))
    assert storage.requests == 2 and storage.received < 12_000
    storage.received = 0
    assert fields.table("label")["label"].to_pylist() == list(range(20_000))
    assert storage.received < size / 10


@pytest.mark.parametrize("whole", [True, False])
def test_no_flipped_bit_gives_a_wrong_value(tmp_path, monkeypatch, whole):
    monkeypatch.setattr(parquet, "_LOCAL_REQUEST_BYTES", 1 << 20 if whole else 0)
    paper = Paper(tmp_path)
    paper.update(numbered(6, 3))
    paper.add(score=int)

    def read():
        parquet._read_footer.cache_clear()
        fields = Fields(paper.storage, paper.fields.snapshot, paper.fields.shards)
        return fields.table(), fields.fetch(["score"], np.array([0, 1]), np.array([1, 2]))

    expected, manifest, page = read(), paper.fields.snapshot.fields, paper.fields.pages[0]
    for file in (manifest, page.base.file, page.added[0].file):
        noticed = 0
        for position in range(0, file.size, file.size // 25):
            flip_bit(tmp_path / file.name, position)
            try:
                assert read() == expected
            except DamageError as error:
                noticed += file.name in str(error)
            flip_bit(tmp_path / file.name, position)
        assert noticed > 10


@pytest.mark.parametrize(
    "values", [[0.5, None, 2.5] * 9, [7], ["a", "b", None] * 9, [[1], [], None, [2, 3]], [True, False]]
)
def test_no_flipped_bit_in_the_headers_that_parquet_does_not_check_gives_a_wrong_value(tmp_path, values):
    storage = LocalStorage(str(tmp_path))
    part = parquet.write_parquet(storage, 0, "added", pa.table({"x": values}), 100)
    data, noticed = part.file.read(storage), 0
    for bit in range(8 * 4, 8 * (len(data) - part.footer_size)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        (tmp_path / part.file.name).write_bytes(flipped)
        try:
            assert parquet.read_parquet(storage, part, ["x"], len(values), 0)["x"].to_pylist() == values
        except DamageError:
            noticed += 1
    assert noticed > bit / 2


@pytest.mark.parametrize("values", [[0.5, None, 2.5], ["a", "b", None], [True, None, False]])
def test_a_wrong_count_in_one_row_group_moves_no_value_of_the_next(tmp_path, monkeypatch, values):
    monkeypatch.setattr(parquet, "_LOCAL_REQUEST_BYTES", 0)
    storage, values = LocalStorage(str(tmp_path)), values * 12
    part = parquet.write_parquet(storage, 0, "added", pa.table({"x": values}), 12)
    assert parquet.read_parquet(storage, part, ["x"], len(values))["x"].to_pylist() == values
    path, data = tmp_path / part.file.name, part.file.read(storage)
    header = pq.read_metadata(path).row_group(0).column(0).data_page_offset
    for bit in range(8 * header, 8 * (header + 24)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        with suppress(DamageError):
            assert parquet.read_parquet(storage, part, ["x"], len(values))["x"].to_pylist() == values


def test_a_damaged_file_loses_only_the_row_groups_that_were_hit(tmp_path, small_pages):
    paper, shards = Paper(tmp_path), numbered(20, 5)
    paper.update(shards)
    paper.add(score=int)
    page = paper.fields.pages[0]
    damaged = {page.base.file.name, page.added[0].file.name}
    (tmp_path / page.base.file.name).unlink()
    chunk = pq.read_metadata(tmp_path / page.added[0].file.name).row_group(1).column(1)
    flip_bit(tmp_path / page.added[0].file.name, chunk.data_page_offset + chunk.total_compressed_size - 2)
    paper.update(shards, damaged=damaged)
    assert paper.values("score") == {str(n): None if 4 <= n < 8 else n for n in range(20)}
    assert damaged.isdisjoint(file.name for file in paper.fields.files())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda manifest, page: manifest.update(shards="0" * 32),
        lambda manifest, page: page.update(shards=[0, 0]),
        lambda manifest, page: page.update(rows=10**30),
        lambda manifest, page: page["added"][0].update(joins={}),
        lambda manifest, page: manifest.update(absent=[page]),
        lambda manifest, page: page["base"]["file"].update(name="../elsewhere.parquet"),
        lambda manifest, page: page["base"]["fields"].update(score=["no type", 0]),
        lambda manifest, page: page["base"].update(file=page["added"][0]["file"]),
        lambda manifest, page: page["added"][0].update(group_rows=0),
        lambda manifest, page: page["added"][0].update(fields={"path": ["string", 0]}),
    ],
)
def test_a_manifest_that_makes_no_sense_is_damage(tmp_path, spoil):
    paper = Paper(tmp_path)
    paper.update(numbered(6, 3))
    paper.add(score=int)
    record = paper.fields.snapshot.fields
    manifest = json.loads(record.read(paper.storage))
    spoil(manifest, manifest["pages"][0])
    paper._use(record.write(paper.storage, 0, "{}.json", json.dumps(manifest).encode()))
    with pytest.raises(DamageError, match="is damaged"):
        paper.fields.table()


def test_a_key_is_found_without_reading_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "PAGE_ROWS", 1100)
    cache = synthetic.write_cache(tmp_path, [synthetic.Part(1500)], shard_samples=100)
    file = carry_fields(cache.storage, 1, cache.snapshot, cache.shards, []).file
    storage = CountingStorage(str(tmp_path))
    stored = Fields(storage, replace(cache.snapshot, fields=file), cache.shards)
    for fields in (cache.fields, stored):
        for number in (0, 99, 100, 1099, 1100, 1499):
            assert fields.locate(synthetic.key(number).hex()) == divmod(number, 100)
        assert [fields.locate(key) for key in ("0" * 32, "a.png", 3)] == [None] * 3
    storage.received = 0
    assert stored.locate(synthetic.key(1234)) == (12, 34)
    assert storage.received < 8000
    assert stored.table() == cache.table()


def test_many_lookups_find_every_key_without_searching_each_page(tmp_path, monkeypatch):

    monkeypatch.setattr(writing, "PAGE_ROWS", 8)
    bare = synthetic.write_cache(tmp_path, [synthetic.Part(40)], shard_samples=4)
    Commit.open_existing(bare).publish(Change(bare.snapshot, bare.shards, [], {}, FieldSources()), always=True)
    cache = lc.open(tmp_path)
    for number in range(40):
        assert cache[synthetic.key(number)].caption == b"caption %d" % number
        if number == 20:
            monkeypatch.setattr(parquet, "rows_with_prefix", None)
    assert len(cache.fields.pages) == 5 and synthetic.key(40) not in cache
