"""The stream's guarantees, for samples whose references differ in number and size."""

import json
import random
from collections import Counter
from itertools import islice

import pytest
import torch

import latentcache as lc
from tests.edits import SQUARE, TALL, WIDE, encode

pytestmark = pytest.mark.filterwarnings("ignore:.*padding")
SHAPES = [[], [WIDE], [WIDE], [TALL], [WIDE, TALL], [TALL, WIDE], [SQUARE] * 3]
BUDGET = 70


def edits(numbers):
    return {n: [(size, 100 + n % 5 + place) for place, size in enumerate(SHAPES[n % 7])] for n in numbers}


def tokens(number):
    """Of the target and the references, at 16 pixels to a token's side."""
    return 16 + sum(-(-width // 16) * -(-height // 16) for width, height in SHAPES[number % 7])


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """Two caches with references and one without, and each sample's stored tensors."""
    root, stored = tmp_path_factory.mktemp("references"), {}
    for name, numbers in {"a": range(30), "b": range(30, 47), "plain": range(49, 84, 7)}.items():
        encode(edits(numbers), root / name, flip=True, shard_megabytes=0.03)
        cache = lc.open(root / name)
        for sample in cache.samples():
            raw = {name: torch.tensor(array)[None].float() for name, array in sample.arrays().items()}
            tensors = {name: cache.snapshot.normalisation.apply(value)[0] for name, value in raw.items()}
            stored[int(sample.described().path)] = tensors
    return {name: root / name for name in ("a", "b", "plain")}, stored


def checked_rows(batch, stored):
    """Check a batch's references, and return its real samples with their flips."""
    numbers, is_pack = list(map(int, batch["paths"])), "tokens" in batch
    for row, (number, flipped) in enumerate(zip(numbers, batch["flipped"].tolist(), strict=True)):
        own = batch["references"][row] if is_pack else [each[row] for each in batch["references"]]
        assert len(own) == len(SHAPES[number % 7])
        for place, reference in enumerate(own):
            torch.testing.assert_close(reference, stored[number][f"reference{place:02}" + ".1" * flipped])
    return [
        (n, flip) for n, flip, real in zip(numbers, batch["flipped"].tolist(), batch["weights"], strict=True) if real
    ]


@pytest.mark.parametrize("seed", range(16))
def test_an_epoch_holds_each_sample_once_through_a_change_of_ranks(caches, seed):
    (locations, stored), chance = caches, random.Random(seed)
    sizes = [{"batch_size": 3}, {"token_budget": BUDGET}, {"token_budget": BUDGET, "pack": True}]
    options = [*sizes, {"token_budget": BUDGET, "same_bucket": False}][seed % 4] | {"seed": seed}
    if seed % 4 < 2:
        options["run_length"] = chance.choice([1, 2])
    names = chance.choice([["a"], ["a", "b"], ["plain", "b"], ["a", "b", "plain"]])
    numbers = [int(path) for name in names for path in lc.open(locations[name]).table()["path"].to_pylist()]
    if chance.random() < 0.5:
        options["where"], numbers = "n % 3 > 0", [number for number in numbers if number % 3]

    def job(ranks, state=None):
        chosen = {name: locations[name] for name in names}
        streams = [lc.LatentStream(chosen, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
        for stream in streams if state else ():
            stream.load_state_dict(state)
        return streams

    def take(streams, steps=None):
        batches = [batch for step in islice(zip(*streams, strict=True), steps) for batch in step]
        if "token_budget" in options:
            assert all(sum(tokens(int(path)) for path in batch["paths"]) <= BUDGET for batch in batches)
        return [row for batch in batches for row in checked_rows(batch, stored)]

    ranks = chance.randint(1, 3)
    streams = job(ranks)
    before = take(streams, chance.randint(1, len(streams[0]) - 1))
    state = json.loads(json.dumps(streams[0].state_dict()))
    rest = take(streams)
    assert take(job(ranks, state)) == rest
    for after in (rest, take(job(ranks % 3 + 1, state))):
        assert Counter(number for number, _ in before + after) == Counter(numbers)


def test_a_budget_counts_the_references_tokens(caches):
    largest = Counter()
    for batch in lc.LatentStream(caches[0]["a"], token_budget=BUDGET):
        cost = tokens(int(batch["paths"][0]))
        largest[cost] = max(largest[cost], len(batch["paths"]))
    assert largest == {cost: BUDGET // cost for cost in map(tokens, range(7))}
    with pytest.raises(lc.LatentCacheError, match=r"64x64\+.* has 28 tokens"):
        lc.LatentStream(caches[0]["a"], token_budget=20, pack=True)


def test_an_epoch_goes_on_when_references_change_its_buckets(tmp_path):
    encode(edits(range(20)), tmp_path)
    stream = lc.LatentStream(tmp_path, 2, new_snapshot="now")
    assert len(set(stream.shapes)) == len(stream.shapes)
    seen = [path for batch in islice(stream, 5) for path in batch["paths"]]
    encode({number: [(SQUARE, 1)] * (number % 3) for number in range(24)}, tmp_path)
    stream.refresh()
    for batch in stream:
        assert all(int(path) % 3 == len(batch["references"]) for path in batch["paths"])
        seen += batch["paths"]
    assert sorted(map(int, seen)) == list(range(24))
