"""The driver of an `encode`: it takes each window's columns through the loop, and publishes the finished windows."""

import logging
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from latentcache.buckets import Buckets
from latentcache.cache import Column, Skip, Snapshot, tables
from latentcache.cache.cache import superseded_bytes
from latentcache.cache.column import CAPTION
from latentcache.cache.partitions import InputCounts, Partition
from latentcache.cache.sample import MOVING_MASK
from latentcache.cache.snapshot import KINDS
from latentcache.cache.stored_options import StoredOptions
from latentcache.cache.writing import Commit
from latentcache.errors import LatentCacheError
from latentcache.executors import Executors
from latentcache.executors.tasks import Job
from latentcache.hashing import code_id, digest_json
from latentcache.phrases import counted
from latentcache.pipeline import guards, whole_dataset
from latentcache.pipeline.catalogue import Catalogue, ItemText
from latentcache.pipeline.column_writer import ColumnUpdate, ColumnWriter, wanted_columns
from latentcache.pipeline.draft import Draft, Finished, Shards, Spool, earlier_failures, in_order
from latentcache.pipeline.guards import Successors
from latentcache.pipeline.image_pass import IMAGE_PASS
from latentcache.pipeline.inputs import Inputs, Rows, source_name
from latentcache.pipeline.latents import LatentColumn
from latentcache.pipeline.loop import Build
from latentcache.pipeline.plan import Kept, Plan
from latentcache.pipeline.samples import ALSO_HELD_OUT, SampleTable
from latentcache.pipeline.source_list import SourceList
from latentcache.pipeline.stored import ReusableShards
from latentcache.pipeline.summary import Summary
from latentcache.pipeline.text_encoders import TextColumns
from latentcache.pipeline.windows import UnitWindow, UnitWindows
from latentcache.signals import stop_on_signals
from latentcache.sources import FROM_ITEMS
from latentcache.storage import Storage

if TYPE_CHECKING:
    from latentcache.cache.fields.writing import ShardRows

log = logging.getLogger(__name__)

# These stored options decide no sample. The models' locations are covered by their recipes.
_NO_SETTINGS = ("origins", "classes", "checkpoint", "vae", "text_encoder")


class _PlannedWindow(NamedTuple):
    """A window, or with --publish-every a slice of one, as it is planned."""

    window: UnitWindow
    table: SampleTable
    inputs: Inputs
    replaced: Rows  # the samples of the base that an append takes the place of
    counts: InputCounts | None  # None if it makes no partition


def scan_only(job: Job, executors: Executors, commit: Commit, sources: SourceList) -> Summary:
    """Fill the scan cache, for a later run."""
    started, summary = time.perf_counter(), _new_summary(job, commit)
    windows = UnitWindows(job, executors, sources, summary)
    windows.cut()
    with closing(windows.scanned()) as scanned:
        for window, catalogue in scanned:
            windows.count(window, catalogue)
            summary.skipped += [Skip(*problem) for problem in catalogue.problems()]
    windows.require_inputs()
    windows.tidy()
    summary.seconds = time.perf_counter() - started
    return summary


class Driver:
    """Takes one run through its steps."""

    def __init__(
        self,
        job: Job,
        executors: Executors,
        commit: Commit,
        sources: SourceList,
        header: Snapshot,
        texts: TextColumns,
        reuse: list[Storage],
        stored: StoredOptions,
    ) -> None:
        """List the sources, and choose the windows.

        `header` is what is known so far of the next snapshot. `stored` holds the options of this cache, or for a new
        one those of the first cache to reuse.
        """
        self._job, self._executors, self._commit, self._sources = job, executors, commit, sources
        self._header, self._texts, self._reuse, self._stored_options = header, texts, reuse, stored
        self._options = options = job.options  # as given, without what the scan adds
        self._previous = previous = commit.base
        self._started = self._published_at = time.perf_counter()
        self._summary = _new_summary(job, commit)
        self._draft = draft = Draft(job, commit, sources, self._summary)

        # A fitted list stays, or each added image could move all the others.
        keeps_buckets = options.fitted and options.keeps_buckets_of(stored) and not job.run.refit
        self._bucket_lists = stored.bucket_lists if keeps_buckets else {}
        self._buckets: dict[int, Buckets] = {}
        self._classes = stored.classes if options.labels else []
        has_recipe = previous is not None and previous.snapshot.recipe_id == job.recipe_id
        self._failures = earlier_failures(previous) if has_recipe and not job.run.rehash else []

        self._windows = windows = UnitWindows(job, executors, sources, self._summary)
        is_current = guards.completeness(previous, wanted_columns(job, texts), job.run)
        settings = [self._settings(lacks_removed) for lacks_removed in (False, True)]
        windows.cut(draft.stored, options.fitted and not keeps_buckets, is_current, settings)
        draft.unchanged, draft.passed_skips = windows.unchanged, draft.skips_of(windows.passed)
        self._is_one_step = windows.is_whole and job.run.publish_every is None
        # The positions of the shards that a plain `encode` replaces, unless a window keeps them.
        self._stale = np.delete(np.arange(len(previous.shards) if previous else 0), draft.staying()[0])
        self._reusable = None if self._is_one_step else ReusableShards(draft.names_outside(self._stale))
        executors.keeps_models = not windows.is_single or job.run.publish_every is not None

        self._wanted = 0  # samples
        self._before_this_step = 0, 0  # samples removed, and changed
        self._has_source = set[int]()  # the sources of which a step has had samples
        self._planned_buckets, self._planned_replacements = Counter[str](), list[Rows]()  # in a dry run
        self._last_builds: tuple[Build, ColumnWriter] | None = None

    def run(self) -> Summary:
        """Bring the cache up to date, or in a dry run count what that would take."""
        self._begin()
        with closing(self._steps()) as steps:
            for step in steps:
                self._encode(step)
                del step  # or its tables would last through the next scan
        self._windows.require_inputs()
        if not (self._wanted or self._windows.passed):
            raise guards.no_samples(self._summary.skipped)
        if self._job.run.dry_run:
            return self._finished(self._draft.staying_table(self._planned_replacements))
        with stop_on_signals(self._executors.stop):
            self._publish(self._job.run.tag)
        with suppress(LatentCacheError):  # the snapshot stands without these
            self._summary.reclaimable_bytes = superseded_bytes(self._job.storage)
            self._windows.tidy()
        assert self._draft.published is not None
        return self._finished(self._draft.published.shards)

    # Before the windows

    def _begin(self) -> None:
        """Take over what the cache says of the samples that stay."""
        job, previous, summary = self._job, self._previous, self._summary
        summary.skipped, summary.vanished_sources = list(self._draft.passed_skips), self._sources.vanished
        guards.require_no_skips(summary.skipped, job.run.strict)
        if job.run.append and (stored := self._draft.stored):
            self._sources.refuse_late_training_split(stored, self._windows.paths)
        if previous and (job.run.append or self._windows.unchanged):
            self._header = replace(self._header, kinds=previous.snapshot.kinds, variants=previous.snapshot.variants)
            if MOVING_MASK in previous.snapshot.kinds and job.options.masks:  # though no new mask may be a video
                job = self._job = replace(job, options=replace(job.options, moving_masks=True))
        for name in ("masks", "pairs") if previous and job.run.append else ():
            if self._stored_options.get(name) == FROM_ITEMS and getattr(job.options, name) is None:
                job = self._job = replace(job, options=replace(job.options, **{name: FROM_ITEMS}))  # type: ignore[arg-type]
        for location in summary.vanished_sources:
            log.warning("The source %s is not among those given, so its samples are left out.", location)

    def _settings(self, lacks_removed: bool) -> str:
        """Hash all that decides an archive's samples, besides its own files. The list of removals counts if it bit."""
        removed = self._job.removed_list.hash if lacks_removed and self._job.removed_list else None
        options = self._options.to_stored(bucket_lists=self._lists()).without(*_NO_SETTINGS).to_json()
        return digest_json([code_id().hex(), self._job.recipe, options, removed]).hex()

    def _lists(self) -> dict[str, Any]:
        own = {str(resolution): each.to_json() for resolution, each in self._buckets.items()}
        return own or self._stored_options.bucket_lists

    # From windows to steps

    def _steps(self) -> Generator[_PlannedWindow, None, None]:
        """Yield the steps, once the samples that a plain `encode` drops have been counted."""
        windows, has_old = self._windows, len(self._stale) > 0 and not self._is_one_step
        found = list(windows.scanned()) if windows.is_single else None
        if has_old:
            self._survey(iter(found) if found is not None else windows.scanned())
        with closing(windows.scanned() if found is None else (each for each in found)) as scanned:
            for window, catalogue in scanned:
                yield from self._steps_of(window, catalogue)
                del catalogue

    def _steps_of(self, window: UnitWindow, catalogue: Catalogue) -> Iterator[_PlannedWindow]:
        run, counts = self._job.run, self._windows.count(window, catalogue)
        is_partition = not (self._windows.is_whole or len(window.files))
        if run.publish_every is None or is_partition or (run.append and window.archives):
            self._before_step(has_old=len(window.earlier) > 0)
            inputs = Inputs() if self._is_one_step else window.inputs(catalogue, self._sources.namings)
            yield self._step(window, catalogue, inputs, counts if is_partition else None)
            return
        self._learn_from(catalogue)
        catalogue.held_out_elsewhere = whole_dataset.held_out_files(catalogue)
        known = guards.files_in(self._previous, window.earlier if self._draft.replaces else window.earlier[:0])
        for number, (chosen, part) in enumerate(self._windows.slices(catalogue, known)):
            self._before_step(has_old=number == 0 or window is not self._windows.old[-1])
            yield self._step(window, part, window.inputs(catalogue, self._sources.namings, chosen), None)

    def _before_step(self, has_old: bool) -> None:
        """Publish the finished steps if that is due, and let go of the last."""
        self._publish_if_due(has_old)
        self._draft.release_last()
        self._retire()

    def _step(
        self, window: UnitWindow, catalogue: Catalogue, inputs: Inputs, counts: InputCounts | None
    ) -> _PlannedWindow:
        stored, appends = self._draft.stored, not self._draft.replaces
        replaced = stored.find(inputs) if stored and appends and not inputs.files else {}
        table = self._table(catalogue, replaced)
        if not self._is_one_step and (inputs.files or self._sources.shares_keys):
            inputs.keys.append(table.samples["key"])
            replaced = stored.find(inputs) if stored and appends else {}
        self._refuse_moved_sources(table)
        return _PlannedWindow(window, table, inputs, replaced, counts)

    def _table(self, catalogue: Catalogue, replaced: Rows) -> SampleTable:
        self._learn_from(catalogue)
        elsewhere = self._draft.held_out_files(replaced)
        catalogue.held_out_elsewhere = np.concatenate([catalogue.held_out_elsewhere, elsewhere])
        table = SampleTable(self._job, catalogue, self._buckets)
        table.fail_again(self._failures)
        self._require_samples(table)
        names = {slot.name for slot in table.variants.slots}
        kinds = tuple(kind for kind in KINDS if kind in names)
        guards.require_same_tensors(self._header, kinds, table.variants.count)
        self._header = replace(self._header, kinds=kinds, variants=table.variants.count)
        return table

    def _learn_from(self, catalogue: Catalogue) -> None:
        """Settle what all windows must agree on."""
        options = whole_dataset.with_supplied_conditioning(self._job.options, catalogue)
        self._job = replace(self._job, options=options)
        self._buckets = self._buckets or whole_dataset.bucket_lists(options, catalogue, self._bucket_lists)
        self._classes = catalogue.classes or self._classes

    def _refuse_moved_sources(self, table: SampleTable) -> None:
        """Stop an append whose new source begins with the images of an old one."""
        stored, catalogue, items = self._draft.stored, table.catalogue, table.live_items()
        sources = catalogue.row_sources[items]
        for number in set(np.unique(sources).tolist()) - self._has_source if stored and self._job.run.append else ():
            self._has_source.add(number)
            naming, files = self._sources.namings[number], catalogue.rows["content"][items[sources == number]]
            if stored and (old := stored.moved_from(naming, files)):
                raise LatentCacheError(
                    f"{naming.location} holds images of {old.location}, which the cache has, so they would be there "
                    "twice. If that source has moved, link its old path to the new, and give the old."
                )

    def _require_samples(self, table: SampleTable) -> None:
        if self._is_one_step and not len(table):
            raise guards.no_samples(table.skips)
        staying = self._commit.base.snapshot.subsets if self._commit.base and not self._draft.replaces else ()
        guards.require_few_subsets(list({*staying, *table.subsets}))
        guards.require_no_skips(table.skips, self._job.run.strict)

    # Samples that go

    def _survey(self, scanned: Iterator[tuple[UnitWindow, Catalogue]]) -> None:
        """Go through the windows once before the work, to find the samples that live on in none of them."""
        stored, spool, offsets = self._draft.stored, Spool(), []
        assert stored is not None
        going, wanted = self._stale, len(stored.cache) - int(stored.cache.shards["count"][self._stale].sum())
        for window, catalogue in scanned:
            table = self._table(catalogue, {})
            going = np.setdiff1d(going, guards.shards_within(stored.cache, window.earlier, table))
            offsets.append(spool.add(Successors.of(table)))
            wanted += len(table)
        changes = guards.count_changes(stored.cache, stored.all_of(going), map(spool.get, offsets), wanted)
        self._guard(changes)

    def _guard_step(self, step: _PlannedWindow, plan: Plan[LatentColumn]) -> None:
        """Count what a step drops, unless a survey has."""
        stored, table = self._draft.stored, step.table
        if stored is None or not (self._is_one_step or step.replaced):
            return
        rows = stored.all_of(self._stale) if self._is_one_step else step.replaced
        kept, cache = {each.shard.tar for each in plan.kept}, stored.cache
        going = {position: chosen for position, chosen in rows.items() if cache.shard(position).tar not in kept}
        wanted = len(cache) + len(table) - sum(int(chosen.sum()) for chosen in rows.values())
        recovered = {each.shard.tar: each for each in plan.stored.all if each.own}
        self._summary.removed, self._summary.changed = self._before_this_step  # it is counted again if images fail
        self._guard(guards.count_changes(cache, going, [Successors.of(table)], wanted, recovered), table.skips)

    def _guard(self, changes: guards.ChangeCounts, skips: Sequence[Skip] = ()) -> None:
        summary, stored = self._summary, self._draft.stored
        assert stored is not None
        summary.removed += changes.removed
        summary.changed += changes.changed
        guards.guard_removal(self._job, stored, changes, self._sources.vanished, skips)

    # One step

    def _encode(self, step: _PlannedWindow) -> None:
        """Write a step's shards in every column."""
        job, table, base, found = self._job, step.table, self._commit.base, Summary()
        self._before_this_step = self._summary.removed, self._summary.changed
        self._wanted += len(table) + (table.withheld if job.run.append else 0)
        if guards.holds_already(self._draft.stored, step.replaced, table, step.inputs):
            self._summary.skipped += table.skips
            return
        if self._reusable:
            if base:  # a step sees only the shards that it may replace
                positions = self._stale if self._draft.replaces else np.array(list(step.replaced), np.int64)
                base = Shards.of(base, positions).as_cache(job, base.snapshot)
            self._reusable.begin([*self._draft.empty_shards(), *(base.listed() if base and step.replaced else ())])
        writer = ColumnWriter(job, self._executors, base, self._reuse, self._reusable)
        columns = ColumnUpdate(job, table, writer, self._texts, found)
        with_text = writer.listed.with_column(self._texts.requested[0]) if self._texts.requested else writer.listed.tars
        column = LatentColumn(job, table, writer.listed, self._reuse, with_text)
        latents = Build(column, IMAGE_PASS, self._executors, columns.same_pass)
        self._announce(step, latents.plan, found)
        if job.run.dry_run:
            columns.count(latents)
            self._planned_replacements.append(step.replaced)
            self._planned_buckets.update(_buckets_of(table))
        else:
            if self._previous is None:
                self._commit.claim()
            with stop_on_signals(self._executors.stop):
                self._write(step, latents, columns, found)
            self._last_builds = latents, writer
        found.skipped = table.skips
        self._summary.include(found)

    def _announce(self, step: _PlannedWindow, plan: Plan[LatentColumn], found: Summary) -> None:
        """Count and log the work ahead, and refuse a suspect removal before any of it is done."""
        column, table = plan.column, step.table
        found.encoded = len(plan.encoded)
        found.bytes_to_encode = column.size(plan.rows_to_make)
        # A shard of new samples alone is written once, by the encoder.
        is_new = np.zeros(len(table.samples), bool)
        is_new[plan.rows_to_make[plan.slots_to_make.sum(axis=1) == table.slot_counts(plan.rows_to_make)]] = True
        found.bytes_to_rewrite = sum(column.size(shard) for shard in plan.pack().built if not is_new[shard].all())
        room_to_pack = max(found.bytes_to_rewrite, column.merging_allowance(plan.rows_to_make))
        found.bytes_needed = found.bytes_to_encode + room_to_pack
        self._require_room(plan)
        self._guard_step(step, plan)
        progress, removed = self._windows.progress_of(step.window), self._summary.removed
        log.info(
            f"{progress}{counted(len(table), 'sample')}: {found.encoded:,} to encode, "
            f"{len(table) - found.encoded:,} to reuse; {removed:,} to remove, {len(table.skips):,} skipped."
        )

    def _require_room(self, plan: Plan[LatentColumn]) -> None:
        """Refuse a step whose shards the next snapshot could not list."""
        job, (kept, built) = self._job, plan.pack()
        earlier = len(self._draft.staying()[0]) + sum(len(each.shards.table) for each in self._draft.finished)
        tables.require_room(job.storage, earlier + len(kept) + len(built), len(wanted_columns(job, self._texts)))

    def _write(self, step: _PlannedWindow, latents: Build[LatentColumn], columns: ColumnUpdate, found: Summary) -> None:
        """Complete each column, and hand the shards to the draft."""
        table, draft, skips_known = step.table, self._draft, len(step.table.skips)
        kept = sorted(latents.complete(), key=lambda each: each.shard.tar)
        column = latents.plan.column
        found.encoded = len(column.through_model(*latents.made(column)))
        found.encode_seconds, found.stage_seconds = latents.making_seconds, dict(latents.outcome.seconds)
        found.encoder, found.races = latents.outcome.encoder, latents.outcome.races
        if len(table.skips) > skips_known:
            self._require_samples(table)
            self._guard_step(step, latents.plan)
        if found.encoded:
            self._windows.note_rate(found.encoded / found.encode_seconds)

        members, catalogue = [each.samples for each in kept], table.catalogue
        shards = _shards_of(table, kept, self._sources)
        items = table.live_items()
        held_out = catalogue.rows["content"][items[catalogue.held_out[items]]]
        known = np.concatenate([held_out, catalogue.held_out_elsewhere])
        finished = Finished(
            shards,
            table.skips,
            step.inputs,
            lambda position: _shard_rows(table, members[position]),
            step.replaced,
            self._commit.base,
            held_out,
            known,
            self._partition(step, shards, table.skips[skips_known:]),
        )
        written: dict[Column, np.ndarray] = {}
        if kept:
            header = self._next_header(found)
            if self._is_one_step or any(each.of != CAPTION for each in self._texts.headers):
                fields = draft.fields_with(header, finished)
            else:  # they only name the samples that lack a value
                fields = shards.as_cache(self._job, header).fields
            written = columns.write(latents, members, fields)
        finished.shards = shards._replace(columns=dict(written))
        draft.finished.append(finished)

    def _partition(self, step: _PlannedWindow, shards: Shards, failures: list[Skip]) -> Partition | None:
        """Return the record of a window of archives. One whose outcome may change by itself is read again."""
        if step.counts is None:
            return None
        catalogue, settings = step.table.catalogue, self._settings(step.table.withheld > 0)
        may_pass = any(not skip.content for skip in failures)
        may_pass |= any(skip.reason == ALSO_HELD_OUT for skip in step.table.skips)
        readable = set(np.unique(catalogue.units[catalogue.rows["ok"]]).tolist())
        archives = [
            (*each.identity, "" if may_pass or readable.isdisjoint(each.units) else each.id(settings))
            for each in step.window.archives
        ]
        return Partition(archives, shards.table["name"].tobytes().hex(), step.counts)

    # Publishing

    def _next_header(self, found: Summary | None = None) -> Snapshot:
        """Return the header of a cache that has only this run's sources, with what the run has found."""
        previous, noted = self._previous, self._sources.to_json() | {"bucket_lists": self._lists()}
        if self._classes:
            noted["classes"] = self._classes
        if (previous and previous.snapshot.options.forced) or self._job.run.consent.forced not in (None, "removal"):
            noted["forced"] = True
        encoder = (found and found.encoder) or self._summary.encoder
        encoded_with = encoder or (previous.snapshot.encoded_with if previous else {})
        return replace(self._header, options=self._job.options.to_stored(**noted), encoded_with=encoded_with)

    def _publish_if_due(self, has_old_ahead: bool) -> None:
        """Publish before the next step. A plain `encode` first does all that may have a sample in the cache."""
        every, draft = self._job.run.publish_every, self._draft
        if every is None or time.perf_counter() < self._published_at + every:
            return
        if draft.has_samples and not (draft.replaces and (has_old_ahead or draft.may_lose_values(self._stale))):
            with stop_on_signals(self._executors.stop):
                self._publish(None)
            log.info("Snapshot %s is published. Encoding goes on.", self._summary.snapshot)
            draft.go_on()
            if self._reusable:
                self._reusable.hide(draft.names_outside())

    def _publish(self, tag: str | None) -> None:
        self._executors.check_stop()
        self._draft.publish(self._next_header(), tag)
        self._published_at = time.perf_counter()
        if self._summary.published:
            self._retire()

    def _retire(self) -> None:
        """Delete the pieces that the last step has packed."""
        builds, self._last_builds = self._last_builds, None
        with suppress(LatentCacheError):  # gc removes what is left
            if builds and self._commit.is_alone():
                for each in builds:
                    each.retire()

    def _finished(self, shards: np.ndarray) -> Summary:
        """Complete the summary, given the shards that are published or, in a dry run, those that would stay."""
        summary, buckets = self._summary, Counter(tables.samples_by_bucket(shards))
        buckets.update(self._planned_buckets)
        summary.buckets = dict(sorted((+buckets).items(), key=lambda item: _aspect(item[0])))
        summary.samples = buckets.total()
        summary.reused, summary.skipped = summary.samples - summary.encoded, in_order(summary.skipped)
        summary.seconds = time.perf_counter() - self._started
        return summary


def _new_summary(job: Job, commit: Commit) -> Summary:
    return Summary(dry_run=job.run.dry_run, snapshot=commit.base.snapshot.number if commit.base else None)


def _shards_of(table: SampleTable, shards: list[Kept], sources: SourceList) -> Shards:
    """Return a step's rows of the shard table, with a subset for each."""
    firsts = table.samples[[shard.samples[0] for shard in shards]]
    origins = zip(firsts["subset"].tolist(), table.catalogue.row_sources[firsts["item"]].tolist(), strict=True)
    names = list(map(source_name, sources.namings))
    subsets = [replace(table.subsets[subset], source=names[source]) for subset, source in origins]
    numbers = {subset: number for number, subset in enumerate(dict.fromkeys(subsets))}
    rows = [
        tables.shard_row(kept.shard, numbers[subset], table.bucket(kept.samples[0]))
        for kept, subset in zip(shards, subsets, strict=True)
    ]
    return Shards(list(numbers), tables.shard_table(rows), {})


def _buckets_of(table: SampleTable) -> dict[str, int]:
    samples = table.samples[table.live]
    shown = table.reference_shapes[samples["references"]]
    widths, heights = samples["bucket"].T
    return tables.count_by_bucket(widths, heights, None, samples["frames"], shown)


def _aspect(bucket: str) -> float:
    width, height = bucket.partition("+")[0].split("x")[:2]
    return int(width) / int(height)


def _shard_rows(table: SampleTable, samples: np.ndarray) -> "ShardRows":
    """Describe a shard's samples from the scan, so that no tar is read back for their fields."""
    from latentcache.cache.fields.writing import ShardRows  # it imports pyarrow

    items = table.samples["item"][samples]
    paths, captions, metadata, _ = zip(*map(ItemText.parse, table.catalogue.records(items)), strict=True)
    keys, ids = table.samples["key"][samples], table.catalogue.rows["content"][items]
    return ShardRows(keys, ids, list(paths), list(captions), table.with_clip_fields(samples, metadata))
