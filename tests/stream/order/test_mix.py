"""Choosing and mixing subsets and caches."""

from collections import Counter
from dataclasses import replace
from itertools import islice, permutations

import pytest

from latentcache import LatentCacheError, LatentStream
from latentcache.errors import UsageError
from latentcache.normalisation import Normalisation
from tests.synthetic import Part, assert_same, assert_true_latents, publish, real, write_cache


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    parts = [
        Part(4, subset="dog", repeats=3),
        Part(12, subset="dogs"),
        Part(8, (16, 16), subset="dogs"),
        Part(5, subset="dog/validation", repeats=3),
    ]
    return write_cache(tmp_path_factory.mktemp("subsets"), parts)


def subsets(stream):
    return Counter(name for batch in stream for name in batch["subsets"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"dog": 12, "dogs": 20}),
        ({"subsets": "dog"}, {"dog": 12}),
        ({"repeats": {"dog": 1, "dogs": 0.5}}, {"dog": 4, "dogs": 10}),
        ({"repeats": {"dog": 0}}, {"dogs": 20}),
        ({"subsets": ["dogs"], "repeats": {"dog": 2}}, {"dogs": 20}),
        ({"weights": {"dog": 1, "dogs": 1}}, {"dog": 20, "dogs": 20}),
        ({"weights": {"dog": 0.1, "dogs": 0.9}}, {"dog": 12, "dogs": 108}),
        ({"weights": {"dog": 0, "dogs": 2}}, {"dogs": 20}),
        ({"validation": True}, {"dog/validation": 5}),
        ({"validation": True, "subsets": "dog"}, {"dog/validation": 5}),
    ],
    ids=str,
)
def test_an_epoch_holds_what_was_asked_for(cache, options, expected):
    assert subsets(LatentStream(cache, 4, **options)) == expected


def test_repeats_are_exact_for_each_sample(cache):
    assert Counter(real(LatentStream(cache, 4))) == {number: 3 if number < 4 else 1 for number in range(24)}


def test_validation_gives_the_same_batches_on_every_pass(cache):
    stream = LatentStream(cache, 2, validation=True)
    first = list(stream)
    assert_same(islice(stream, 2), first[:2])  # as Lightning's sanity check leaves it
    assert_same(stream, first)


def test_a_wrong_choice_names_the_right_ones(cache, plain):
    with pytest.raises(UsageError, match=r"no subset 'cat'\. Choose from 'dog', 'dogs'"):
        LatentStream(cache, subsets="cat")
    with pytest.raises(UsageError, match="weights lacks the subset 'dogs'"):
        LatentStream(cache, weights={"dog": 1})
    with pytest.raises(UsageError, match="--validation"):
        LatentStream(plain, validation=True)
    with pytest.raises(LatentCacheError, match="No sample"):
        LatentStream(cache, weights={"dog": 0, "dogs": 0})


def test_several_caches_mix_by_label(tmp_path):
    write_cache(tmp_path / "instance", [Part(2)], kinds=("latent", "mask"))
    write_cache(tmp_path / "class", [Part(6), Part(4, (16, 16))], first=2)
    listed = list(LatentStream([tmp_path / "instance", tmp_path / "class"], 4, weights={"instance": 1, "class": 1}))
    assert Counter(real(listed)) == {number: 5 if number < 2 else 1 for number in range(12)}
    assert_true_latents(listed)
    for batch in listed:
        assert [bool(mask.eq(1).all()) for mask in batch["masks"]] == [n == "class/default" for n in batch["subsets"]]
    labelled = LatentStream({"a": tmp_path / "instance", "b": tmp_path / "class"}, 4, repeats={"a/default": 2})
    assert subsets(labelled) == {"a/default": 4, "b/default": 10}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": 8}, "differ in channels"),
        ({"normalisation": Normalisation()}, "differ in normalisation"),
        ({"kinds": ("latent", "pair")}, "differ in pairs"),
        ({"text": True}, "no text embeddings"),
    ],
)
def test_caches_that_do_not_match_cannot_mix(tmp_path, plain, options, message):
    with pytest.raises(UsageError, match=message):
        LatentStream([plain, write_cache(tmp_path, [Part(1)], **options)])


def test_caches_of_two_families_with_one_vae_ask_which_is_meant(tmp_path):
    for model in ("flux1", "z-image"):
        cache = write_cache(tmp_path / model, [Part(2)])
        publish(tmp_path / model, replace(cache.snapshot, model=model), cache.shards)
    for caches in permutations([tmp_path / "flux1", tmp_path / "z-image"]):
        with pytest.raises(UsageError, match="pass model='flux1' or model='z-image'"):
            LatentStream(caches)
        assert {batch["model"] for batch in LatentStream(caches, model="z-image")} == {"z-image"}
    with pytest.raises(UsageError, match="model must be 'flux1', not 'sdxl'"):
        LatentStream(tmp_path / "flux1", model="sdxl")
