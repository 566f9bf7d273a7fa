"""Scanning and choosing samples work on any list of units, and take their settings from each item's group."""

import pytest

from latentcache.executors import ExecutorOptions, Executors
from latentcache.executors.tasks import Job
from latentcache.pipeline import resolve_options
from latentcache.pipeline.samples import ChosenSamples, SampleTable, SubsetSettings
from latentcache.pipeline.scan import Scanner, scan
from latentcache.pipeline.whole_dataset import bucket_lists
from latentcache.sources import open_sources
from tests.caches import SMALL
from tests.clips import write_video
from tests.support import make_folder


@pytest.fixture
def executors():
    with Executors(ExecutorOptions("inline")) as executors:
        yield executors


def job_of(sources, **given):
    options = resolve_options(sources, SMALL | given)
    return Job(open_sources(sources, options.source_options), options)


def ids_and_subsets(table):
    subsets = [table.subsets[number] for number in table.samples["subset"]]
    return dict(zip(table.samples["id"].tolist(), subsets, strict=True))


def test_windows_of_units_give_the_samples_of_the_whole(tmp_path, executors):
    sources = [make_folder(tmp_path / "a", 7), make_folder(tmp_path / "b", 6, first=5)]
    job = job_of(sources, resolution=[48, 64], validation=0.3, flip=True)
    whole = scan(job, executors.serving(job))
    buckets = bucket_lists(job.options, whole, {})
    units = [(number, unit) for number, source in enumerate(job.sources) for unit in source.units()]
    joined = {}
    for window in (units[:3], units[3:9], units[9:]):
        joined |= ids_and_subsets(SampleTable(job, Scanner(job, executors).scan_units(window), buckets))
    assert len(joined) == 26 and joined == ids_and_subsets(SampleTable(job, whole, buckets))


def test_each_group_is_cut_and_sized_by_its_own_settings(tmp_path, executors):
    sources = [make_folder(tmp_path / name, 1, sizes=[(64, 64)]) for name in ("large", "long")]
    for source in sources:
        write_video(source / "video.mp4", 32, fps=16)
    own = {
        "large": {"resolution": 64, "frames": [1, 5], "fps": 16, "clips": "head"},
        "long": {"resolution": 32, "frames": [5], "fps": 8, "clips": "chunk"},
    }
    job = job_of(sources, resolution=[32, 64], frames=[1, 5], fps=16)
    catalogue = scan(job, executors.serving(job))
    settings = {name: SubsetSettings.of(job_of(sources, **given).options) for name, given in own.items()}
    buckets = bucket_lists(job.options, catalogue, {})
    chosen = ChosenSamples(job.options, catalogue, buckets, lambda group: settings[group.name])
    found = [
        (catalogue.name(row["item"]), chosen.subsets[row["subset"]].resolution, row["frames"], row["start"], row["fps"])
        for row in chosen.samples
    ]
    assert found == [
        *[("long/video.mp4", 32, 5, start, 8) for start in (0, 5, 10)],
        ("large/000.png", 64, 1, 0, 0),
        ("large/video.mp4", 64, 5, 0, 16),
    ]
    assert [skip.path for skip in chosen.skips] == ["long/000.png"]
