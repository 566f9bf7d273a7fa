from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest

import latentcache as lc
from tests.stream.filtering.rated import add_field, rated_cache, rating
from tests.synthetic import Part, assert_same, publish, real, write_cache

PARTS = [Part(20, subset="dogs"), Part(24, (16, 48), subset="cats"), Part(16, subset="cats")]
CHANGES = [
    ({"subsets": "cats"}, list(range(20, 60))),
    ({"where": "rating > 2"}, [number for number in range(60) if rating(number) > 2]),
    ({"weights": {"dogs": 1, "cats": 1}, "same_bucket": False}, sorted([*range(20), *range(60)])),
    ({"subsets": "cats", "pack": True, "token_budget": 9}, list(range(20, 60))),
]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return rated_cache(tmp_path_factory.mktemp("curriculum"), PARTS)


def after(cache, steps, **options):
    stream = lc.LatentStream(cache, 4, **options)
    list(islice(stream, steps))
    return stream


def loaded(cache, state, **options):
    (stream := lc.LatentStream(cache, 4, **options)).load_state_dict(state)
    return stream


@pytest.mark.parametrize(("options", "samples"), CHANGES)
def test_another_mix_restarts_or_continues_only_on_request(cache, options, samples):
    state, before = after(cache, 3).state_dict(), real(islice(lc.LatentStream(cache, 4), 3))
    with pytest.raises(lc.LatentCacheError, match="new_mix='restart' or 'continue'"):
        loaded(cache, state, **options)

    stream = loaded(cache, state, new_mix="restart", **options)
    assert (stream.epoch, stream.step) == (1, 0) and sorted(real(stream)) == samples

    stream = loaded(cache, state, new_mix="continue", **options)
    assert (stream.epoch, stream.step) == (0, 3)
    length, first, again = len(stream), next(iter(stream)), stream.state_dict()
    assert_same(loaded(cache, again, **options), rest := list(stream))
    assert length == 4 + len(rest) and Counter(real([first, *rest])) == Counter(samples) - Counter(before)
    assert sorted(real(stream)) == samples


@pytest.mark.parametrize("new_mix", ["restart", "continue"])
def test_an_unchanged_mix_resumes_exactly(cache, new_mix):
    stream = after(cache, 3)
    assert_same(loaded(cache, stream.state_dict(), new_mix=new_mix), stream)


def test_a_mix_of_which_all_was_seen_begins_the_next_epoch(cache):
    state = after(cache, 14, shuffle=False).state_dict()
    stream = loaded(cache, state, shuffle=False, subsets="dogs", new_mix="continue")
    stream.set_epoch(0)
    assert (stream.epoch, stream.step, list(stream)) == (1, 0, []) and sorted(real(stream)) == list(range(20))


@pytest.mark.parametrize(
    ("options", "samples"), [({"subsets": "cats"}, list(range(20, 60))), ({"where": "number < 30"}, list(range(30)))]
)
def test_a_new_mix_may_name_what_the_saved_snapshot_lacks(tmp_path, options, samples):
    write_cache(tmp_path, PARTS[:1] if "subsets" in options else PARTS)
    state, before = after(tmp_path, 2).state_dict(), real(islice(lc.LatentStream(tmp_path, 4), 2))
    if "subsets" in options:
        write_cache(tmp_path, PARTS, text=True)
    else:
        add_field(tmp_path, range(60), number=int)
    options = options | {"new_snapshot": "next_epoch"}
    with pytest.raises(
        lc.LatentCacheError, match=r"epoch of snapshot 1, .*no (subset 'cats'|field 'number')\).*new_mix="
    ):
        loaded(tmp_path, state, **options)
    stream = loaded(tmp_path, state, new_mix="restart", **options)
    assert (stream.epoch, stream.step) == (1, 0) and sorted(real(stream)) == samples
    stream = loaded(tmp_path, state, new_mix="continue", **options)
    assert (stream.epoch, stream.step) == (0, 2) and sorted(real(stream)) == sorted(set(samples) - set(before))


def test_a_column_that_the_saved_snapshot_lacks_is_needed_only_to_finish_its_epoch(tmp_path):
    write_cache(tmp_path, PARTS[:2])
    state = after(tmp_path, 2).state_dict()
    write_cache(tmp_path, PARTS, features=["dino"])
    options = {"features": "dino", "new_snapshot": "next_epoch", "new_mix": "restart"}
    with pytest.raises(lc.LatentCacheError, match=r"epoch of snapshot 1, .*no feature 'dino'\).*set_epoch\(1\)"):
        loaded(tmp_path, state, **options)
    assert sorted(real(loaded(tmp_path, state, subsets="dogs", **options))) == list(range(20))


@pytest.mark.parametrize("options", [{"same_bucket": False}, {"pack": True, "token_budget": 9}, {}])
def test_a_state_that_is_saved_straight_after_loading_loads(cache, options):
    stream = lc.LatentStream(cache, 4, same_bucket=False, run_length=4)
    for _ in stream:
        if (state := stream.state_dict())["bucket"] == 2:  # within a run of both buckets' leftovers
            break
    once = loaded(cache, state, **options)
    assert state["run_left"] and real(loaded(cache, once.state_dict(), **options)) == real(once)


def test_a_resolution_is_named_across_groups_and_caches(tmp_path):
    names = ["dogs@256", "dogs@512", "cats@256", "cats@512"]
    cache = write_cache(tmp_path, [Part(2, subset=name) for name in names])
    subsets = [replace(subset, resolution=int(subset.name[-3:])) for subset in cache.snapshot.subsets]
    cache = publish(tmp_path, replace(cache.snapshot, subsets=tuple(subsets)), cache.shards)
    assert sorted(real(lc.LatentStream(cache, subsets="@512"))) == [2, 3, 6, 7]
    assert sorted(real(lc.LatentStream({"a": cache, "b": cache}, subsets="b@256"))) == [0, 1, 4, 5]
    assert len(lc.LatentStream(cache, weights={"@256": 3, "@512": 1})) == 16


def test_resuming_on_an_older_snapshot_says_so(tmp_path, caplog):
    write_cache(tmp_path, [Part(12)])
    state = after(tmp_path, 1).state_dict()
    loaded(tmp_path, state)
    assert not caplog.text
    write_cache(tmp_path, [Part(16)])
    loaded(tmp_path, state, snapshot=1)
    assert "snapshot 1 of" in caplog.text and "the newest, 2, so its changes are not seen" in caplog.text
    loaded(tmp_path, state, new_snapshot="next_epoch")
    assert "until this epoch ends" in caplog.text


def test_the_warning_of_padding_names_the_remedy_that_silences_it(tmp_path, recwarn):
    cache = write_cache(tmp_path, [Part(4, (16 * side, 16)) for side in range(1, 9)])
    lc.LatentStream(cache, 2, rank=0, world_size=8, same_bucket=False)
    assert not recwarn
    with pytest.warns(match="75% of each epoch is padding.*same_bucket=False"):
        lc.LatentStream(cache, 2, rank=0, world_size=8)
