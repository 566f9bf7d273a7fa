"""Cut a run's units into windows, and scan each while the one before it is encoded.

A window is what the driver holds at once. Archives that were encoded together stay together, so that their shards can
stay whole. New ones are taken a few at first, which brings the first latent forward, and then more at a time.
"""

import copy
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import timedelta

import numpy as np

from latentcache.cache.partitions import InputCounts
from latentcache.executors import Executors
from latentcache.executors.tasks import Job
from latentcache.hashing import IdLookup, digest_json, first_words
from latentcache.limits import MIB
from latentcache.pipeline.catalogue import Catalogue, ItemText
from latentcache.pipeline.inputs import Inputs, Recorded, StoredInputs
from latentcache.pipeline.scan import Scanner
from latentcache.pipeline.scan_cache import ScanCache
from latentcache.pipeline.source_list import SourceList
from latentcache.pipeline.summary import Summary
from latentcache.pipeline.whole_dataset import SourceFilter, all_left_out, require_captions, require_images
from latentcache.sources import Unit
from latentcache.sources.open import Naming

SMALL_BYTES, SMALL_ROWS = 32 * MIB, 32_768  # archives within either are one window
FIRST_ROWS, MOST_ROWS = 2048, 65_536
_WORKERS_FOR_MOST_ROWS = 4  # more workers get longer windows, or they would mostly wait for the driver
_PROBED_BYTES = 2 * MIB
_LEAST_SLICE = 16
_NO_POSITIONS = np.zeros(0, np.int64)


@dataclass(eq=False)
class Archive:
    """A tar, a zip or a table of images. A large one may be several units."""

    number: int  # of its source
    naming: Naming
    name: str  # "" if it is its whole source
    size: int
    units: list[int] = field(default_factory=list)
    fingerprint: str = ""  # if it has one

    @property
    def identity(self) -> tuple[str, str]:
        """What partitions know it by."""
        return self.naming.key_label, self.name

    def id(self, settings: str) -> str:
        """Hash all that decides its samples, or return "" if there is no telling."""
        return (
            self.fingerprint and digest_json([self.fingerprint, self.naming.labels, self.naming.name, settings]).hex()
        )


@dataclass(eq=False)
class UnitWindow:
    """Units that are scanned, planned and encoded together."""

    archives: list[Archive]
    files: np.ndarray = field(default_factory=lambda: _NO_POSITIONS)  # the positions of its other units
    earlier: np.ndarray = field(default_factory=lambda: _NO_POSITIONS)  # of the shards that held its samples

    @property
    def units(self) -> np.ndarray:
        return np.sort(np.concatenate([self.files, *(archive.units for archive in self.archives)]))

    @property
    def size(self) -> int:
        return sum(archive.size for archive in self.archives)

    def inputs(self, catalogue: Catalogue, namings: Sequence[Naming], chosen: np.ndarray | None = None) -> Inputs:
        """Return its names. Of a slice, whose rows are `chosen`, they are those of its items."""
        inputs, rows = Inputs(), chosen
        if rows is None:
            rows = np.isin(catalogue.units, self.files)
            for archive in self.archives:
                inputs.archives[archive.naming].add(archive.name)
        for number, naming in enumerate(namings):
            if (own := rows & (catalogue.row_sources == number)).any():
                inputs.files[naming].update(map(ItemText.name_in, catalogue.records(np.flatnonzero(own))))
        return inputs


class UnitWindows:
    """The work of one run."""

    def __init__(self, job: Job, executors: Executors, sources: SourceList, summary: Summary) -> None:
        """List the sources. `summary` gains what is found in them."""
        self._job, self._executors, self._summary = job, executors, summary
        self._namings, self._locations = sources.namings, sources.locations
        # A cache that may be up to date may be read-only too. A new one must fail before the work, not after it.
        required = job.run.scan_only or summary.snapshot is None
        self._scan_cache = scan_cache = ScanCache(job.storage, writable=not job.run.dry_run, required=required)
        self._scanner = Scanner(job, executors, scan_cache)
        # Bad syntax is refused now, before a listing that may take long.
        self._where = SourceFilter(job.options.where, scan_cache) if job.options.where else None
        self.archives: list[Archive] = []
        self.paths = defaultdict[Naming, set[str]](set)  # each source's archives, and the folders of its other units
        self._unit_list = unit_list = self._scanner.list_units(self._noting_archives())
        self._is_file = np.ones(len(unit_list), bool)
        for archive in self.archives:
            self._is_file[archive.units] = False
            if unit_list.has_fingerprint[archive.units].all():
                archive.fingerprint = unit_list.ids[archive.units].tobytes().hex()
        self.is_whole = False  # one window has everything, and so replaces all that the cache holds
        self.unchanged: list[Recorded] = []  # the partitions that are left alone
        self.passed: list[Archive] = []  # those that are not read
        self.old: list[UnitWindow] = []  # those whose units the cache may have
        self._new: list[Archive] = []
        self._has_few_new: bool | None = None
        self._begun, self._begun_at = 0, 0.0  # archives, and when the first was
        self._rows = self._bytes = 0  # of the new archives that have been scanned
        self._rows_in_time = np.inf  # as many as the devices encode between two publications
        self._with_files: Catalogue | None = None  # that of the window whose units share the scan cache's files
        self._rows_by_source = np.zeros(len(job.sources), np.int64)
        self._passed_over = Counter[str]()
        self._captioned: set[int] = set()  # the sources that have a caption

    def cut(
        self,
        stored: StoredInputs | None = None,
        fits: bool = False,
        is_current: Callable[[Recorded], bool] = lambda _: False,
        settings: Sequence[str] = (),
    ) -> None:
        """Choose the windows. `is_current` judges a partition's files, and `fits` says that buckets are to be fitted.

        An archive is unchanged if its id is that under any of the `settings`.
        """
        run, files = self._job.run, np.flatnonzero(self._is_file)
        is_recorded, together = bool(stored and stored.partitions), fits or self._must_see_all()
        if run.append or is_recorded or sum(archive.size for archive in self.archives) > SMALL_BYTES:
            self._scan_cache.keep_apart(self._unit_list.ids[~self._is_file])
        is_small = not (together or is_recorded or run.append) and run.publish_every is None
        is_small = is_small and self._are_few(self.archives)
        if not run.append and (together or is_small or not self.archives):
            self.is_whole = True
            self.old = [UnitWindow(self.archives, files, np.arange(len(stored.cache.shards) if stored else 0))]
            return
        sources = self._unit_list.sources(np.arange(len(self._unit_list)))
        require_images(np.bincount(sources, minlength=len(self._locations)), (), self._locations)
        if self._where:
            self._where.for_windows(stored.cache.fields.from_source if stored and stored.cache.snapshot.fields else ())
        unlisted = stored.unlisted if stored else _NO_POSITIONS
        self.old = [UnitWindow([], files, unlisted)] if len(files) else []
        self._new = self._sort_out(stored, is_current, settings) if stored else list(self.archives)
        for recorded in self.unchanged:
            self._summary.count_inputs(recorded.partition.counts)
        for archive in self.passed:
            self._rows_by_source[archive.number] += 1
            self._captioned.add(archive.number)
        if together:
            archives = [archive for window in self.old for archive in window.archives] + self._new
            self.old, self._new = [UnitWindow(archives, files)] if archives or len(files) else [], []

    def count(self, window: UnitWindow, catalogue: Catalogue) -> InputCounts:
        """Check a scanned window, and add it to the summary."""
        rows, sources = catalogue.rows, catalogue.row_sources
        self._rows_by_source += np.bincount(sources, minlength=len(self._rows_by_source))
        self._passed_over += catalogue.passed_over
        if self.is_whole:
            require_images(self._rows_by_source, self._passed_over, self._locations)
        else:
            require_captions(catalogue, self._job.options, self._captioned)
            self._captioned.update(np.unique(sources[rows["captioned"]]).tolist())
        if len(window.files) or self.is_whole:
            self._with_files = catalogue
        missing = int((catalogue.usable & ~rows["captioned"]).sum())
        counts = InputCounts(len(rows), missing, int(catalogue.left_out.sum()), catalogue.warnings())
        self._summary.count_inputs(counts)
        return counts

    def require_inputs(self) -> None:
        """After the last window, stop if a source was empty or --where has left out everything."""
        require_images(self._rows_by_source, self._passed_over, self._locations)
        if not self.passed and self._summary.left_out == self._summary.scanned:
            raise all_left_out(str(self._job.options.where), self._summary.scanned)

    def tidy(self) -> None:
        """Drop from the scan cache what the sources no longer have. An append cannot tell."""
        if not self._job.run.append:
            self._scan_cache.tidy(self._with_files, self._job.run.rehash)

    @property
    def is_single(self) -> bool:
        return len(self.old) + bool(self._new) <= 1 and self._is_one_new_window()

    def progress_of(self, window: UnitWindow) -> str:
        """Return what a line of the log says of how far the run is."""
        if self.is_single or not window.archives:
            return ""
        done, total = self._begun, len(self.archives) - len(self.passed)
        self._begun += len(window.archives)
        if not done:
            self._begun_at = time.monotonic()
        seconds = (time.monotonic() - self._begun_at) * (total - done) / max(done, 1)
        left = f" (about {timedelta(seconds=round(seconds))} left in all)" if seconds >= 60 else ""
        return f"Archives {done + 1:,} to {self._begun:,} of {total:,}{left}, " if len(window.archives) < total else ""

    def note_rate(self, rows_a_second: float) -> None:
        """Keep later windows short enough for --publish-every."""
        if self._job.run.publish_every is not None:
            self._rows_in_time = rows_a_second * self._job.run.publish_every

    def scanned(self) -> Generator[tuple[UnitWindow, Catalogue], None, None]:
        """Yield each window with its catalogue, the old ones first."""
        remaining, beside = self._remaining(), self._executors.beside()

        def scan_next(scanner: Scanner) -> tuple[UnitWindow, Catalogue] | None:
            window = next(remaining, None)
            return None if window is None else (window, self._scan(window, scanner))

        found = scan_next(self._scanner)
        if self.is_single or beside is None:
            while found:
                yield found
                found = scan_next(self._scanner)
            return
        quiet = replace(self._job, run=replace(self._job.run, progress=False))
        with beside.serving(quiet), ThreadPoolExecutor(1, "latentcache-scan") as thread, ExitStack() as first:
            first.callback(beside.stop.set)  # or leaving would wait for a whole scan
            while found:
                ahead = thread.submit(scan_next, Scanner(quiet, beside, self._scan_cache))
                yield found
                while not wait([ahead], timeout=0.1).done:
                    self._executors.check_stop()
                found = ahead.result()

    def slices(self, catalogue: Catalogue, known: np.ndarray) -> Iterator[tuple[np.ndarray, Catalogue]]:
        """Yield growing parts of a scanned window: which rows each has, and the catalogue without the others.

        The first has the files whose hashes are `known`. All rows of one name are in one part.
        """
        ranks = first_words(catalogue.rows["name"]) | np.uint64(1)
        ranks[np.isin(ranks, ranks[IdLookup(known).find(catalogue.rows["content"]) >= 0])] = 0
        in_order, start, count = np.sort(ranks), 0, _LEAST_SLICE
        while start < len(ranks):
            last = in_order[min(start + count, len(ranks)) - 1] if in_order[start] else 0
            chosen = (in_order[start] <= ranks) & (ranks <= last)
            part = copy.copy(catalogue)
            part.left_out = catalogue.left_out | ~chosen
            yield chosen, part
            start += int(chosen.sum())
            count = max(_LEAST_SLICE, int(min(2 * count, self._rows_in_time)))

    def _must_see_all(self) -> bool:
        """Tell whether a step of `whole_dataset` rules out windows."""
        job = self._job
        shares_keys = len({source.label for source in job.sources}) < len(job.sources)
        has_own_rules = any(not source.is_files for source in job.sources)
        lists_members = not job.run.append and any(any(source.unmatched_rows(tuple)) for source in job.sources)
        return bool(job.options.labels or shares_keys or has_own_rules or lists_members)

    def _noting_archives(self) -> Iterator[tuple[int, Unit]]:
        position = 0
        for number, (source, naming) in enumerate(zip(self._job.sources, self._namings, strict=False)):
            by_name: dict[str, Archive] = {}
            for unit in source.units():
                if (name := source.archive_of(unit)) is not None:
                    archive = Archive(number, naming, name, max(1, unit.detail.get("size", 0)))
                    by_name.setdefault(name, archive).units.append(position)
                self.paths[naming].add(unit.name.rpartition("/")[0] if name is None else name)
                position += 1
                yield number, unit
            self.archives += by_name.values()

    def _sort_out(
        self, stored: StoredInputs, is_current: Callable[[Recorded], bool], settings: Sequence[str]
    ) -> list[Archive]:
        """Make a window of each partition that has changed, and return the archives that the cache does not have."""
        appends, by_partition, unknown = self._job.run.append, defaultdict[int, list[Archive]](list), list[Archive]()
        for archive in self.archives:
            number, _ = stored.archives.get(archive.identity, (None, ""))
            (unknown if number is None else by_partition[number]).append(archive)
        for number, archives in by_partition.items():
            recorded = stored.partitions[number]
            changed = archives
            if recorded.is_whole and is_current(recorded):
                ids = (stored.archives[archive.identity][1] for archive in archives)
                changed = [
                    each
                    for each, old in zip(archives, ids, strict=True)
                    if not old or old not in map(each.id, settings)
                ]
            has_all = len(archives) == len(recorded.partition.archives)
            if not changed and (has_all or appends):
                self.unchanged += [recorded] if has_all else []
                self.passed += archives
            else:
                self.old.append(UnitWindow(archives, earlier=recorded.positions))
        # Those that are in shards of no partition are mixed there, so taking them apart would copy every sample.
        had = stored.unlisted_archives() if unknown and not appends else set()
        if mixed := [archive for archive in unknown if archive.name in had]:
            self.old.append(UnitWindow(mixed, earlier=stored.unlisted))
        return [archive for archive in unknown if archive.name not in had]

    def _are_few(self, archives: list[Archive]) -> bool:
        """Estimate from the first of some archives whether they are worth several windows."""
        size = sum(archive.size for archive in archives)
        if size <= SMALL_BYTES or len(archives) == 1:
            return True
        if not self._bytes:
            probe = UnitWindow(_first(archives, _PROBED_BYTES))
            catalogue = self._scanner.scan_units(self._unit_list, probe.units)
            self._rows, self._bytes = len(catalogue.rows), probe.size
        return 0 < size * self._rows <= SMALL_ROWS * self._bytes

    def _is_one_new_window(self) -> bool:
        if self._has_few_new is None:
            is_paced = self._job.run.publish_every is not None
            self._has_few_new = len(self._new) <= 1 or (not is_paced and self._are_few(self._new))
        return self._has_few_new

    def _remaining(self) -> Iterator[UnitWindow]:
        yield from self.old
        new, rows = self._new, float(FIRST_ROWS)
        if self._is_one_new_window():
            rows = np.inf
        elif self._job.run.publish_every is not None:
            rows = 0
        while new:
            archives = new if rows == np.inf else _first(new, rows * self._bytes / max(self._rows, 1))
            window, before, new = UnitWindow(archives), self._rows, new[len(archives) :]
            yield window
            most = MOST_ROWS * max(1, self._executors.workers // _WORKERS_FOR_MOST_ROWS)
            rows = min(2 * max(rows, self._rows - before), most, self._rows_in_time)

    def _scan(self, window: UnitWindow, scanner: Scanner) -> Catalogue:
        catalogue = scanner.scan(self._unit_list, window.units, self._where, has_all=self.is_whole)
        catalogue.labels = [naming.labels for naming in self._namings]
        if window not in self.old:
            self._rows, self._bytes = self._rows + len(catalogue.rows), self._bytes + window.size
        return catalogue


def _first(archives: list[Archive], size: float) -> list[Archive]:
    """Return the first archives that together have no more than so many bytes, and at least one."""
    ends = np.cumsum([archive.size for archive in archives])
    return archives[: max(1, int(np.searchsorted(ends, size, "right")))]
