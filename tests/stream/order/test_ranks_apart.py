"""Properties of the schedules in which ranks have buckets of their own, or packs."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

from latentcache.hashing import digest_json
from latentcache.stream.order.schedule import Position
from tests.stream.order.schedules import everything, global_batches, mix_of, rank_batches, real, schedule_of

BUCKETS = [(64, 64), (80, 48), (48, 80), (32, 32), (48, 16), (128, 128), (64, 64, 9), (48, 80, 17)]  # 3 to 75 tokens
MODES = {"own bucket": {"same_bucket": False}, "packs": {"pack": True}}


def random_mix(rng, limit):
    """And every sample of its epoch."""
    parts = [
        (int(rng.integers(1, limit)), BUCKETS[rng.integers(len(BUCKETS))], int(rng.choice([1, 1, 3])))
        for _ in range(rng.integers(1, 7))
    ]
    if rng.integers(2):
        return (mix := mix_of(parts)), everything(mix)
    kept = np.append(True, rng.random(sum(part[0] for part in parts) - 1) < 0.6)
    mix, starts = mix_of(parts, kept=kept), np.cumsum([0, *mix_of(parts).caches[0].shards["count"]], dtype=int)
    return mix, [entry for entry in everything(mix) if kept[starts[mix.position_of[entry[0]]] + entry[1]]]


def random_schedule(rng, mix, mode, least_batch=1, **given):
    options = {
        "leftovers": str(rng.choice(["short", "pad", "drop"])),
        "run_length": int(rng.choice([1, 1, 2, 3])),
        "largest_first": bool(rng.integers(2)),
        "token_budget": int(rng.integers(75, 300)) * least_batch if "pack" in mode or rng.integers(2) else None,
    }
    batch_size = int(rng.integers(1, 7)) * least_batch if rng.integers(2) or not options["token_budget"] else None
    return schedule_of(mix, batch_size, int(rng.choice([1, 2, 3, 8])), **options | mode | given)


def tokens_of(schedule, step):
    return sum(segment.size * schedule.tokens[segment.bucket] for segment in step.segments)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(40))
def test_an_epoch_is_even_and_complete(mode, seed):
    rng, is_large = np.random.default_rng(seed), seed % 10 == 0  # large buckets are shuffled in blocks
    mix, expected = random_mix(rng, 4000 if is_large else 50)
    schedule = random_schedule(rng, mix, MODES[mode], 40 if is_large else 1, seed=seed, shuffle=seed % 7 != 6)
    start, options = Position(seed % 3), schedule.options
    by_rank = [list(schedule.steps(start, rank)) for rank in range(schedule.world_size)]
    steps, batches = [step for own in by_rank for step in own], global_batches(schedule, start)
    assert len(batches) == schedule.length(start) and len(batches) % options.run_length == 0
    for own in by_rank:
        assert [step.real for step in own] == [len(real([batch])) for batch in batches]
        assert [step.after for step in own] == [step.after for step in by_rank[0]]
        assert all(schedule.length(step.after) == len(own) and step.last == (step is own[-1]) for step in own)
    seen, places = real(batches), sum(map(len, batches))
    if options.leftovers == "drop":
        assert len(set(seen)) == len(seen) == places and set(seen) <= set(expected)
    else:
        assert sorted(seen) == expected
    assert all(0 < step.size <= (options.batch_size or step.size) for step in steps)
    if options.pack:
        assert all(tokens_of(schedule, step) <= options.token_budget for step in steps)
    elif options.leftovers != "drop":
        assert {(step.segments[0].bucket, step.size) for step in steps} == set(schedule.step_sizes(start))
        assert schedule.padding() == pytest.approx(1 - len(seen) / places)
    if options.largest_first and options.leftovers == "pad":
        measure = schedule.tokens if options.pack else np.multiply(schedule.tokens, schedule.batch_sizes)
        assert max(measure[segment.bucket] for own in by_rank for segment in own[0].segments) == max(measure)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(40))
def test_resuming_again_and_again_with_any_ranks_batch_or_mode(mode, seed):
    rng = np.random.default_rng(seed)
    (mix, expected), position, seen = random_mix(rng, 50), Position(1), []
    for options in (MODES[mode], MODES[mode], [*MODES.values(), {}][seed % 3], MODES[mode]):
        schedule = random_schedule(rng, mix, options, leftovers=["pad", "short"][seed % 2])
        position = schedule.adopt(position)
        steps, batches = list(schedule.steps(position, 0)), global_batches(schedule, position)
        assert schedule.length(position) == position.step + len(steps)
        assert sorted(seen + real(batches)) == expected
        if cut := int(rng.integers(max(len(steps), 1))):
            position, seen = steps[cut - 1].after, seen + real(batches[:cut])
            assert global_batches(schedule, position) == batches[cut:]


def test_the_sequence_of_packs_is_the_same_on_any_number_of_ranks():
    mix = mix_of([(90, bucket, 1) for bucket in BUCKETS])
    three = schedule_of(mix, None, 3, pack=True, token_budget=200)
    steps = zip(*(rank_batches(three, Position(0), rank) for rank in range(3)), strict=True)
    alone = rank_batches(schedule_of(mix, None, 1, pack=True, token_budget=200), Position(0), 0)
    assert [pack for step in steps for pack in step if real([pack])] == alone
    assert np.mean([len({mix.bucket_of[entry[0]] for entry in pack}) for pack in alone]) > 3


def test_packs_are_full_at_any_scale():
    mix = mix_of(
        [(count, bucket, 1) for count, bucket in zip(range(9_000_000, 0, -1_000_000), BUCKETS, strict=False)], 10**5
    )
    schedule = schedule_of(mix, None, 1024, pack=True, token_budget=512)
    assert mix.totals @ schedule.tokens / (schedule.length(Position(0)) * 1024 * 512) > 0.99


def test_ranks_in_a_step_have_like_costs_and_each_rank_sees_every_shape():
    schedule = schedule_of(
        mix_of([(500 + 7 * n, bucket, 1) for n, bucket in enumerate(BUCKETS)]), 2, 4, same_bucket=False
    )
    by_rank = [list(schedule.steps(Position(0), rank)) for rank in range(4)]
    costs = np.array([[tokens_of(schedule, step) for step in own] for own in by_rank])
    assert np.count_nonzero(costs.max(axis=0) > 1.08 * costs.min(axis=0)) <= 5
    buckets = np.array([[step.segments[0].bucket for step in own] for own in by_rank])
    assert all(min(Counter(own).values()) > 35 and len(set(own)) == len(BUCKETS) for own in buckets.tolist())
    assert np.mean(np.ptp(buckets, axis=0) > 0) > 0.3


def test_a_long_clip_shares_no_step_with_as_many_tokens_of_small_images():
    mix = mix_of([(64, (1024, 1024, 29), 1), (8192, (256, 256), 1)])
    schedule = schedule_of(mix, None, 4, same_bucket=False, token_budget=32768)
    steps = zip(*(schedule.steps(Position(0), rank) for rank in range(4)), strict=True)
    assert all(len({step.segments[0].bucket for step in of_ranks}) == 1 for of_ranks in steps)


def test_drop_does_not_always_leave_out_the_same_tier():
    schedule = schedule_of(
        mix_of([(3, BUCKETS[0], 1), (2, BUCKETS[3], 1), (1, BUCKETS[4], 1)]), 1, 4, same_bucket=False, leftovers="drop"
    )
    assert len({entry for epoch in range(12) for entry in real(global_batches(schedule, Position(epoch)))}) == 6


@pytest.mark.parametrize(
    ("counts", "excluded", "largest"),
    [((2, 4, 16), [0, 1], 2), ((1, 16, 16), [0], 1), ((1, 2, 24, 14), [0], 1)],
)
def test_drop_names_the_buckets_that_it_never_shows_and_begins_with_the_largest_other(counts, excluded, largest):
    buckets = [(side, side) for side in (128, 64, 32, 16)][: len(counts)]
    mix = mix_of([(count, bucket, 1) for count, bucket in zip(counts, buckets, strict=True)])
    schedule = schedule_of(mix, 2, 4, same_bucket=False, leftovers="drop", largest_first=True)
    shown = set()
    for start in map(Position, range(6)):
        by_rank = [list(schedule.steps(start, rank)) for rank in range(4)]
        assert all(step.real == 8 and schedule.length(step.after) == len(by_rank[0]) for step in by_rank[0])
        assert max(mix.buckets[own[0].segments[0].bucket].size for own in by_rank) == buckets[largest]
        shown |= {mix.buckets[step.segments[0].bucket].size for own in by_rank for step in own}
    never = {mix.buckets[bucket].size for bucket in schedule.excluded()}
    assert never == set(buckets) - shown == {buckets[number] for number in excluded}


@pytest.mark.parametrize(
    ("options", "recorded"),
    [
        ({"same_bucket": False}, "20132adcf9b3edfd"),
        ({"same_bucket": False, "token_budget": 90, "run_length": 2, "leftovers": "drop"}, "9934eef884985d3a"),
        ({"pack": True, "token_budget": 90}, "43b4f44fe14b2e21"),
    ],
)
def test_the_order_that_saved_states_rely_on_never_changes(options, recorded):
    schedule = schedule_of(
        mix_of([(3000 // (n + 1) ** 2, bucket, 1) for n, bucket in enumerate(BUCKETS)]), 20, 3, **options
    )
    [step] = islice(schedule.steps(Position(2), 0), 4, 5)
    assert digest_json(global_batches(schedule, step.after)).hex()[:16] == recorded
