"""An epoch whose data changes goes on with exactly the samples that it has not seen."""

import json
import os
import pickle
import shutil
import time
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from math import ceil, floor
from random import Random

import pytest
import torch

import latentcache as lc
from latentcache.errors import UsageError
from latentcache.normalisation import Normalisation
from latentcache.stream.distributed import Peers
from tests.caches import encode, faults, files, gc
from tests.stream.changing import REPEATS, ChangingCache, Job, subset_of
from tests.support import make_folder
from tests.synthetic import Part, assert_same, publish, real, write_cache

pytestmark = pytest.mark.filterwarnings("ignore:.*padding")

MODES = [
    {},
    {"run_length": 3, "leftovers": "short"},
    {"same_bucket": False},
    {"same_bucket": False, "run_length": 2},
    {"batch_size": None, "token_budget": 7},
    {"batch_size": None, "token_budget": 9, "pack": True},
]
CHOICES = [
    {},
    {"order": "key"},
    {"subsets": ["cats"]},
    {"repeats": {"cats": 0.5, "dogs": 2.25}},
    {"weights": {"cats": 1, "dogs": 1}},
    {"where": "CAST(caption AS INT) % 3 > 0"},
    {"where": "CAST(caption AS INT) % 7 > 1", "repeats": {"cats": 2}, "order": "key"},
    {"where": "CAST(caption AS INT) % 4 < 3"},  # all of one subset
]
THIRDS = CHOICES[5]


def rates(numbers, subsets=tuple(REPEATS), repeats=None, weights=None, where=None, order=None):
    """How often an epoch holds each sample, by the documented rules."""
    numbers = [n for n in numbers if subset_of(n) in subsets]
    if where:
        numbers = [n for n in numbers if eval(where.replace("CAST(caption AS INT)", str(n)))]
    times = REPEATS | (repeats or {})
    if weights:
        sizes = Counter(map(subset_of, numbers))
        shares = {name: Fraction(weights[name], size * REPEATS[name]) for name, size in sizes.items()}
        times = {name: REPEATS[name] * share / min(shares.values()) for name, share in shares.items()}
    return {n: times[subset_of(n)] for n in numbers}


@pytest.mark.parametrize("seed", range(int(os.environ.get("LIVES", len(CHOICES)))))
def test_random_changes_in_one_epoch(tmp_path, seed):
    chance, seen = Random(seed), Counter()
    cache = ChangingCache(tmp_path, chance).hold(range(70))
    choice = CHOICES[seed % len(CHOICES)]

    def start(state=None):
        mode = chance.choice(MODES) | {"shuffle": seed % 5 < 4}
        return Job(tmp_path, chance.randint(1, 3), state, seed=seed, new_snapshot="now", **mode, **choice)

    def take(steps):
        wanted = rates(cache.numbers, **choice)
        for number in job.take(steps):
            seen[number] += 1
            assert seen[number] <= ceil(wanted.get(number, 0))

    job = start()
    for _ in range(4):
        if job.steps_left < 2:
            break
        take(chance.randint(1, ceil(job.steps_left / 4)))
        event = chance.choice(["refresh", "refresh", "load", "choose"])
        if event == "choose":
            choice = chance.choice(CHOICES)
        else:  # some of those that come were removed before
            cache.hold({*chance.sample(sorted(cache.numbers), len(cache.numbers) - 6), *chance.sample(range(110), 16)})
        if chance.random() < 0.5 and not (event == "load" and "where" in choice):
            gc(tmp_path)
        if event == "refresh":
            assert all(job.refresh())
        else:
            job = start(job.state())
        if chance.random() < 0.5:
            gc(tmp_path)
            job = start(job.state())

    before, wanted = seen.copy(), rates(cache.numbers, **choice)
    if job.streams[0].epoch == 0:
        take(None)
    assert all(seen[n] >= floor(rate) for n, rate in wanted.items())
    for subset in REPEATS:  # a fraction gives its share of further turns, unless more have been taken already
        own = {n: rate for n, rate in wanted.items() if subset_of(n) == subset}
        earlier, now = (sum(times[n] > floor(rate) for n, rate in own.items()) for times in (before, seen))
        share = sum(rate % 1 for rate in own.values())
        assert max(earlier, floor(share)) <= now <= earlier + ceil(share) + 3 * (share > 0)

    following = Counter(real(batch for stream in job.streams for batch in stream))
    assert following.keys() <= wanted.keys() and job.streams[0].epoch == 2
    assert all(floor(rate) <= following[n] <= ceil(rate) for n, rate in wanted.items())


@pytest.fixture
def cache(tmp_path):
    return ChangingCache(tmp_path / "cache", Random(0)).hold(range(60))


def test_a_fraction_keeps_its_share_however_often_the_data_changes(tmp_path):
    cache = ChangingCache(tmp_path, Random(0), shard_samples=50).hold(range(0, 2000, 20))
    job, seen = Job(tmp_path, batch_size=1, repeats={"cats": 0.25}), []
    for more in range(2000, 2160, 20):
        seen += job.take(2)
        cache.hold({*cache.numbers, more})
        job.refresh()
    seen += job.take()
    assert len(seen) == len(set(seen)) == 108 // 4


@pytest.mark.parametrize("mode", MODES)
def test_a_state_from_after_a_change_gives_the_same_batches(cache, mode):
    options = {"batch_size": 2, "caption_dropout": 0.5, **mode, **THIRDS}
    job = Job(cache.location, **options)
    for numbers in (range(10, 80), range(5, 70)):
        job.take(2)
        cache.hold(numbers)
        job.refresh()
    job.take(1)
    gc(cache.location)
    (stream,), state = job.streams, job.state()
    (resumed,), copied = Job(cache.location, 1, state, **options).streams, pickle.loads(pickle.dumps(stream))
    assert (
        resumed.state_dict() == state and state.keys() == lc.LatentStream(cache.location, **options).state_dict().keys()
    )
    assert_same(resumed, rest := list(stream))
    assert_same(copied, rest)
    assert len(json.dumps(state)) < 1500 and len(resumed.state_dict()["selection"]) < 100


def test_blocks_of_a_large_bucket_are_counted(tmp_path):
    cache = ChangingCache(tmp_path, Random(0), shard_samples=1500).hold(range(0, 60_000, 20))
    job = Job(tmp_path, 2, batch_size=50)
    before = job.take(13)
    assert job.streams[0]._data.mix.blocks.max() > 1
    cache.hold(range(200, 62_000, 20))
    after = Job(tmp_path, 3, job.state(), batch_size=64, new_snapshot="now").take()
    assert sorted(after) == sorted(cache.numbers - set(before))


def test_a_refresh_without_other_samples_changes_no_batch(cache):
    job, undisturbed = Job(cache.location), Job(cache.location).take()
    taken = job.take(3)
    assert job.refresh() == [False]
    opened = lc.open(cache.location)
    publish(cache.location, opened.snapshot, opened.shards)
    assert job.refresh() == [True] and job.state()["snapshots"] == [2]
    assert taken + job.take() == undisturbed


def test_a_refresh_that_leaves_nothing_ends_the_loop(cache):
    job = Job(cache.location, subsets="cats")
    cache.hold(seen := job.take(4))
    job.refresh()
    state = job.state()
    assert job.take() == [] and job.streams[0].epoch == 1
    assert Job(cache.location, 2, state, subsets="cats").take() == []
    assert sorted(real(job.streams[0])) == sorted(seen)


def test_set_epoch_begins_the_new_data_afresh(cache):
    job = Job(cache.location, subsets="cats")
    job.take(4)
    cache.hold(range(0, 40, 2))
    job.streams[0].refresh(snapshot=2)
    job.streams[0].set_epoch(0)
    assert sorted(real(job.streams[0])) == list(range(0, 40, 2))


def test_a_run_keeps_its_steps_and_its_bucket_over_a_change(cache):
    stream, shapes = lc.LatentStream(cache.location, 2, run_length=4), []
    for batch in stream:
        shapes.append(batch["latents"].shape[1:])
        if len(shapes) == 6:
            cache.hold(range(5, 90))
            stream.refresh()
    assert len(shapes) % 4 == 0 and all(len(set(shapes[start : start + 4])) == 1 for start in range(0, len(shapes), 4))


@pytest.mark.parametrize("options", [{"new_snapshot": "now"}, {"new_mix": "continue"}, {"new_snapshot": "next_epoch"}])
def test_the_list_of_caches_may_grow(tmp_path, options):
    old, new = write_cache(tmp_path / "old", [Part(20)]), write_cache(tmp_path / "new", [Part(10)], first=15)
    job = Job(old)
    before, state = job.take(4), job.state()
    with pytest.raises(UsageError, match=r"for 1 caches, but the stream reads 2.*new_snapshot='now'"):
        Job([new, old], 1, state)
    job = Job([new, old], 1, state, **options)
    before += job.take(1)
    after = Job([new, old], 2, job.state(), **options).take()
    added = [] if "next_epoch" in options.values() else range(15, 25)  # equal keys in two caches are two samples
    assert sorted(before + after) == sorted([*range(20), *added])
    with pytest.raises(UsageError, match="keep it in the list"):
        Job(old, 1, Job([new, old]).state(), **options)


def test_what_cannot_be_told_is_refused_with_a_remedy(cache, tmp_path):
    plain, filtered = Job(cache.location), Job(cache.location, **THIRDS)
    plain.take(3), filtered.take(3)
    released = filtered.state() | {"selection": filtered.state()["selection"].split()[0]}
    with pytest.raises(UsageError, match=r"does not say which samples.*load that stream's state_dict"):
        Job(cache.location, 1, released, new_mix="continue")
    cache.hold(range(9, 70))
    expected = Job(cache.location, 1, filtered.state(), new_snapshot="now", **THIRDS).take()
    assert Job(cache.location, 1, released, new_snapshot="now", **THIRDS).take() == expected

    gc(cache.location)
    with pytest.raises(UsageError, match=r"whose fields are gone.*refresh and save before gc.*set_epoch\(1\)"):
        Job(cache.location, 1, filtered.state(), new_snapshot="now", **THIRDS)
    shutil.rmtree(cache.location / "history")
    with pytest.raises(UsageError, match=r"Snapshot 1 of .* is gone.*set_epoch\(1\)"):
        Job(cache.location, 1, plain.state(), new_snapshot="now")
    with pytest.raises(UsageError, match="another cache"):
        Job(write_cache(tmp_path / "other", [Part(9)]), 1, plain.state(), new_snapshot="now")


def test_a_filter_that_keeps_a_whole_subset_is_found_again(cache):
    job = Job(cache.location, **CHOICES[-1])
    seen = job.take(3)
    cache.hold(range(5, 70))
    job.refresh()
    gc(cache.location)
    rest = Job(cache.location, 1, job.state(), **CHOICES[-1]).take()
    assert sorted(rest) == [n for n in range(5, 70) if subset_of(n) == "cats" and n not in seen]


def test_refreshing_does_not_fill_the_ranks_store(cache, monkeypatch):
    store, sizes = torch.distributed.HashStore(), []
    monkeypatch.setattr(Peers, "store", lambda self: store)
    monkeypatch.setattr("latentcache.stream.distributed._attempt", lambda: 0)
    monkeypatch.setattr("latentcache.stream.distributed.RESULT_SECONDS", 0)
    job = Job(cache.location)
    for more in range(61, 65):
        job.take(1)
        cache.hold(range(more))
        job.refresh()
        sizes.append(store.num_keys())
    assert sizes[3] - sizes[2] == 2  # the heartbeats of the two computations


def test_a_filtered_state_outlives_an_append_and_gc(cache):
    job = Job(cache.location, subsets="cats", **THIRDS)
    before = job.take(3)
    cache.hold(range(90))
    gc(cache.location)
    after = Job(cache.location, 2, job.state(), new_snapshot="now", subsets="cats", **THIRDS).take()
    assert sorted(before + after) == [n for n in range(90) if n % 3 and subset_of(n) == "cats"]


def test_gc_leaves_only_hashes_of_a_snapshot_and_removes_them_after_half_a_year(cache, monkeypatch):
    cache.hold(range(9, 60))
    gc(cache.location)
    gc(cache.location)
    left = files(cache.location / "history")
    assert "000001.outline" in left and len(left) > 1 and not any(b".png" in data for data in left.values())
    assert faults(cache.location) == []
    later = time.time() + 181 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    gc(cache.location)
    assert not files(cache.location / "history")


def test_other_latents_are_refused_and_the_stream_goes_on(cache):
    job, undisturbed = Job(cache.location), Job(cache.location).take()
    taken, opened = job.take(3), lc.open(cache.location)
    publish(cache.location, replace(opened.snapshot, normalisation=Normalisation((0.0,), (1.0,))), opened.shards[1:])
    for move in (job.refresh, lambda: Job(cache.location, 1, job.state(), new_snapshot="now")):
        with pytest.raises(UsageError, match="another VAE or normalisation"):
            move()
    assert taken + job.take() == undisturbed


@pytest.mark.parametrize("collect", [False, True])
def test_an_update_of_real_files(tmp_path, collect):
    source, cache = make_folder(tmp_path / "photos", 12, sizes=[(64, 64)]), tmp_path / "cache"
    encode(source, cache)
    stream = lc.LatentStream(cache, 6)
    seen = next(iter(stream))["paths"]
    unseen = sorted({path.name for path in source.glob("*.png")} - set(seen))
    for name in (seen[0], unseen.pop()):
        (source / name).unlink()
    (source / seen[1]).with_suffix(".txt").write_text("another caption")
    shutil.copy(make_folder(tmp_path / "more", 1, sizes=[(96, 64)]) / "000.png", source / "new.png")
    encode(source, cache)
    if collect:
        gc(cache)
    moved = lc.LatentStream(cache, 2, new_snapshot="now")
    moved.load_state_dict(stream.state_dict())
    assert sorted(path for batch in moved for path in batch["paths"]) == [*unseen, "new.png"]


def test_two_caches_of_the_same_samples_stream_alike_by_key(tmp_path):
    numbers = [*range(100), *range(100, 44_000, 20)]  # one bucket is large enough for blocks
    one = ChangingCache(tmp_path / "one", Random(1), shard_samples=900).hold(numbers)
    other = ChangingCache(tmp_path / "other", Random(5), channels=16, shard_samples=500).hold(numbers)
    assert lc.open(one.location).snapshot.subsets != lc.open(other.location).snapshot.subsets
    options = {"batch_size": 64, "repeats": {"cats": 0.7}, "where": "caption <> '7'"}
    assert Job(one.location, **options).take(2) != Job(other.location, **options).take(2)

    def order(cache):
        job = Job(cache.location, 2, order="key", **options)
        taken = job.take(5)
        cache.hold([*numbers[3:], 101])
        job.refresh()
        return taken + job.take()

    assert (taken := order(one)) == order(other) and len(taken) > 1500
