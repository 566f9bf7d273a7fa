"""The scan of a run's sources: each item's name, caption, size and hashes.

`Scanner` works on any window of a list of units, and `scan` gives it all of them.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import PIL

from latentcache import limits
from latentcache.cache.column import ALTERNATIVES, as_one_text
from latentcache.cache.sample import name_id
from latentcache.errors import BadInputError
from latentcache.executors import Executors
from latentcache.executors.tasks import KILLED_WORKER, Job, Task, Worker, pieces
from latentcache.hashing import NO_ID, IdLookup, digest, digest_json
from latentcache.options import Options
from latentcache.pipeline import whole_dataset
from latentcache.pipeline.catalogue import (
    CUT,
    EVERYWHERE,
    PASSED_OVER,
    REFERENCE,
    ROWS,
    UNREAD,
    Catalogue,
    Chunk,
    ItemGroup,
    ItemText,
    UnitList,
    as_json,
    too_much_text,
)
from latentcache.pipeline.measuring import NO_FILE, OwnSheetError, find_footage, measure, measure_references
from latentcache.pipeline.scan_cache import ScanCache, mentions_removed, only
from latentcache.pipeline.subset_settings import UNKNOWN_CUTS, Footage, RunSettings, SubsetSettings, search_id
from latentcache.progress import progress_bar
from latentcache.redaction import redacted_metadata
from latentcache.signals import stop_on_signals
from latentcache.sources import Item, SourceOptions, Unit
from latentcache.sources.tables.columns import stated_size
from latentcache.storage.inputs import open_content

_ROWS_PER_TASK, _BYTES_PER_TASK = 1024, 16 * limits.MIB
_GROWTH = 8  # the most by which a task may outgrow the last
_UNITS_WORTH_WORKERS = 20_000
_UNITS_LOOKED_AHEAD = 16_384
_SECONDS_TO_JUDGE, _SECONDS_WORTH_WORKERS = 1, 10

_NO_FOOTAGE = Footage(0, 0, 0, 0)


def scan(job: Job, executors: Executors, scan_cache: ScanCache | None = None) -> Catalogue:
    """Scan all of a job's sources. With --where, an image in a file of its own is read only if its metadata passes."""
    scanner = Scanner(job, executors, scan_cache)
    where = whole_dataset.SourceFilter(job.options.where, scan_cache) if job.options.where else None
    unit_list = scanner.list_units((n, unit) for n, source in enumerate(job.sources) for unit in source.units())
    return scanner.scan(unit_list, np.arange(len(unit_list)), where, has_all=True)


def _add_unmatched_rows(catalogue: Catalogue, job: Job) -> None:
    """Add, as skips, the rows of metadata files whose images were in none of their source's archives.

    They follow the source's last unit, but not under its id: the scan cache must never give them back.
    """
    for number, source in enumerate(job.sources):
        items = source.unmatched_rows(partial(catalogue.names, number))
        chunk = _chunk(_row(item, NO_ID.tobytes(), source.label, job) for item in items)
        if len(chunk.rows):
            catalogue.add(chunk, np.full(len(chunk.rows), catalogue.unit_list.last_of(number)))
            catalogue.finish()


# On the driver


@dataclass
class Scanner:
    """Turns units into rows: from the scan cache where they are unchanged, and else by reading them."""

    job: Job
    executors: Executors
    scan_cache: ScanCache | None = None

    def list_units(self, units: Iterable[tuple[int, Unit]]) -> UnitList:
        """Keep some units, each given after the number of its source, and in that order."""
        return UnitList(self.job.sources, units, _salt(self.job.options))

    def scan(
        self, unit_list: UnitList, positions: np.ndarray, where: whole_dataset.SourceFilter | None, has_all: bool
    ) -> Catalogue:
        """Return the catalogue of some units, with classes and filtered. `has_all` says that there are no others."""
        options, catalogue = self.job.options, self.scan_units(unit_list, positions, text_first=where is not None)
        if has_all:
            _add_unmatched_rows(catalogue, self.job)
        if options.labels:
            whole_dataset.number_classes(catalogue, options.classes)
        if where:
            catalogue.left_out = where.left_out(catalogue)
            self.read_images(catalogue)
        if has_all:
            whole_dataset.require_captions(catalogue, options)
        return catalogue

    def scan_units(self, unit_list: UnitList, positions: np.ndarray, text_first: bool = False) -> Catalogue:
        """Return the rows of the units at these positions, which are in order.

        With `text_first`, images that are files of their own are left for `read_images`.
        """
        catalogue = Catalogue(self.job.sources, unit_list)
        unknown = self._add_known(catalogue, positions)
        self._read(catalogue, unknown, catalogue.add, text_first)
        catalogue.finish()
        return catalogue

    def read_images(self, catalogue: Catalogue) -> None:
        """Complete the rows whose text alone has been read, unless they are left out."""
        wanted = catalogue.units[catalogue.unread & ~catalogue.left_out]
        self._read(catalogue, wanted, catalogue.replace, text_first=False)

    def _add_known(self, catalogue: Catalogue, wanted: np.ndarray) -> np.ndarray:
        """Add the rows that the scan cache has, and return the positions of the other units."""
        is_unknown = np.zeros(len(catalogue.unit_list), bool)
        is_unknown[wanted] = True
        if self.scan_cache and not self.job.run.rehash:
            by_id = IdLookup(catalogue.unit_list.ids)
            for chunk in self.scan_cache.chunks(catalogue.unit_list.ids[wanted]):
                positions = by_id.find(chunk.rows["unit"])
                is_wanted = positions >= 0
                is_wanted[is_wanted] = is_unknown[positions[is_wanted]]  # it may hold a unit twice
                if chunk.rows["duration"].any():  # else there may be no model to ask for its rate
                    is_wanted &= ~np.isin(positions, positions[_for_other_clips(chunk.rows, self.job.options)])
                is_unknown[positions[is_wanted]] = False
                catalogue.add(chunk, np.where(is_wanted, positions, -1))
                self._may_be_kept(chunk, positions, catalogue.unit_list)
        return np.flatnonzero(is_unknown)

    def _may_be_kept(self, chunk: Chunk, positions: np.ndarray, unit_list: UnitList) -> np.ndarray:
        """Tell which rows the scan cache may have. The others lose their fingerprints, so it never takes them."""
        is_private = mentions_removed(chunk, self.job.removed)
        unit_list.has_fingerprint[positions[is_private & (positions >= 0)]] = False
        return ~is_private

    def _read(
        self, catalogue: Catalogue, wanted: np.ndarray, take: Callable[[Chunk, np.ndarray], None], text_first: bool
    ) -> None:
        """Read some of a catalogue's units. `take` gets chunks of their rows, with the position of each row's unit."""
        unit_list = catalogue.unit_list
        by_id, has_looked_ahead = IdLookup(unit_list.ids[wanted]), False
        try:
            with (
                stop_on_signals(self.executors.stop),
                progress_bar("Scanning", len(wanted), "files", self.job.run.progress) as bar,
            ):
                for chunk, count in _Tasks(unit_list, wanted, text_first).results(self.executors):
                    positions = wanted[by_id.find(chunk.rows["unit"])]
                    if not has_looked_ahead and chunk.rows["excess"].any():
                        _refuse_huge_sidecars(catalogue, wanted[wanted >= positions[0]][:_UNITS_LOOKED_AHEAD])
                        has_looked_ahead = True
                    take(chunk, positions)
                    bar.update(count)
                    if self.scan_cache:
                        is_kept = self._may_be_kept(chunk, positions, unit_list)
                        self.scan_cache.add(only(chunk, is_kept), positions[is_kept], unit_list)
        finally:
            if self.scan_cache:
                self.scan_cache.flush()
        self.executors.check_stop()


def _for_other_clips(rows: np.ndarray, options: Options) -> np.ndarray:
    """Tell the videos that were measured for another rate, or searched for cuts in other places."""
    has_other_rate = (rows["rate"] > 0) & (rows["rate"] != np.float32(options.rate))
    return has_other_rate | ((rows["searched"] != EVERYWHERE) & (rows["searched"] != np.uint64(search_id(options))))


def _refuse_huge_sidecars(catalogue: Catalogue, positions: np.ndarray) -> None:
    """Stop now if these units' JSON files will exceed the limit on text, since parsing them takes far longer."""
    room = catalogue.room_for_text
    for position in positions.tolist():
        source, unit = catalogue.unit(position)
        excess = source.sidecar_excess(unit)
        if excess is None:  # its items may add any amount of room
            return
        room += limits.room_for_text(1, excess)
        if room < 0:
            raise too_much_text(unit.name)


def _salt(options: Options) -> bytes:
    """Hash all that changes how the same file is read. Under another salt the scan cache matches nothing."""
    plugins = [find_spec(name) is not None for name in ("pillow_heif", "pillow_jxl")]
    return digest_json([PIL.__version__, plugins, options.of(SourceOptions), options.max_pixels])


class _Tasks:
    """Cuts units into tasks of about equal work, though only reading a unit shows how many items it has."""

    def __init__(self, unit_list: UnitList, positions: np.ndarray, text_first: bool) -> None:
        self._unit_list, self._positions, self._text_first = unit_list, positions, text_first
        self._handed_out = 0
        self._units_per_task = 1
        self._is_large = len(positions) > _UNITS_WORTH_WORKERS

    def results(self, executors: Executors) -> Iterator[tuple[Chunk, int]]:
        """Run the tasks. A scan that turns out to be long, as of a few large archives, moves to more processes."""
        total = len(self._positions)
        while self._handed_out < total:
            executor = executors.for_files(self._is_large, scanning=True)
            fair_share = max(1, total // (4 * executor.size))
            started, done = None, 0
            for chunk, units in executor.map(self._tasks()):
                done += units
                fullness = max(max(len(chunk.rows), 1) / _ROWS_PER_TASK, len(chunk.records) / _BYTES_PER_TASK)
                self._units_per_task = max(1, min(int(units / fullness), _GROWTH * units, fair_share))
                if started is None:  # the first result waited for its worker to start
                    started = time.monotonic()
                else:
                    elapsed = time.monotonic() - started
                    seconds_left = elapsed / done * (total - self._handed_out)
                    self._is_large |= elapsed > _SECONDS_TO_JUDGE and seconds_left > _SECONDS_WORTH_WORKERS
                yield chunk, units

    def _tasks(self) -> Iterator[ScanTask]:
        """Yield tasks until the units run out, or the scan turns out to need another executor."""
        unit_list, was_large = self._unit_list, self._is_large
        while self._is_large == was_large and self._handed_out < len(self._positions):
            positions = self._positions[self._handed_out : self._handed_out + self._units_per_task]
            self._handed_out += len(positions)
            sources, ids = unit_list.sources(positions).tolist(), unit_list.ids[positions].tolist()
            yield ScanTask(list(zip(sources, ids, unit_list.units(positions), strict=True)), self._text_first)


# On a worker: from units to rows


@dataclass
class ScanTask(Task[tuple[Chunk, int]]):
    """Reads some units, and gives their rows and the number of units."""

    units: list[tuple[int, bytes, Unit]]  # source, id, unit
    text_first: bool = False

    def run(self, worker: Worker) -> tuple[Chunk, int]:
        rows_by_unit: list[list[_Row]] = [[] for _ in self.units]
        job, settings = worker.job, RunSettings(worker.job.options)
        # Only a video's row depends on its subset's settings.
        numbers = [settings.numbers(job.sources[at], unit) if job.options.videos else () for at, _, unit in self.units]

        def read(position: int) -> None:
            own = [settings.all[number] for number in numbers[position]]
            rows_by_unit[position] = self._rows(worker, *self.units[position], own)

        worker.run_all(partial(read, position) for position in range(len(self.units)))
        return _chunk(row for rows in rows_by_unit for row in rows), len(self.units)

    def split(self) -> Sequence[ScanTask]:
        return [ScanTask(units, self.text_first) for units in pieces(self.units)]

    def give_up(self, job: Job) -> tuple[Chunk, int]:
        source, unit_id, unit = self.units[0]
        return _chunk([_row(Item(unit.name, problem=KILLED_WORKER), unit_id, job.sources[source].label, job)]), 1

    def _rows(
        self, worker: Worker, source_number: int, unit_id: bytes, unit: Unit, settings: list[SubsetSettings]
    ) -> list[_Row]:
        job, source = worker.job, worker.job.sources[source_number]
        text_only = source.without_image(unit) if self.text_first else None
        rows, room_for_text = [], limits.EXCESS_TEXT_BYTES
        for item in source.read(text_only or unit):
            worker.check_stop()
            rows.append(_row(item, unit_id, source.label, job, text_only is None, settings))
            room_for_text += limits.room_for_text(1, rows[-1].excess)
            if room_for_text < 0:
                return [_row(Item(unit.name, problem=limits.TOO_MUCH_TEXT), unit_id, source.label, job)]
        return rows


class _Row(NamedTuple):
    """A row of the catalogue, before a chunk gives it an offset and numbers."""

    columns: tuple[object, ...]  # those of ROWS that come before `excess`
    excess: int
    record: bytes
    group: ItemGroup
    warning: str
    tail: bytes  # a REFERENCE for each reference, and a CUT for each cut


def _row(
    item: Item, unit_id: bytes, label: str, job: Job, has_files: bool = True, settings: Sequence[SubsetSettings] = ()
) -> _Row:
    """Measure an item, and return all that is kept of it. Without `has_files`, only its text has been read."""
    problem, is_passed_over = item.problem, item.passed_over
    image = mask = pair = NO_FILE
    references, footage, searched = [], _NO_FOOTAGE, EVERYWHERE
    if problem is None and not has_files:
        image = NO_FILE._replace(hash=UNREAD.tobytes())
    elif problem is None:
        try:
            image, mask, pair = measure(item, job)
            references = measure_references(item.references or (), job)
            if image.duration:
                footage, searched = find_footage(item, image, settings, job)
        except BadInputError as error:
            problem, is_passed_over = str(error), isinstance(error, OwnSheetError)
    is_ok = has_files and problem is None

    caption, metadata_json = _caption_and_metadata(item)
    record = ItemText.join(item.name, caption, metadata_json, problem)
    original = stated_size(item.metadata, image.size) if is_ok else None
    columns = (
        unit_id,
        name_id(label, f"{item.name}\0{item.row}" if item.row else item.name),
        digest(caption.encode(errors="replace")),
        digest(record + b"%dx%d" % original if original else record),  # the sample's JSON differs, so its id must
        PASSED_OVER.tobytes() if is_passed_over else image.hash,
        mask.hash,
        pair.hash,
        *image.size,
        image.duration,
        image.fps,
        image.rate or pair.rate or mask.rate,
        footage.begins,
        footage.ends,
        UNKNOWN_CUTS if footage.cuts is None else len(footage.cuts),
        searched,
        image.revision,
        pair.revision,
        len(references),
        mask.duration > 0,
        is_ok,
        bool(caption),
    )
    group_name = f"{label}/{item.subset}" if label and item.subset else label or item.subset or "default"
    group = ItemGroup(group_name, item.repeats, item.validation)
    warning = str(problem) if is_passed_over else item.warning or ""
    tail = np.array(references, REFERENCE).tobytes() if references else b""
    tail += np.array(footage.cuts, CUT.base).tobytes() if footage.cuts else b""
    return _Row(columns, _excess_text(len(record), item) if has_files else 0, record, group, warning, tail)


def _caption_and_metadata(item: Item) -> tuple[str, str]:
    """Return an item's caption as one text, and its metadata as JSON without secrets."""
    caption = item.caption or ""
    metadata_json = "{}" if item.metadata == {} else redacted_metadata(as_json(item.metadata))
    if isinstance(caption, list):  # not redacted, or the list would no longer be that of the caption
        return as_one_text(caption), as_json((json.loads(metadata_json) or {}) | {ALTERNATIVES: caption})
    return caption, metadata_json


def _excess_text(length: int, item: Item) -> int:
    """Return by how many bytes an item's caption and metadata exceed all that is usual for a file of its size."""
    if length > limits.USUAL_TEXT_BYTES:
        with suppress(BadInputError, OSError), open_content(item.image, None) as stream:
            length -= limits.TEXT_PER_MEDIA_BYTE * stream.seek(0, os.SEEK_END)
    return max(0, length - limits.USUAL_TEXT_BYTES)


def _chunk(rows: Iterable[_Row]) -> Chunk:
    groups: dict[ItemGroup, int] = {}
    warnings: dict[str, int] = {}
    values, records = [], bytearray()
    for row in rows:
        group = groups.setdefault(row.group, len(groups))
        warning = warnings.setdefault(row.warning, len(warnings))
        values.append((*row.columns, row.excess, len(records), len(row.record), group, warning))
        records += row.record + row.tail
    return Chunk(np.array(values, ROWS), bytes(records), list(groups), list(warnings))
