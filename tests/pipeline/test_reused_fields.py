"""--reuse brings added fields along."""

import shutil

import pyarrow as pa
import pytest

import latentcache as lc
from tests.caches import encode, faults
from tests.support import make_folder

SCORES = {f"00{number}.png": number + 0.5 for number in range(5)}


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    encode(make_folder(folder / "photos", 6), folder / "cache")
    lc.add_table(folder / "cache", pa.table({"path": [*SCORES], "score": [*SCORES.values()], "tag": [*"abcde"]}))
    return folder


def values(cache, name="score"):
    return {row["path"]: row[name] for row in lc.open(cache).table(["path", name]).to_pylist()}


@pytest.mark.parametrize("options", [{}, {"logvar": True, "resolution": 96}], ids=["same latents", "other latents"])
def test_a_new_cache_has_the_fields_and_does_not_depend_on_the_other(scored, tmp_path, options):
    other = shutil.copytree(scored / "cache", tmp_path / "other")
    summary = encode(scored / "photos", tmp_path / "cache", reuse=other, **options)
    shutil.rmtree(other)
    assert values(tmp_path / "cache") == SCORES | {"005.png": None} and faults(tmp_path / "cache") == []
    assert summary.fields_dropped == 0


def test_only_its_own_samples_and_fields_reach_a_cache(scored, tmp_path):
    source, cache = shutil.copytree(scored / "photos", tmp_path / "photos"), tmp_path / "cache"
    (source / "004.png").unlink()
    encode(source, cache, reuse=scored / "cache")
    assert not lc.open(cache).fields.manifest.absent  # which would hold the name of a file that it was never given

    lc.drop(cache, "tag")
    lc.add_table(cache, pa.table({"path": ["000.png"], "score": [9.0]}))
    shutil.copy(scored / "photos/004.png", source)
    encode(source, cache, reuse=scored / "cache")
    assert values(cache) == SCORES | {"000.png": 9.0, "005.png": None} and [*lc.open(cache).fields.added] == ["score"]
    assert not encode(source, cache, reuse=scored / "cache").published


def test_several_caches_give_values_and_types_that_differ_are_refused_first(scored, tmp_path):
    source, other = shutil.copytree(scored / "photos", tmp_path / "photos"), tmp_path / "other"
    shutil.copy(make_folder(tmp_path / "more", 7) / "006.png", source)
    encode(source, other)
    lc.add_table(other, pa.table({"path": ["000.png", "006.png"], "score": [7, 8]}))
    encode(source, tmp_path / "cache", reuse=[scored / "cache", other])
    assert values(tmp_path / "cache") == SCORES | {"005.png": None, "006.png": 8}

    lc.add_table(other, pa.table({"path": ["000.png"], "tag": [[1]]}))
    with pytest.raises(lc.LatentCacheError, match="The field 'tag' is string in"):
        encode(source, tmp_path / "refused", reuse=[scored / "cache", other])
    assert not list(tmp_path.glob("refused/shards"))
