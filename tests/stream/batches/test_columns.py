"""Features, text columns and the choice of caption."""

import os
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

from latentcache import LatentCacheError, LatentStream
from latentcache.errors import DamageError, UsageError
from tests.stream.batches.handmade import add_feature, add_text, embed, with_old_indexes
from tests.synthetic import Part, description, key, numbers, real, write_cache

pytestmark = pytest.mark.filterwarnings("ignore:.*padding")

FIELDS = {
    "caption": lambda number: f"first {number}\n\n second {number} " if number % 5 else "",
    "long": lambda number: [f"long {number}", None, " ", f"long {number}"][number % 4],
    "alts": lambda number: [f"x {number}", "", None, f"y\n{number}"] if number % 3 else [],
}


def write_captioned(location, count=20, repeats=1, first=0):
    def describe(number, bucket, variants):
        return description(number, bucket, variants) | {"metadata": {n: FIELDS[n](number) for n in ("long", "alts")}}

    parts = [Part(count, repeats=repeats)]
    return write_cache(location, parts, first=first, shard_samples=7, caption=FIELDS["caption"], describe=describe)


@pytest.fixture(scope="module")
def captioned(tmp_path_factory):
    cache = write_captioned(tmp_path_factory.mktemp("captioned"), repeats=150)
    for name, field in (("t5", "caption"), ("t5", "long"), ("same", "alts")):
        cache = add_text(cache, name, field, FIELDS[field], lines=field != "alts")
    return add_text(cache, "clip", "long", FIELDS["long"], encoder="b")


def shown(stream):
    return [pair for batch in stream for pair in zip(numbers(batch), batch["captions"], strict=True)]


def assert_embeddings_follow(batches, encoder="a"):
    for batch in batches:
        for caption, embeds, mask in zip(batch["captions"], batch["prompt_embeds"], batch["prompt_mask"], strict=True):
            assert np.array_equal(embeds[mask], embed(caption, encoder)["prompt_embeds"])


def test_a_mix_follows_its_shares_and_falls_to_the_fields_that_a_sample_has(captioned):
    seen = Counter(shown(LatentStream(captioned, 100, captions={"caption": 1, "long": 3, "alts": 4})))
    expected = {  # out of 150
        7: {FIELDS["caption"](7): 19, "long 7": 56, "x 7": 37.5, "y\n7": 37.5},
        3: {FIELDS["caption"](3): 37.5, "long 3": 112.5},
        5: {"x 5": 75, "y\n5": 75},
        6: {FIELDS["caption"](6): 150},
        15: {"long 15": 150},
    }
    for number, counts in expected.items():
        own = {caption: count for (whose, caption), count in seen.items() if whose == number}
        assert own == pytest.approx(counts, abs=18)
    assert dict(shown(LatentStream(captioned, 100, captions="long"))) == {
        number: f"long {number}" if number % 4 in (0, 3) else "" for number in range(20)
    }


def test_the_choice_is_the_same_on_any_world_size_and_after_a_resume(tmp_path):
    cache, options = write_captioned(tmp_path, 24), {"captions": {"long": 1, "alts": 1, "caption": 1}, "seed": 3}
    whole = LatentStream(cache, 6, **options)
    expected = sorted(shown(whole))
    assert sorted(shown(whole)) != expected  # the next epoch chooses anew
    first = LatentStream(cache, 6, **options)
    seen = shown(islice(first, 2))
    for rank in range(3):
        resumed = LatentStream(cache, 2, rank=rank, world_size=3, **options)
        resumed.load_state_dict(first.state_dict())
        seen += shown(resumed)
    assert sorted(seen) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"captions": {"caption": 1, "long": 1, "alts": 1}, "caption_dropout": 0.1},
        {"captions": {"caption": 1, "long": 1, "alts": 1}, "pick_line": True},
        {"pick_line": True},
        {"captions": "alts"},
    ],
)
def test_embeddings_follow_the_choice(captioned, options):
    batches = list(islice(pickle.loads(pickle.dumps(LatentStream(captioned, 50, text="t5", **options))), 8))
    assert_embeddings_follow(batches)
    assert shown(batches) == shown(islice(LatentStream(captioned, 50, **options), 8))
    assert len(set(shown(batches))) > 25


def test_text_names_the_column(captioned):
    assert_embeddings_follow(islice(LatentStream(captioned, 20, text="clip", captions="long"), 2), "b")
    assert "prompt_embeds" not in next(iter(LatentStream(captioned)))


def test_what_cannot_be_served_names_the_command(tmp_path):
    cache = add_text(write_captioned(tmp_path / "my cache"), "t5", "long", FIELDS["long"])
    quote = '"' if os.name == "nt" else "'"
    command = f"latentcache add-text {quote}{cache.storage.root}{quote}"
    refusals = {
        f"`{command} t5`": {"text": "t5"},
        f"`{command} t5 --of alts`": {"text_embeddings": True, "captions": {"long": 1, "alts": 1}},
        f"`{command} t5 --of long --lines`": {"text": "t5", "captions": "long", "pick_line": True},
        "no text column 't6', only 't5'": {"text": "t6"},
        "no field of text named 'lung', only 'long', 'caption', 'alts'": {"captions": {"caption": 1, "lung": 1}},
        "no feature 't5'. Encode it with --features t5=MODEL": {"features": "t5"},
    }
    for message, options in refusals.items():
        with pytest.raises(UsageError) as raised:
            LatentStream(cache, **options)
        assert message in str(raised.value)


def test_a_stale_embedding_is_never_served(tmp_path):
    cache = add_text(write_captioned(tmp_path), "t5", "long", lambda n: "older" if n == 8 else FIELDS["long"](n))
    stream = LatentStream(cache, 2, text="t5", captions="long", shuffle=False, max_damaged=9)
    with pytest.raises(LatentCacheError, match=f"no value for sample {key(8).hex()}.*add-text .* t5 --of long"):
        list(stream)
    assert stream.step == 4


def test_a_cache_without_a_field_shows_its_others_in_a_mix(tmp_path):
    rich = write_captioned(tmp_path / "rich", 8)
    for field in ("caption", "long"):
        rich = add_text(rich, "text", field, FIELDS[field])
    plain = add_text(write_cache(tmp_path / "plain", [Part(8)], first=8), "text", "caption", "caption {}".format)
    batches = list(LatentStream([rich, plain], 4, captions={"caption": 1, "long": 9}))
    assert_embeddings_follow(batches)
    assert all(caption == f"caption {number}" for number, caption in shown(batches) if number >= 8)
    with pytest.raises(UsageError, match="plain has no field of text named 'long'"):
        LatentStream([rich, plain], captions="long")


def grid(number, variant):
    return np.full((2 + (number >= 9), 3), 100 * number + variant, np.float16)


@pytest.fixture
def featured(tmp_path):
    cache = write_cache(tmp_path / "featured", [Part(9), Part(4, (16, 48))], variants=11, shard_samples=3)
    return add_feature(add_feature(cache, "grid", grid), "count", lambda n, variant: np.array(n + variant, np.int32))


def test_features_are_those_of_the_shown_variant(featured):
    variants = set()
    stream = LatentStream(with_old_indexes(featured, [1]), 4, features=["grid", "count"], dtype=torch.float64)
    for batch in [batch for _ in range(6) for batch in stream]:
        pairs = list(zip(numbers(batch), batch["crop_top_left"][:, 0].tolist(), strict=True))
        grids, counts = batch["features"]["grid"], batch["features"]["count"]
        assert np.array_equal(grids, [grid(*pair) for pair in pairs]) and counts.tolist() == list(map(sum, pairs))
        assert (grids.dtype, counts.dtype) == (torch.float64, torch.int32)
        variants.update(variant for _, variant in pairs)
    assert len(variants) == 11
    assert "features" not in next(iter(LatentStream(featured)))


def test_a_damaged_feature_has_weight_0_and_its_buckets_shape(featured, tmp_path):
    (tmp_path / "featured" / featured.column_shard(0, featured.snapshot.column("grid")).tar).unlink()
    with pytest.raises(DamageError, match="features/"):
        list(LatentStream(featured, features="grid"))
    batches = list(LatentStream(featured, features="grid", shuffle=False, max_damaged=3, read_ahead_mb=1))
    assert sorted(real(batches)) == list(range(3, 13))
    assert all(batch["features"]["grid"].shape[1:] == grid(numbers(batch)[0], 0).shape for batch in batches)


def test_a_lacking_feature_is_refused_unless_its_samples_are_not_read(tmp_path):
    cache = write_cache(tmp_path, [Part(4, subset="a"), Part(4, subset="b")])
    cache = add_feature(cache, "grid", grid, without=[5, 6])
    with pytest.raises(LatentCacheError, match=r"'grid' .* has no value for 2 of the samples.*--features grid="):
        LatentStream(cache, features="grid")
    assert sorted(real(LatentStream(cache, features="grid", subsets="a"))) == [0, 1, 2, 3]


def test_features_that_cannot_share_a_batch_are_refused(tmp_path, featured):
    other = add_feature(write_cache(tmp_path / "other", [Part(2)], first=8), "grid", grid, version=2)
    with pytest.raises(UsageError, match="different features named 'grid'"):
        LatentStream([featured, other], features="grid")
    with pytest.raises(LatentCacheError, match=r"'grid' is both \(2, 3\) .* and \(3, 3\)"):
        list(LatentStream(other, 2, features="grid"))
