"""A table that is joined in parts, through temporary files, gives each sample the value of its own row."""

import random

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import latentcache as lc
from latentcache.cache.fields import writing
from latentcache.ops.table import partitioning, user_table
from tests import synthetic

COUNT = 60
SPELLINGS = {
    "path": ("path", "{}.png".format),
    "untidy": ("path", " ./{}.png".format),
    "no extension": ("path", str),
    "key": ("key", lambda number: synthetic.key(number).hex().upper()),
    "file name as key": ("key", str),
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "PAGE_ROWS", 8)
    monkeypatch.setattr(partitioning, "PART_ROWS", 16)
    monkeypatch.setattr(user_table, "_PIECE_ROWS", 8)
    synthetic.write_cache(tmp_path / "cache", [synthetic.Part(COUNT)], shard_samples=4)
    return tmp_path / "cache"


def ranks(cache):
    return lc.open(cache).table(["rank"])["rank"].to_pylist()


@pytest.mark.parametrize("form", ["parquet", "csv"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_sample_gets_its_row_and_the_others_keep_theirs(cache, tmp_path, spelling, form):
    lc.add_table(cache, pa.table({"path": [f"{n}.png" for n in range(0, COUNT, 2)], "rank": [-1] * 30}))
    (column, spell), chosen = SPELLINGS[spelling], random.Random(spelling).sample(range(COUNT + 10), 50)
    table, file = pa.table({column: [*map(spell, chosen)], "rank": [n / 2 for n in chosen]}), tmp_path / f"t.{form}"
    pq.write_table(table, file, row_group_size=7) if form == "parquet" else pyarrow.csv.write_csv(table, file)
    summary = lc.add_table(cache, file)
    assert ranks(cache) == [n / 2 if n in chosen else None if n % 2 else -1 for n in range(COUNT)]
    strangers, without = sum(n >= COUNT for n in chosen), set(range(COUNT)) - set(chosen)
    assert (summary.rows, summary.unmatched_rows, summary.unmatched_samples) == (50, strangers, len(without))
    assert summary.kept_samples == sum(n % 2 == 0 for n in without) and not lc.add_table(cache, file).published


def test_no_part_guesses_if_another_matches_as_it_is(cache):
    lc.add_table(cache, pa.table({"path": [*map(str, range(40)), "50.png"], "rank": range(41)}))
    assert ranks(cache) == [40 if n == 50 else None for n in range(COUNT)]


def test_two_rows_for_a_sample_are_refused_however_far_apart(cache):
    with pytest.raises(lc.LatentCacheError, match="two rows for"):
        lc.add_table(cache, pa.table({"path": [*(f"{n}.png" for n in range(COUNT)), "./3.png"], "rank": range(61)}))
