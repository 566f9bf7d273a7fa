"""Scanning and choosing samples work on any list of units."""

import numpy as np
import pytest

from latentcache.executors import ExecutorOptions, Executors
from latentcache.executors.tasks import Job
from latentcache.pipeline import resolve_options
from latentcache.pipeline.samples import SampleTable
from latentcache.pipeline.scan import Scanner, scan
from latentcache.pipeline.whole_dataset import bucket_lists
from latentcache.sources import open_sources
from tests.caches import SMALL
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
    joined, scanner = {}, Scanner(job, executors)
    for window in (units[:3], units[3:9], units[9:]):
        catalogue = scanner.scan_units(scanner.list_units(window), np.arange(len(window)))
        joined |= ids_and_subsets(SampleTable(job, catalogue, buckets))
    assert len(joined) == 26 and joined == ids_and_subsets(SampleTable(job, whole, buckets))
