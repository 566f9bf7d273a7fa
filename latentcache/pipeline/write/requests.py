"""Step 3 for the columns made from pixels: the driver cuts the images that have work to do into runs of requests."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from math import ceil
from typing import NamedTuple

import numpy as np

from latentcache.grouping import run_ends, run_starts
from latentcache.hashing import NO_ID, first_words
from latentcache.pipeline.catalogue import Catalogue, ItemText
from latentcache.pipeline.plan.columns import Plan
from latentcache.pipeline.plan.features import FeatureColumn, FeatureSpec
from latentcache.pipeline.plan.latents import LatentColumn
from latentcache.pipeline.samples import SampleSpec, SampleTable
from latentcache.sources import Unit
from latentcache.sources.complete import without_text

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
    features: Mapping[bytes, list[FeatureSpec]]  # by the sample's key

    @property
    def is_video(self) -> bool:
        return self.specs[0].fps > 0


PixelPlan = Plan[LatentColumn] | Plan[FeatureColumn]
_Made = list[tuple[LatentColumn | FeatureColumn, np.ndarray]]  # for each column, which slots of each sample to make


def request_runs(plans: Sequence[PixelPlan], workers: int) -> Iterator[list[Request]]:
    """Runs of whole units in hashed order, so that an archive is read in one pass and shards come shuffled.

    An item comes once, with all that any of the columns lacks of it.
    """
    table = plans[0].column.table
    makers, made = _joined(plans, len(table.samples))
    catalogue, items = table.catalogue, table.samples["item"][makers]
    order = _shuffled_by_unit(catalogue, items)
    items = items[order]
    for run in _runs(items, catalogue.units[items], workers):
        yield _requests(table, makers[order[run]], [(column, slots[order[run]]) for column, slots in made])


def _joined(plans: Sequence[PixelPlan], count: int) -> tuple[np.ndarray, _Made]:
    """The samples that any of the plans has a tensor to make of, in the table's order."""
    is_maker = np.zeros(count, bool)
    for plan in plans:
        is_maker[plan.makers] = True
    makers, made = np.flatnonzero(is_maker), _Made()
    for plan in plans:
        slots = np.zeros((len(makers), plan.made.shape[1]), bool)
        slots[np.searchsorted(makers, plan.makers)] = plan.made
        made.append((plan.column, slots))
    return makers, made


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


def _requests(table: SampleTable, samples: np.ndarray, made: _Made) -> list[Request]:
    """One for each item of these samples. An item has one for each resolution and clip."""
    latents, features = np.zeros((len(samples), table.tensor_ids.shape[1]), bool), defaultdict(list)
    for column, slots in made:
        if isinstance(column, LatentColumn):
            latents = slots
        else:
            for spec in column.to_make(samples, slots):
                features[spec.row.key].append(spec)
    catalogue, specs = table.catalogue, table.specs(samples, latents)
    items_of_samples = table.samples["item"][samples]
    starts, ends = run_starts(items_of_samples), run_ends(items_of_samples)
    items = items_of_samples[starts]
    rows = catalogue.rows[items]
    specs_of_items = [specs[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
    names = [ItemText.name_in(own[0].record) for own in specs_of_items]
    sources, units = _units(catalogue, items)
    pixels = _pixels(rows, table.samples["resized"][samples[ends - 1]])  # the last resolution is the largest
    hashes = rows[list(ROLES)].tolist()
    # All share one mapping, which a task's pickle holds once.
    columns = items.tolist(), names, sources, units, hashes, pixels.tolist(), specs_of_items, repeat(dict(features))
    return list(map(Request, *columns))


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
