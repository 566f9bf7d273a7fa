"""Step 3 for the columns made from pixels: a worker reads items, and hands them to its decoding threads in groups."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from operator import attrgetter

from latentcache.errors import BadInputError
from latentcache.executors.tasks import KILLED_WORKER, Job, Task, Worker, pieces
from latentcache.pipeline.plan.features import FeatureColumn
from latentcache.pipeline.plan.latents import LatentColumn
from latentcache.pipeline.samples import Failure
from latentcache.pipeline.variants import Variants
from latentcache.pipeline.write.clips import prepare_video
from latentcache.pipeline.write.encoding import PixelMaking
from latentcache.pipeline.write.equipment import Needs
from latentcache.pipeline.write.making import Maker, Outcome
from latentcache.pipeline.write.preparing import CHANGED, GROUP_BYTES, ReadItem, prepare
from latentcache.pipeline.write.requests import UNCOUNTED_PIXELS, PixelPlan, Request, request_runs
from latentcache.pipeline.write.slots import Slots
from latentcache.sources import Item
from latentcache.sources.complete import is_custom
from latentcache.storage.inputs import content, lasting

_GROUP_IMAGES = 32
_GROUPS_PER_THREAD = 4  # at least, so that threads end together

_Preparer = Callable[[PixelMaking, Slots, Iterable[ReadItem]], None]


@dataclass
class EncodeTask(Task[Outcome]):
    """Returns once its images are queued for the device, which therefore stays busy from task to task."""

    requests: list[Request]
    variants: Variants
    needs: Needs  # the same for all tasks of one pass

    def run(self, worker: Worker) -> Outcome:
        making, slots = worker.model(PixelMaking, self.needs), Slots(self.variants)
        worker.run_all(partial(take, making, slots, group) for take, group in self._groups(worker))
        return making.outcome()

    def split(self) -> Sequence[EncodeTask]:
        return [replace(self, requests=requests) for requests in pieces(self.requests)]

    def give_up(self, job: Job) -> Outcome:
        return Outcome(failures={self.requests[0].item: Failure(KILLED_WORKER, None)})

    def _groups(self, worker: Worker) -> Iterator[tuple[_Preparer, Iterable[ReadItem]]]:
        """A video or a large image comes alone, and small ones together."""
        # A stop loses the groups in hand, so none is larger than a batch that the caller has chosen.
        even_size = len(self.requests) // (_GROUPS_PER_THREAD * worker.threads)
        most = min(_GROUP_IMAGES, worker.job.run.batch_size or _GROUP_IMAGES, even_size)
        group: list[Iterable[ReadItem]] = []
        pixels = size = 0
        for request, reading, held_bytes in self._reads(worker.job):
            if request.is_video:
                yield prepare_video, reading
                continue
            group.append(reading)
            pixels += request.pixels
            size += held_bytes
            if len(group) >= most or pixels >= UNCOUNTED_PIXELS or size >= GROUP_BYTES:
                yield prepare, chain.from_iterable(group)
                group, pixels, size = [], 0, 0
        if group:
            yield prepare, chain.from_iterable(group)

    def _reads(self, job: Job) -> Iterator[tuple[Request, Iterable[ReadItem], int]]:
        """Each request, what gives its item, and the bytes that this holds.

        An archive is read here, in one pass. A single file is not read until its thread asks for it.
        """
        for _, of_one_unit in groupby(self.requests, key=attrgetter("source", "unit.name")):
            requests = list(of_one_unit)
            if len(requests) == 1:
                yield requests[0], _read(job, requests), 0
                continue
            for request, item, seconds in _read(job, requests):
                yield request, [(request, item, seconds)], len(item.image) if isinstance(item.image, bytes) else 0


def _read(job: Job, requests: list[Request]) -> Iterator[ReadItem]:
    """The requested items of one unit. One that has gone has a problem."""
    unread = {request.name: request for request in requests}
    source, started = job.sources[requests[0].source], time.perf_counter()
    for item in source.read(requests[0].unit, set(unread)):
        if request := unread.pop(item.name, None):
            yield request, _held(item, request) if is_custom(source) else item, time.perf_counter() - started
            if not unread:
                return
            started = time.perf_counter()
    for request in unread.values():
        yield request, Item(request.name, problem=CHANGED), 0.0


def _held(item: Item, request: Request) -> Item:
    """A custom source's path may be that of a temporary file, which is gone once the source moves on."""
    if item.problem:
        return item
    hold = lasting if request.is_video else content
    try:
        mask, pair = (None if file is None else hold(file) for file in (item.mask, item.pair))
        return replace(item, image=hold(item.image), mask=mask, pair=pair)
    except BadInputError as error:
        return Item(item.name, problem=str(error))


def encode_tasks(plans: Sequence[PixelPlan], workers: int) -> Iterator[EncodeTask]:
    """One pass over the images for the latents and any features."""
    # One model under two names has one set of donors. It is run once, and the other column copies.
    plans = list({plan.donors: plan for plan in plans if len(plan.makers)}.values())
    columns = [plan.column for plan in plans]
    needs = Needs(
        vae=any(isinstance(column, LatentColumn) for column in columns),
        features=tuple(column.feature.name for column in columns if isinstance(column, FeatureColumn)),
    )
    return (EncodeTask(requests, columns[0].table.variants, needs) for requests in request_runs(plans, workers))


FROM_PIXELS = Maker("Encoding", "images", encode_tasks, reads_images=True)
