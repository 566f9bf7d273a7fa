"""States that the first release saved, and the batches that it gave after them. See order1/record.py."""

import json
import shutil
import tarfile
from itertools import islice

import pyarrow as pa
import pytest

import latentcache as lc
from tests.caches import gc
from tests.stream.order1.record import HERE, open_stream, summarise, what_follows
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:.*padding", "ignore:.*never shows")
CASES = json.loads((HERE / "cases.json").read_text())
FULL = ROOT / "tests/cache/format1-full"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("order1")
    with tarfile.open(HERE / "caches.tar.xz") as archive:
        archive.extractall(root, filter="data")
    yield root
    shutil.rmtree(root)


def on_first_snapshot(case):
    return case | {"options": case["options"] | {"snapshot": 1}}


def assert_as_recorded(actual, recorded):
    assert actual["first"] == recorded["first"]
    assert actual["all"] == recorded["all"]
    assert actual["latents"] == pytest.approx(recorded["latents"], abs=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_a_saved_state_is_followed_by_the_same_batches(root, name):
    case = on_first_snapshot(CASES[name])
    for actual, recorded in zip(what_follows(root, case), case["following"], strict=True):
        assert_as_recorded(actual, recorded)


@pytest.mark.parametrize("name", CASES)
def test_a_new_run_comes_to_the_same_place(root, name):
    case = on_first_snapshot(CASES[name])
    stream = open_stream(root, case, rank=0)
    assert_as_recorded(summarise(islice(stream, case["steps"])), case["before"])
    # A distributed checkpoint refuses to load if today's state has a key that the saved one lacks.
    state = stream.state_dict()
    state["selection"] = state["selection"].partition(" ")[0]  # the options follow, which that release did not save
    assert state | {"checksums": None} == case["state"] | {"checksums": None}


@pytest.mark.parametrize("name", ["by sample", "mixed by weights"])
def test_a_saved_state_fits_a_later_snapshot_with_the_same_shards(root, name):
    case = CASES[name]
    assert open_stream(root, case, rank=0).state_dict()["snapshots"][0] == 2 != case["state"]["snapshots"][0]
    for actual, recorded in zip(what_follows(root, case), case["following"], strict=True):
        assert_as_recorded(actual, recorded)


def test_the_checksum_in_todays_states_never_changes(root):
    assert open_stream(root, CASES["by sample"], rank=0).state_dict()["checksums"] == [
        "c01773257ecf0a2d34b869573b5f57ff"
    ]


def test_saved_states_outlive_an_added_field_and_an_added_column(root, tmp_path):
    for name in ("dogs", "cats"):
        cache = shutil.copytree(root / name, tmp_path / name)
        paths = lc.open(cache).table()["path"]
        lc.add_table(cache, pa.table({"path": paths, "score": range(len(paths))}), on="path")
        lc.add_text(cache, "clip", text_encoder=FULL / "model", model="sd15")
    for case in (CASES["by sample"], CASES["mixed by weights"], CASES["held out"]):
        for options in ({}, {"where": "score >= 0"}):
            following = what_follows(tmp_path, case | {"options": case["options"] | options})
            for actual, recorded in zip(following, case["following"], strict=True):
                assert_as_recorded(actual, recorded)


def test_a_released_state_with_text_embeddings_outlives_a_field_and_their_loss(tmp_path):
    cache = shutil.copytree(FULL / "cache", tmp_path / "cache")
    state = lc.LatentStream(cache, seed=3).state_dict()
    state |= {"step": 2, "cursors": [2], "lanes": [64], "selection": "dd57d22348d6eb45"}
    state |= {"checksums": ["19f6cabeb4cb4055a5c480e6fac73a3e"]}  # as the release gave them, before "2.png"
    lc.add_table(cache, pa.table({"path": ["2.png"], "score": [1]}), on="path")
    lc.drop(cache, "text")
    for snapshot in (1, 2, 3):
        stream = lc.LatentStream(cache, seed=3, snapshot=snapshot)
        stream.load_state_dict(state)
        assert [batch["paths"] for batch in stream] == [["2.png"]]


def test_a_released_state_finishes_its_epoch_after_a_takedown_and_gc(root, tmp_path):
    def rest_of_epoch(cache):
        stream = lc.LatentStream(cache, new_snapshot="now", **CASES["by sample"]["options"])
        stream.load_state_dict(CASES["by sample"]["state"])
        return sorted(key for batch in stream for key in batch["keys"])

    removed, *others = rest_of_epoch(root / "dogs")
    lc.remove(cache := shutil.copytree(root / "dogs", tmp_path / "dogs"), ids=[removed], progress=False)
    gc(cache)
    assert len(others) > 2 and rest_of_epoch(cache) == [key for key in others if key != removed]
