"""A new cache hides its source's order, and a small one does not depend on how it was made."""

from itertools import pairwise

import numpy as np
import pytest

import latentcache as lc
from latentcache.pipeline.latents import _LooseSamples, _merge_small
from latentcache.pipeline.plan import Kept
from tests.caches import encode, faults
from tests.sources.datasets import encoded, tar
from tests.support import picture

COUNT = 300


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tars")
    for part in np.array_split(range(COUNT), 3):
        (folder / f"{part[0]}.tar").write_bytes(tar({f"{n}.png": encoded(picture(16, 16, n)) for n in part}))
    return folder


def numbers(paths):
    return [int(path.rpartition("/")[2].removesuffix(".png")) for path in paths]


def test_neighbours_in_a_shard_are_strangers_and_features_stay_beside_them(tars, tmp_path):
    colour = lc.Feature(lambda pixels: pixels.mean((2, 3)), 1)
    encode(tars, tmp_path, buckets="16x16", shard_megabytes=0.6, features={"colour": colour})
    cache = lc.open(tmp_path)
    stored = numbers(cache.table()["path"].to_pylist())
    assert len(cache.shards) > 1 and sorted(stored) == list(range(COUNT)) and faults(tmp_path) == []
    assert np.mean([abs(one - other) == 1 for one, other in pairwise(stored)]) < 0.06
    for batch in lc.LatentStream(cache, 100, features="colour"):
        expected = [np.asarray(picture(16, 16, n)).mean((0, 1)) / 255 for n in numbers(batch["paths"])]
        np.testing.assert_allclose(batch["features"]["colour"], expected, atol=1e-3)


def test_two_encodes_of_a_small_dataset_stream_alike(tars, tmp_path):
    options = {"buckets": "16x16", "shard_megabytes": 2}
    encode(tars, tmp_path / "at once", **options)
    encode(tars, tmp_path / "in pieces", checkpoint_seconds=0.001, batch_size=70, threads=2, **options)
    first, second = ([b["keys"] for b in lc.LatentStream(tmp_path / name, 8)] for name in ("at once", "in pieces"))
    assert first == second and len(first) == 38


def test_pieces_that_fit_one_new_shard_are_joined_however_large():
    pieces = {Kept(None, np.arange(count), settled=False): count / 100 for count in (70, 20)}
    assert _merge_small(_LooseSamples(0, 0), pieces).samples == 90
    next(iter(pieces)).settled = True
    assert _merge_small(_LooseSamples(0, 0), pieces).samples == 0
