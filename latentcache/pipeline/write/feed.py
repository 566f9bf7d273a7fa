"""Step 3, before the device: cut the images whose tensors no donor has into tasks, and read them."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby

import numpy as np

from latentcache.errors import BadInputError
from latentcache.executors.job import Job
from latentcache.executors.tasks import KILLED_WORKER, Task, Worker, pieces
from latentcache.pipeline.plan.samples import Failure, SampleSpec
from latentcache.pipeline.plan.shards import Plan
from latentcache.pipeline.plan.variants import Variants
from latentcache.pipeline.write.encoding import Encoding, Outcome
from latentcache.pipeline.write.preparing import CHANGED, GROUP_BYTES, ROLES, UNCOUNTED_PIXELS, Found, Request, prepare
from latentcache.pipeline.write.slots import Slots
from latentcache.sources import Item, Unit
from latentcache.sources.partners import is_custom, without_text
from latentcache.storage.inputs import content

_SAMPLES_PER_TASK = 512
_GROUP_IMAGES = 32
_first_value = json.JSONDecoder().raw_decode


def encode_tasks(plan: Plan, workers: int) -> Iterator[EncodeTask]:
    """Runs of whole units in hashed order, so that an archive is read in one pass and shards come shuffled."""
    wanted, catalogue = plan.wanted, plan.wanted.catalogue
    items = wanted.samples["item"][plan.makers]
    names = np.ascontiguousarray(catalogue.rows["name"]).view("<u8")[::2]
    units = catalogue.units[items]
    order = np.lexsort((items, names[np.searchsorted(catalogue.units, units)]))
    items, units = items[order], units[order]
    size = min(_SAMPLES_PER_TASK, max(1, len(order) // (8 * workers) if workers > 1 else len(order)))
    # An archive larger than one worker's share is shared out, at the price of one pass for each worker.
    share = max(size, -(-len(order) // workers))
    unit_ends, item_ends = (np.flatnonzero(np.diff(values, append=-1)) + 1 for values in (units, items))
    start = 0
    while start < len(order):
        limits = (unit_ends, size), (item_ends, share)
        stop = min(int(ends[np.searchsorted(ends, min(start + count, len(order)))]) for ends, count in limits)
        chosen = order[start:stop]
        orders = wanted.orders(plan.makers[chosen], plan.made[chosen])
        yield EncodeTask(list(_requests(plan, items[start:stop], orders)), wanted.variants)
        start = stop


def _requests(plan: Plan, items: np.ndarray, orders: list[SampleSpec]) -> Iterator[Request]:
    catalogue = plan.wanted.catalogue
    listing, previous, source, unit = catalogue.listing, -1, 0, Unit("")
    starts = np.flatnonzero(np.diff(items, prepend=-1))
    stops, items = np.append(starts[1:], len(items)), items[starts]
    columns = starts, stops, items, catalogue.units[items], catalogue.rows[list(ROLES)][items]
    for start, stop, item, position, hashes in zip(*(column.tolist() for column in columns), strict=True):
        if position != previous:
            previous, source = position, listing.source(position)
            unit = without_text(catalogue.sources[source], listing.unit(position))
        name = _first_value(orders[start].record.decode(), 1)[0]  # the record's metadata may be megabytes
        yield Request(item, name, source, unit, hashes, orders[start:stop])


@dataclass
class EncodeTask(Task):
    """Returns once its images are queued for the device, which therefore stays busy from task to task."""

    requests: list[Request]
    variants: Variants

    def run(self, worker: Worker) -> Outcome:
        encoding = worker.model(Encoding)
        worker.run_all(self._calls(worker, encoding))
        return encoding.outcome()

    def split(self) -> Sequence[Task]:
        return [EncodeTask(requests, self.variants) for requests in pieces(self.requests)]

    def give_up(self, job: Job) -> Outcome:
        return Outcome(failures={self.requests[0].item: Failure(KILLED_WORKER, None)})

    def _calls(self, worker: Worker, encoding: Encoding) -> Iterator[Callable[[], None]]:
        """One for each large image, and one for each group of small ones."""
        # A stop loses the groups in hand, so none is larger than a batch that the caller has chosen.
        most = min(_GROUP_IMAGES, worker.job.batch_size or _GROUP_IMAGES, len(self.requests) // (4 * worker.threads))
        slots = Slots(self.variants)
        group: list[Iterable[Found]] = []
        pixels = size = 0
        for request, found, held in self._reads(worker.job):
            group.append(found)
            pixels, size = pixels + request.pixels, size + held
            if len(group) >= most or pixels >= UNCOUNTED_PIXELS or size >= GROUP_BYTES:
                yield partial(prepare, encoding, slots, chain.from_iterable(group))
                group, pixels, size = [], 0, 0
        if group:
            yield partial(prepare, encoding, slots, chain.from_iterable(group))

    def _reads(self, job: Job) -> Iterator[tuple[Request, Iterable[Found], int]]:
        """An archive is read here, in one pass, and the bytes held are given. A single file is left to its thread."""
        for _, run in groupby(self.requests, key=lambda request: (request.source, request.unit.name)):
            if len(requests := list(run)) == 1:
                yield requests[0], _read(job, requests), 0
            else:
                for request, item, seconds in _read(job, requests):
                    yield request, [(request, item, seconds)], len(item.image) if isinstance(item.image, bytes) else 0


def _read(job: Job, requests: list[Request]) -> Iterator[Found]:
    """The requested items of one unit, and the seconds that each took. One that has gone has a problem."""
    unread = {request.name: request for request in requests}
    source, started = job.sources[requests[0].source], time.perf_counter()
    for item in source.read(requests[0].unit, set(unread)):
        if request := unread.pop(item.name, None):
            yield request, _in_memory(item) if is_custom(source) else item, time.perf_counter() - started
            if not unread:
                return
            started = time.perf_counter()
    yield from ((request, Item(request.name, problem=CHANGED), 0.0) for request in unread.values())


def _in_memory(item: Item) -> Item:
    """A custom source's path may be that of a temporary file, which is gone once the source moves on."""
    if item.problem:
        return item
    try:
        mask, pair = (None if file is None else content(file) for file in (item.mask, item.pair))
        return replace(item, image=content(item.image), mask=mask, pair=pair)
    except BadInputError as error:
        return Item(item.name, problem=str(error))
