"""A state knows the samples that were selected, and outlives changes to fields and columns."""

import json
import shutil
from itertools import islice

import pytest

import latentcache as lc
from latentcache import LatentStream
from latentcache.cache import layout
from latentcache.errors import UsageError
from latentcache.stream.state import shards_checksum
from tests.stream.filtering.rated import add_field, rated_cache, rating
from tests.synthetic import Part, assert_same, real, write_cache

GOOD = "rating > 4"


@pytest.fixture
def folder(rated, tmp_path):
    return shutil.copytree(rated.storage.root, tmp_path / "cache")


def interrupted(cache, **options):
    """A state in the middle of an epoch, and the batches that followed it."""
    stream = LatentStream(cache, 2, **options)
    list(islice(stream, 3))
    return json.loads(json.dumps(stream.state_dict())), list(stream)


def resumed(cache, state, **options):
    stream = LatentStream(cache, 2, **options)
    stream.load_state_dict(state)
    return stream


def test_another_spelling_resumes_and_the_keys_are_the_usual_ones(rated):
    state, rest = interrupted(rated, where=GOOD)
    assert_same(resumed(rated, state, where="NOT rating <= 4 AND number < 90"), rest)
    assert state.keys() == LatentStream(rated).state_dict().keys()


@pytest.mark.parametrize(
    ("then", "now", "message"),
    [
        ("number % 2 = 0 AND number < 28", "number % 2 = 1 AND number < 28", "than the filter now selects"),
        ("number < 14", "number >= 14 AND number < 28", "than the filter now selects"),  # whole shards, as many
        (None, GOOD, "than the filter now selects"),
        (GOOD, None, "with a filter. Pass the same where"),
    ],
)
def test_other_samples_are_refused_in_mid_epoch(rated, then, now, message):
    state, _ = interrupted(rated, where=then)
    for new_snapshot in ("error", "next_epoch"):
        with pytest.raises(UsageError, match=message):
            resumed(rated, state, where=now, new_snapshot=new_snapshot)


def test_between_epochs_the_filter_may_change(rated):
    stream = LatentStream(rated, 8, where=GOOD)
    list(stream)
    later = resumed(rated, stream.state_dict(), where="number = 40")
    assert (later.epoch, real(later)) == (1, [40])


@pytest.mark.parametrize("where", [None, GOOD])
def test_a_state_outlives_other_fields_and_its_own_snapshot(folder, where):
    state, rest = interrupted(folder, where=where)
    add_field(folder, range(100), extra=str, rating=lambda number: rating(number) + 0.0)
    lc.drop(folder, "number")
    (folder / layout.snapshot_file(state["snapshots"][0])).unlink()
    assert_same(resumed(folder, state, where=where), rest)


def test_new_values_that_select_other_samples_are_refused_or_wait_for_the_next_epoch(folder, caplog):
    state, rest = interrupted(folder, where=GOOD)
    add_field(folder, range(100), rating=lambda number: 9 * (number in (40, 41)))
    with pytest.raises(UsageError, match=r"open snapshot 2 or pass new_snapshot='next_epoch'"):
        resumed(folder, state, where=GOOD)
    assert_same(resumed(folder, state, where=GOOD, snapshot=2), rest)

    moving = resumed(folder, state, where=GOOD, new_snapshot="next_epoch")
    assert moving.state_dict() == state
    assert_same(moving, rest)
    assert sorted(real(moving)) == [40, 41]

    (folder / layout.snapshot_file(2)).unlink()
    moved = resumed(folder, state, where=GOOD, new_snapshot="next_epoch")
    assert (moved.epoch, sorted(real(moved))) == (1, [40, 41]) and "rest of its epoch is skipped" in caplog.text


def test_a_filtered_epoch_is_finished_on_the_shards_that_it_began_with(tmp_path):
    rated_cache(tmp_path, [Part(40)])
    state, rest = interrupted(tmp_path, where=GOOD)
    rated_cache(tmp_path, [Part(10)], first=50)
    stream = resumed(tmp_path, state, where=GOOD, new_snapshot="next_epoch")
    assert_same(stream, rest)
    assert sorted(real(stream)) == [number for number in range(50, 60) if rating(number) > 4]


def test_a_state_outlives_the_text_column_even_if_its_checksum_took_that_in(tmp_path):
    cache = write_cache(tmp_path, [Part(20)], text=True)
    state, rest = interrupted(tmp_path)
    released = state | {
        "checksums": [shards_checksum(cache, cache.column_tables[cache.snapshot.column("text")]["hash"])]
    }
    assert released != state
    for change in (lambda: add_field(tmp_path, range(20), extra=int), lambda: lc.drop(tmp_path, "text")):
        change()
        assert real(resumed(tmp_path, released)) == real(resumed(tmp_path, state)) == real(rest)
