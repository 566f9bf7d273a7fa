"""The pass over images and videos, which computes latents, masks and features.

The driver cuts the work into tasks, and a task reads its items. `crops.py` decodes and cuts them on several threads,
and `crop_encoder.py` runs the models and writes the samples.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, repeat
from math import ceil
from operator import attrgetter

import numpy as np

from latentcache.arrays import run_ends, run_starts
from latentcache.errors import BadInputError
from latentcache.executors.tasks import KILLED_WORKER, Job, Task, Worker, pieces
from latentcache.hashing import NO_ID, first_words
from latentcache.pipeline.catalogue import Catalogue, ItemText
from latentcache.pipeline.crop_encoder import CropEncoder, Models
from latentcache.pipeline.crops import CHANGED, GROUP_BYTES, ROLES, UNCOUNTED_PIXELS, Cropper, ReadItem, Request
from latentcache.pipeline.features import FeatureColumn
from latentcache.pipeline.latents import LatentColumn
from latentcache.pipeline.plan import Plan
from latentcache.pipeline.samples import Failure, SampleTable
from latentcache.pipeline.variants import Variants
from latentcache.pipeline.worker import ModelPass, Outcome
from latentcache.sources import Item, Unit
from latentcache.storage.inputs import content, lasting

_SAMPLES_PER_TASK = 512
_TASKS_PER_WORKER = 8  # at least, so that workers end together
_GROUP_IMAGES = 32
_GROUPS_PER_THREAD = 4  # at least, so that threads end together

_ImagePlan = Plan[LatentColumn] | Plan[FeatureColumn]
_WantedSlots = dict[LatentColumn | FeatureColumn, np.ndarray]  # for each sample and slot, whether to compute it


# On the driver


def _encode_tasks(plans: Sequence[_ImagePlan], workers: int) -> Iterator[EncodeTask]:
    """Return the tasks that compute what the latents and any features lack."""
    # One model under two names has one set of stored tensors. It is run once, and the other column copies.
    plans = list({plan.stored: plan for plan in plans if len(plan.rows_to_make)}.values())
    columns = [plan.column for plan in plans]
    models = Models(
        vae=any(isinstance(column, LatentColumn) for column in columns),
        features=tuple(column.feature.name for column in columns if isinstance(column, FeatureColumn)),
    )
    return (EncodeTask(requests, columns[0].table.variants, models) for requests in request_runs(plans, workers))


IMAGE_PASS = ModelPass("Encoding", "images", _encode_tasks, reads_images=True)


def request_runs(plans: Sequence[_ImagePlan], workers: int) -> Iterator[list[Request]]:
    """Yield runs of whole units in hashed order, so that an archive is read in one pass and shards come shuffled.

    An item comes once, with all that any of the columns lacks of it.
    """
    table = plans[0].column.table
    samples, wanted = _join_plans(plans, len(table.samples))
    catalogue, items = table.catalogue, table.samples["item"][samples]
    order = _shuffled_by_unit(catalogue, items)
    items = items[order]
    for run in _runs(items, catalogue.units[items], workers):
        chosen = order[run]
        yield _requests(table, samples[chosen], {column: slots[chosen] for column, slots in wanted.items()})


def _join_plans(plans: Sequence[_ImagePlan], count: int) -> tuple[np.ndarray, _WantedSlots]:
    """Return the samples that lack a tensor in any of the plans, in the table's order, and which slots they lack."""
    lacks = np.zeros(count, bool)
    for plan in plans:
        lacks[plan.rows_to_make] = True
    samples, wanted = np.flatnonzero(lacks), _WantedSlots()
    for plan in plans:
        slots = np.zeros((len(samples), plan.slots_to_make.shape[1]), bool)
        slots[np.searchsorted(samples, plan.rows_to_make)] = plan.slots_to_make
        wanted[plan.column] = slots
    return samples, wanted


def _shuffled_by_unit(catalogue: Catalogue, items: np.ndarray) -> np.ndarray:
    """Return an order in which units follow the hash of their first item's name, and each keeps its items in turn."""
    first_items = np.searchsorted(catalogue.units, catalogue.units[items])
    unit_ranks = first_words(catalogue.rows["name"])[first_items]
    return np.lexsort((items, unit_ranks))


def _runs(items: np.ndarray, units: np.ndarray, workers: int) -> Iterator[slice]:
    """Cut samples into runs that each end with a unit.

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


def _requests(table: SampleTable, samples: np.ndarray, wanted: _WantedSlots) -> list[Request]:
    """Return a request for each item of these samples. An item has a sample for each resolution and clip."""
    latent_slots = np.zeros((len(samples), table.tensor_ids.shape[1]), bool)
    features = defaultdict(list)
    for column, slots in wanted.items():
        if isinstance(column, LatentColumn):
            latent_slots = slots
        else:
            for spec in column.specs_to_compute(samples, slots):
                features[spec.row.key].append(spec)
    catalogue, specs = table.catalogue, table.specs(samples, latent_slots)

    items_of_samples = table.samples["item"][samples]
    starts, ends = run_starts(items_of_samples), run_ends(items_of_samples)
    items = items_of_samples[starts]
    rows = catalogue.rows[items]
    specs_of_items = [specs[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
    names = [ItemText.name_in(own[0].record) for own in specs_of_items]
    sources, units = _units(catalogue, items)
    pixels = _pixels(rows, table.samples["resized"][samples[ends - 1]])  # the last resolution is the largest
    hashes = rows[list(ROLES)].tolist()
    shared_features = repeat(dict(features))  # a task's pickle holds it once
    fields = items.tolist(), names, sources, units, hashes, pixels.tolist(), specs_of_items, shared_features
    return list(map(Request, *fields, rows["mask_moves"].tolist()))


def _units(catalogue: Catalogue, items: np.ndarray) -> tuple[list[int], list[Unit]]:
    """Return each item's source and unit. The texts are in the specs, so the units need not name them."""
    positions, unit_of_item = np.unique(catalogue.units[items], return_inverse=True)
    sources = catalogue.unit_list.sources(positions)
    units = catalogue.unit_list.units(positions)
    bare = [catalogue.sources[source].without_text(unit) for source, unit in zip(sources.tolist(), units, strict=True)]
    return sources[unit_of_item].tolist(), [bare[unit] for unit in unit_of_item.tolist()]


def _pixels(rows: np.ndarray, resized: np.ndarray) -> np.ndarray:
    """Count each item's pixels. The sizes of its other files are not at hand, so an item with one counts as large."""
    pixels = rows["width"].astype(np.int64) * rows["height"] + resized.prod(axis=1, dtype=np.int64)
    has_other_file = (rows["mask"] != NO_ID) | (rows["pair"] != NO_ID) | (rows["references"] > 0)
    return np.where(has_other_file, UNCOUNTED_PIXELS, pixels)


# On a worker


@dataclass
class EncodeTask(Task[Outcome]):
    """Reads some items. It returns once their crops are queued, so the device stays busy from task to task."""

    requests: list[Request]
    variants: Variants
    models: Models  # the same for all tasks of one pass

    def run(self, worker: Worker) -> Outcome:
        encoder = worker.model(CropEncoder, self.models)
        cropper = Cropper(encoder, self.variants)
        worker.run_all(partial(cropper.prepare, group) for group in self._groups(worker))
        return encoder.outcome()

    def split(self) -> Sequence[EncodeTask]:
        return [replace(self, requests=requests) for requests in pieces(self.requests)]

    def give_up(self, job: Job) -> Outcome:
        return Outcome(failures={self.requests[0].item: Failure(KILLED_WORKER, None)})

    def _groups(self, worker: Worker) -> Iterator[Iterable[ReadItem]]:
        """Yield what one decoding thread takes at a time: a video, a large image, or several small ones."""
        # A stop loses the groups in hand, so none is larger than a batch that the caller has chosen.
        even_size = len(self.requests) // (_GROUPS_PER_THREAD * worker.threads)
        most = min(_GROUP_IMAGES, worker.job.run.batch_size or _GROUP_IMAGES, even_size)
        group: list[Iterable[ReadItem]] = []
        pixels = size = 0
        for request, reading, held_bytes in self._reads(worker.job):
            if request.is_video:
                yield reading
                continue
            group.append(reading)
            pixels += request.pixels
            size += held_bytes
            if len(group) >= most or pixels >= UNCOUNTED_PIXELS or size >= GROUP_BYTES:
                yield chain.from_iterable(group)
                group, pixels, size = [], 0, 0
        if group:
            yield chain.from_iterable(group)

    def _reads(self, job: Job) -> Iterator[tuple[Request, Iterable[ReadItem], int]]:
        """Yield each request, an iterable of its one item, and the bytes that this holds.

        An archive is read here, in one pass. A single file is not read until its thread asks for it.
        """
        for _, of_one_unit in groupby(self.requests, key=attrgetter("source", "unit")):
            requests = list(of_one_unit)
            if len(requests) == 1:
                yield requests[0], _read_unit(job, requests), 0
                continue
            for request, item, seconds in _read_unit(job, requests):
                held_bytes = len(item.image) if isinstance(item.image, bytes) else 0
                yield request, [(request, item, seconds)], held_bytes


def _read_unit(job: Job, requests: list[Request]) -> Iterator[ReadItem]:
    """Yield the requested items of one unit. One that has gone comes with a problem."""
    unread = {request.name: request for request in requests}
    source, started = job.sources[requests[0].source], time.perf_counter()
    for item in source.read(requests[0].unit, set(unread)):
        if request := unread.pop(item.name, None):
            held = _hold_files(item, request) if source.is_custom else item
            yield request, held, time.perf_counter() - started
            if not unread:
                return
            started = time.perf_counter()
    for request in unread.values():
        yield request, Item(request.name, problem=CHANGED), 0.0


def _hold_files(item: Item, request: Request) -> Item:
    """Read or open an item's files now. A custom source's may be temporary, and gone once it moves on."""
    if item.problem:
        return item
    hold = lasting if request.is_video else content
    try:
        mask, pair = (None if file is None else hold(file) for file in (item.mask, item.pair))
        references = list(map(content, item.references or ()))
        return replace(item, image=hold(item.image), mask=mask, pair=pair, references=references)
    except BadInputError as error:
        return Item(item.name, problem=str(error))
