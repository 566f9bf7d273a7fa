import numpy as np
import pytest

from latentcache.buckets.lengths import Clipping


def plain_starts(count, length, rule):
    if rule in ("chunk", "slide:3"):
        return list(range(0, count - length + 1, length if rule == "chunk" else 3))
    wanted = 1 if rule == "head" else int(rule.partition(":")[2])
    return sorted({number * (count - length) // max(wanted - 1, 1) for number in range(wanted)})


@pytest.mark.parametrize("rule", ["head", "chunk", "slide:3", "uniform:1", "uniform:2", "uniform:7"])
def test_clips_equal_those_chosen_one_video_at_a_time(rule):
    random = np.random.default_rng(0)
    for _ in range(30):
        lengths = tuple(sorted(set(random.integers(2, 40, 3).tolist())))
        counts = random.integers(lengths[0], 120, 20) * random.integers(0, 2, 20)
        expected = []
        for position, count in enumerate(counts.tolist()):
            length = max((each for each in lengths if each <= count), default=1)
            expected += [(position, length, start) for start in (plain_starts(count, length, rule) if count else [0])]
        assert list(zip(*Clipping.parse((1, *lengths), rule).choose(counts), strict=True)) == expected


def test_no_inputs_give_no_clips():
    assert [len(column) for column in Clipping.parse((1, 5), "chunk").choose(np.zeros(0, int))] == [0, 0, 0]
