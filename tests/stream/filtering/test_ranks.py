"""Three real gloo ranks: two begin a filtered epoch, and all three finish it. Then they follow a cache that changes."""

import json
import os
import socket
import subprocess
import sys
from collections import Counter

import pytest

from tests.minio import free_port
from tests.stream.filtering.ranks_job import WORLD_SIZE
from tests.stream.filtering.rated import rating
from tests.support import ROOT, needs_gloo

pytestmark = needs_gloo


@pytest.fixture(scope="module")
def results(rated, tmp_path_factory):
    arguments = rated.storage.root, tmp_path_factory.mktemp("changing"), str(free_port())
    command = [sys.executable, "-m", "tests.stream.filtering.ranks_job", *arguments]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([*command, str(rank)], cwd=ROOT, env=settings, stdout=subprocess.PIPE)
        for rank in range(WORLD_SIZE)
    ]
    try:
        return [json.loads(rank.communicate(timeout=300)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_each_selected_sample_comes_as_often_as_it_should_in_equal_steps(results):
    seen = Counter(path for result in results for step in result["before"] + result["after"] for path in step)
    assert seen == {f"{number}.png": 2 if number < 30 else 1 for number in range(90) if rating(number) > 4}
    assert len({len(result["after"]) for result in results}) == 1


def test_one_rank_evaluates_the_filter_for_all(results):
    assert sum(result["evaluated"] for result in results) == 1


def test_a_wrong_filter_stops_every_rank(results):
    assert all("ratng" in result["misspelt"] for result in results)


def test_ranks_must_select_the_same_samples_in_any_words(results):
    assert [result["spellings"] for result in results] == [None] * 3
    errors = [result["disagreeing"] for result in results if result["disagreeing"]]
    assert len(errors) == 2 and all("has a filter that keeps 10 samples" in error for error in errors)


def test_a_rank_may_make_a_stream_alone(results):
    assert results[2]["alone"] == 4


def test_ranks_agree_on_the_snapshot_while_a_writer_is_at_work_and_one_counts_for_all(results):
    changes = [result["changes"] for result in results]
    assert all(each["opened"] == [1] and each["state"] == changes[0]["state"] for each in changes)
    assert changes[0]["state"]["snapshots"] == [2] and sum(each["counted"] for each in changes) == 1
    before, after = ([number for each in changes for number in each[name]] for name in ("before", "after"))
    assert before and sorted(after) == sorted(set(range(10, 80, 2)) - set(before))
    assert ["Call refresh on all ranks at the same step" in each.get("error", "") for each in changes] == [0, 1, 1]
