"""Step 3 for the latents, on the driver: cut the images whose tensors no donor has into runs of requests."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

import numpy as np

from latentcache.grouping import run_ends, run_starts
from latentcache.hashing import NO_ID, first_words
from latentcache.pipeline.plan.columns import Plan
from latentcache.pipeline.plan.latents import LatentColumn
from latentcache.pipeline.plan.samples import SampleSpec, SampleTable
from latentcache.pipeline.scan.catalogue import Catalogue, ItemText
from latentcache.sources import Unit
from latentcache.sources.partners import without_text

ROLES = ("content", "mask", "pair")  # an item's files, by their columns in the catalogue
UNCOUNTED_PIXELS = 1 << 22  # a thread decodes and resizes this many without asking the memory budget
_SAMPLES_PER_TASK = 512
_TASKS_PER_WORKER = 8  # at least, so that workers end together


class Request(NamedTuple):
    """One item, and the samples to make of it."""

    item: int
    name: str
    source: int
    unit: Unit
    hashes: tuple[bytes, ...]  # in the order of ROLES
    pixels: int  # before and after resizing
    specs: list[SampleSpec]


def request_runs(plan: Plan[LatentColumn], workers: int) -> Iterator[list[Request]]:
    """Runs of whole units in hashed order, so that an archive is read in one pass and shards come shuffled."""
    catalogue = plan.table.catalogue
    items = plan.table.samples["item"][plan.makers]
    order = _shuffled_by_unit(catalogue, items)
    items = items[order]
    for run in _runs(items, catalogue.units[items], workers):
        yield _requests(plan.table, plan.makers[order[run]], plan.made[order[run]])


def _shuffled_by_unit(catalogue: Catalogue, items: np.ndarray) -> np.ndarray:
    """An order in which units follow the hash of their first item's name, and each keeps its items in turn."""
    first_items = np.searchsorted(catalogue.units, catalogue.units[items])
    unit_ranks = first_words(catalogue.rows["name"])[first_items]
    return np.lexsort((items, unit_ranks))


def _runs(items: np.ndarray, units: np.ndarray, workers: int) -> Iterator[slice]:
    """Each run ends with a unit.

    Only an archive larger than one worker's share is cut between items, at the price of one pass for each worker.
    """
    total = len(items)
    even_size = total if workers == 1 else total // (_TASKS_PER_WORKER * workers)
    size = max(1, min(even_size, _SAMPLES_PER_TASK))
    share = max(size, ceil(total / workers))
    unit_ends, item_ends = run_ends(units), run_ends(items)

    def first_end(ends: np.ndarray, at_least: int) -> int:
        return int(ends[np.searchsorted(ends, min(at_least, total))])

    start = 0
    while start < total:
        stop = min(first_end(unit_ends, start + size), first_end(item_ends, start + share))
        yield slice(start, stop)
        start = stop


def _requests(table: SampleTable, samples: np.ndarray, made: np.ndarray) -> list[Request]:
    """One for each item of these samples. An item has several where there are several resolutions."""
    catalogue, specs = table.catalogue, table.specs(samples, made)
    items_of_samples = table.samples["item"][samples]
    starts, ends = run_starts(items_of_samples), run_ends(items_of_samples)
    items = items_of_samples[starts]
    rows = catalogue.rows[items]
    specs_of_items = [specs[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
    names = [ItemText.name_in(own[0].record) for own in specs_of_items]
    sources, units = _units(catalogue, items)
    pixels = _pixels(rows, table.samples["resized"][samples[ends - 1]])  # the last resolution is the largest
    hashes = rows[list(ROLES)].tolist()
    return list(map(Request, items.tolist(), names, sources, units, hashes, pixels.tolist(), specs_of_items))


def _units(catalogue: Catalogue, items: np.ndarray) -> tuple[list[int], list[Unit]]:
    """Each item's source and unit. The texts are in the specs, so the units need not name them."""
    positions, unit_of_item = np.unique(catalogue.units[items], return_inverse=True)
    sources = catalogue.unit_list.sources(positions)
    units = catalogue.unit_list.units(positions)
    bare = [without_text(catalogue.sources[source], unit) for source, unit in zip(sources.tolist(), units, strict=True)]
    return sources[unit_of_item].tolist(), [bare[unit] for unit in unit_of_item.tolist()]


def _pixels(rows: np.ndarray, resized: np.ndarray) -> np.ndarray:
    """The size of a mask or a pair is not in the catalogue, so an item that has one counts as large."""
    pixels = rows["width"].astype(np.int64) * rows["height"] + resized.prod(axis=1, dtype=np.int64)
    has_partner = (rows["mask"] != NO_ID) | (rows["pair"] != NO_ID)
    return np.where(has_partner, UNCOUNTED_PIXELS, pixels)
