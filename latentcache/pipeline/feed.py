"""Step 3, before the device: read, decode, resize and crop the images whose tensors no donor has."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from latentcache.errors import BadInputError
from latentcache.hashing import digest
from latentcache.pipeline.catalogue import Record
from latentcache.pipeline.encoding import Draft, Encoding, Outcome
from latentcache.pipeline.plan import Plan
from latentcache.pipeline.tasks import KILLED_WORKER, Job, Task, Worker, pieces
from latentcache.pipeline.wanted import Failure, Order
from latentcache.sources import Item, Unit, content, decode, resize, resize_mask

if TYPE_CHECKING:
    from latentcache.pipeline.variants import Slot

_SAMPLES_PER_TASK = 512
_CHANGED = "it changed or vanished while the run was under way; run again (with --rehash if this repeats)"
_ROLES = {"content": "", "mask": "its mask cannot be used: ", "pair": "its paired image cannot be used: "}


class _Undecodable(Exception):
    """Carries a Failure."""


class Request(NamedTuple):
    """One item, and the samples to make of it."""

    item: int
    name: str
    source: int
    unit: Unit
    hashes: dict[str, bytes]
    orders: list[Order]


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
        yield EncodeTask(list(_requests(plan, items[start:stop], orders)))
        start = stop


def _requests(plan: Plan, items: np.ndarray, orders: list[Order]) -> Iterator[Request]:
    catalogue = plan.wanted.catalogue
    position, source, unit = -1, 0, Unit("")
    hashes = catalogue.rows[list(_ROLES)][items].tolist()
    for item, run in groupby(zip(items.tolist(), orders, hashes, strict=True), key=lambda entry: entry[0]):
        entries = list(run)
        if position != (position := int(catalogue.units[item])):
            source, unit = catalogue.listing.source(position), catalogue.listing.unit(position)
        name = Record.parse(entries[0][1].record).name
        files = dict(zip(_ROLES, entries[0][2], strict=True))
        yield Request(item, name, source, unit, files, [order for _, order, _ in entries])


@dataclass
class EncodeTask(Task):
    """Returns once its images are queued for the device, which therefore stays busy from task to task."""

    requests: list[Request]

    def run(self, worker: Worker) -> Outcome:
        encoding = worker.model(Encoding)
        worker.run_all(self._calls(worker.job, encoding))
        return encoding.outcome()

    def split(self) -> Sequence[Task]:
        return [EncodeTask(requests) for requests in pieces(self.requests)]

    def give_up(self, job: Job) -> Outcome:
        return Outcome(failures={self.requests[0].item: Failure(KILLED_WORKER, None)})

    def _calls(self, job: Job, encoding: Encoding) -> Iterator[Callable[[], None]]:
        for _, run in groupby(self.requests, key=lambda request: (request.source, request.unit.name)):
            requests = list(run)
            found = _read(job, encoding, requests)
            if len(requests) == 1:
                yield partial(_prepare_all, encoding, found)  # single files are read in parallel too
            else:
                yield from (partial(_prepare_all, encoding, [entry]) for entry in found)


def _read(job: Job, encoding: Encoding, requests: list[Request]) -> Iterator[tuple[Request, Item]]:
    """The requested items of one unit. One that has gone comes as an item with a problem."""
    unread = {request.name: request for request in requests}
    started = time.perf_counter()
    for item in job.sources[requests[0].source].read(requests[0].unit, set(unread)):
        if request := unread.pop(item.name, None):
            encoding.spent("source storage", time.perf_counter() - started)
            yield request, item
            if not unread:
                return
            started = time.perf_counter()
    yield from ((request, Item(request.name, problem=_CHANGED)) for request in unread.values())


def _prepare_all(encoding: Encoding, found: Any) -> None:
    for request, item in found:
        started = time.perf_counter()
        try:
            files = _files(request, item)
        except BadInputError as error:
            encoding.refuse(request.item, Failure(str(error), None, lasting=False), len(request.orders))
            continue
        read = time.perf_counter()
        try:
            drafts = _drafts(encoding, request, files)
        except _Undecodable as error:
            encoding.refuse(request.item, error.args[0], len(request.orders))
            continue
        encoding.spent("source storage", read - started)
        encoding.spent("decoding", time.perf_counter() - read)
        for draft in drafts:
            encoding.add(draft)


def _files(request: Request, item: Item) -> dict[str, bytes]:
    """The item's files, which must be the very bytes that the scan hashed."""
    if item.problem:
        raise BadInputError(item.problem)
    given = {"content": item.image, "mask": item.mask, "pair": item.pair}
    files = {role: content(file) for role, file in given.items() if file is not None}
    if any(
        expected != (digest(files[role]) if role in files else bytes(16)) for role, expected in request.hashes.items()
    ):
        raise BadInputError(_CHANGED)
    return files


def _drafts(encoding: Encoding, request: Request, files: dict[str, bytes]) -> list[Draft]:
    """Decode each file once, for every resolution and variant."""
    options = encoding.job.options
    drafts = [Draft(request.item, order) for order in request.orders]
    needs: dict[str, list[tuple[Draft, list[Slot]]]] = defaultdict(list)
    for draft in drafts:
        for role, slots in encoding.slots_to_make(draft.order).items():
            needs[role].append((draft, slots))
    for role, uses in needs.items():
        largest = max((draft.order.resized for draft, _ in uses), key=sum)
        try:
            picture = decode(
                files[role],
                at_least=(largest[0], largest[1]),
                background=(0, 0, 0) if role == "mask" else options.background,  # transparent is masked out
                max_pixels=options.max_pixels,
                alpha=role == "content" and options.masks == "alpha",
            )
        except BadInputError as error:
            raise _Undecodable(Failure(f"{_ROLES[role]}{error}", role)) from error
        for draft, slots in uses:
            _fill(draft, slots, picture, encoding)
    return drafts


def _fill(draft: Draft, slots: list[Slot], picture: Any, encoding: Encoding) -> None:
    order = draft.order
    size = (order.resized[0], order.resized[1])
    by_crop: dict[tuple[int, ...], list[Slot]] = defaultdict(list)  # crops coincide when an image fits exactly
    for slot in slots:
        if slot.needs_vae:
            by_crop[tuple(order.crops[slot.variant])].append(slot)
    if by_crop:
        pixels = resize(picture, size, encoding.resize_device)
        for crop, sharing in by_crop.items():
            window = pixels[_window(order, crop)]
            draft.images.append((window.flip(1) if crop[2] else window, sharing))
    if masks := [slot for slot in slots if not slot.needs_vae]:
        levels = resize_mask(picture, size, from_alpha=masks[0].kind == "alpha")
        factor = encoding.job.options.family.factor
        for slot in masks:
            crop = tuple(order.crops[slot.variant])
            area = levels[_window(order, crop)][:, :: -1 if crop[2] else 1]
            cells = area.reshape(area.shape[0] // factor, factor, -1, factor).mean(axis=(1, 3))
            draft.tensors[slot.name] = cells.round().astype(np.uint8)[None]


def _window(order: Order, crop: Sequence[int]) -> tuple[slice, slice]:
    """A crop's rows and columns in the image before it is flipped."""
    (top, left, flipped), (width, height) = crop, order.bucket
    left = order.resized[0] - width - left if flipped else left
    return slice(top, top + height), slice(left, left + width)
