from collections import Counter

import numpy as np

from latentcache.stream.order.permutations import draw, permute, permute_blocks, permute_lanes


def full(count, *values):
    return [np.full(count, value) for value in values]


def test_every_shuffle_is_a_permutation():
    rng = np.random.default_rng(0)
    for case in range(200):
        count = int(rng.integers(1, 40 if case % 2 else 3000))
        lanes = int(rng.integers(1, count + 1))
        block = int(rng.integers(1, count // lanes + 1))
        index, key = np.arange(count), np.full(count, draw(0, case), np.uint64)
        for order in (
            permute(index, *full(count, count), key),
            permute_blocks(index, *full(count, count, block), key),
            permute_lanes(index, *full(count, count, block, lanes), key),
        ):
            assert np.array_equal(np.sort(order), index), (count, lanes, block)


def test_the_orders_of_a_few_samples_are_about_equally_likely():
    trials = 60_000
    for count, orders in ((3, 6), (4, 24), (5, 120)):
        keys = np.repeat(draw(1, np.arange(trials)), count)
        drawn = permute(np.tile(np.arange(count), trials), np.full(trials * count, count), keys)
        seen = Counter(map(tuple, drawn.reshape(trials, count).tolist()))
        assert len(seen) == orders
        assert max(seen.values()) < 1.5 * min(seen.values())


def test_arrays_and_ints_draw_the_same_bits():
    assert draw(7, np.arange(3), 2**63).tolist() == [draw(7, label, 2**63) for label in range(3)]
    assert draw(0, 0) == 0xE220A8397B1DCDAF  # SplitMix64's first output
