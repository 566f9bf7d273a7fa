"""The driver of an `encode`: it scans the sources, takes each column through the loop, and commits."""

import logging
import time
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from latentcache.buckets import Buckets
from latentcache.cache import Skip, Snapshot, tables
from latentcache.cache.cache import superseded_bytes
from latentcache.cache.snapshot import KINDS
from latentcache.cache.stored_options import StoredOptions
from latentcache.cache.tables import count_by_bucket
from latentcache.cache.writing import Change, Commit, FieldSources, claim
from latentcache.errors import LatentCacheError
from latentcache.executors import Executors
from latentcache.executors.tasks import Job
from latentcache.phrases import counted
from latentcache.pipeline import guards, whole_dataset
from latentcache.pipeline.catalogue import Catalogue, ItemText
from latentcache.pipeline.column_writer import ColumnUpdate, ColumnWriter, field_gaps
from latentcache.pipeline.guards import SourceList
from latentcache.pipeline.image_pass import IMAGE_PASS
from latentcache.pipeline.latents import LatentColumn
from latentcache.pipeline.loop import Build
from latentcache.pipeline.plan import Kept, Plan
from latentcache.pipeline.samples import SampleTable
from latentcache.pipeline.scan import scan
from latentcache.pipeline.scan_cache import ScanCache
from latentcache.pipeline.summary import Summary
from latentcache.pipeline.text_encoders import TextColumns
from latentcache.signals import stop_on_signals
from latentcache.storage import Storage

if TYPE_CHECKING:
    from latentcache.cache.fields.writing import ShardRows

log = logging.getLogger(__name__)

_NAMED = 3  # how many missing sources a refusal names


class Driver:
    """Takes one run through its steps. It alone writes the run's summary."""

    def __init__(self, job: Job, executors: Executors, commit: Commit, sources: SourceList) -> None:
        self._job, self._executors, self._commit, self._sources = job, executors, commit, sources
        self._previous = previous = commit.base
        self._started = time.perf_counter()
        self._summary = Summary(dry_run=job.run.dry_run, snapshot=previous.snapshot.number if previous else None)

    def scan_only(self) -> Summary:
        scan_cache = ScanCache(self._job.storage, writable=not self._job.run.dry_run, required=True)
        catalogue = self._scan(scan_cache)
        self._summary.skipped = [Skip(*problem) for problem in catalogue.problems()]
        scan_cache.tidy(catalogue, self._job.run.rehash)
        return self._finished()

    def run(self, snapshot: Snapshot, texts: TextColumns, reuse: list[Storage], stored: StoredOptions) -> Summary:
        """Bring the cache up to date, or in a dry run count what that would take.

        `snapshot` is what is known so far of the next one. `stored` holds the options of this cache, or for a new one
        those of the first cache to reuse.
        """
        run, summary = self._job.run, self._summary
        # A cache that may be up to date may be read-only too. A new one must fail before the work, not after it.
        scan_cache = ScanCache(self._job.storage, writable=not run.dry_run, required=self._previous is None)
        catalogue = self._scan(scan_cache)
        options = whole_dataset.with_supplied_conditioning(self._job.options, catalogue)
        job = self._job = replace(self._job, options=options)
        buckets = self._buckets(catalogue, stored)
        table = self._sample_table(catalogue, buckets)
        writer = ColumnWriter(job, self._executors, self._previous, reuse)
        columns = ColumnUpdate(job, table, writer, texts, summary)
        with_text = writer.listed.with_column(texts.requested[0]) if texts.requested else ()
        column = LatentColumn(job, table, writer.listed, reuse, with_text)
        latents = Build(column, IMAGE_PASS, self._executors, columns.same_pass)
        self._announce(latents.plan)
        if run.dry_run:
            columns.count(latents)
        else:
            self._write(replace(snapshot, options=self._stored_options(catalogue, buckets)), latents, columns)
            with suppress(LatentCacheError):  # the snapshot stands without these
                summary.reclaimable_bytes = superseded_bytes(job.storage)
                scan_cache.tidy(catalogue, run.rehash)
        widths, heights = table.samples["bucket"][table.live].T
        summary.samples = len(table)
        shown = table.reference_shapes[table.samples["references"][table.live]]
        summary.buckets = count_by_bucket(widths, heights, None, table.samples["frames"][table.live], shown)
        summary.reused, summary.skipped = summary.samples - summary.encoded, _in_order(table.skips)
        return self._finished()

    def _scan(self, scan_cache: ScanCache) -> Catalogue:
        catalogue = scan(self._job, self._executors, scan_cache)
        catalogue.labels = [naming.labels for naming in self._sources.namings]
        whole_dataset.require_images(catalogue, self._sources.locations)
        rows, summary = catalogue.rows, self._summary
        summary.scanned, summary.warnings = len(rows), catalogue.warnings()
        summary.missing_captions = int((catalogue.usable & ~rows["captioned"]).sum())
        summary.left_out = int(catalogue.left_out.sum())
        return catalogue

    def _buckets(self, catalogue: Catalogue, stored: StoredOptions) -> dict[int, Buckets]:
        """Return each resolution's buckets. A fitted list stays, or each added image could move all the others."""
        options = self._job.options
        stays = options.fitted and options.keeps_buckets_of(stored) and not self._job.run.refit
        return whole_dataset.bucket_lists(options, catalogue, stored.bucket_lists if stays else {})

    def _stored_options(self, catalogue: Catalogue, buckets: dict[int, Buckets]) -> StoredOptions:
        """Return the next snapshot's options, with what this run has found."""
        found = self._sources.to_json()
        found["bucket_lists"] = {str(resolution): each.to_json() for resolution, each in buckets.items()}
        if catalogue.classes:
            found["classes"] = catalogue.classes
        was_forced = self._previous is not None and self._previous.snapshot.options.forced
        if was_forced or self._job.run.consent.forced not in (None, "removal"):
            found["forced"] = True
        return self._job.options.to_stored(**found)

    def _sample_table(self, catalogue: Catalogue, buckets: dict[int, Buckets]) -> SampleTable:
        table, previous = SampleTable(self._job, catalogue, buckets), self._previous
        if previous and previous.snapshot.recipe_id == self._job.recipe_id and not self._job.run.rehash:
            table.fail_again(previous.skipped())
        guards.require_samples(table, self._job.run.strict)
        return table

    def _announce(self, plan: Plan[LatentColumn]) -> None:
        """Count and log the work ahead, and refuse a suspect removal before any of it is done."""
        column, table, summary = plan.column, plan.column.table, self._summary
        summary.encoded = len(plan.encoded)
        summary.bytes_to_encode = column.size(plan.rows_to_make)
        # A shard of new samples alone is written once, by the encoder.
        is_new = np.zeros(len(table.samples), bool)
        is_new[plan.rows_to_make[plan.slots_to_make.sum(axis=1) == table.slot_counts(plan.rows_to_make)]] = True
        summary.bytes_to_rewrite = sum(column.size(shard) for shard in plan.pack().built if not is_new[shard].all())
        room_to_pack = max(summary.bytes_to_rewrite, column.merging_allowance(plan.rows_to_make))
        summary.bytes_needed = summary.bytes_to_encode + room_to_pack
        summary.vanished_sources = self._sources.vanished
        for location in summary.vanished_sources:
            log.warning("The source %s is not among those given, so its samples are left out.", location)
        self._guard_removal(plan)
        log.info(
            f"{counted(len(table), 'sample')}: {summary.encoded:,} to encode, "
            f"{len(table) - summary.encoded:,} to reuse; {summary.removed:,} to remove, {len(table.skips):,} skipped."
        )

    def _guard_removal(self, plan: Plan[LatentColumn]) -> None:
        if self._previous is None:
            return
        changes = guards.count_changes(self._previous, plan)
        self._summary.removed, self._summary.changed = changes.removed, changes.changed
        removed = changes.removed - changes.passed_over  # those files are still there, so the path is right
        if 2 * removed > len(self._previous):
            left_out = "".join(f" The source {name} is not given." for name in self._sources.vanished[:_NAMED])
            suspect = "--where" if self._job.options.where else "the source's path, and that its disk is mounted"
            self._job.run.consent.require(
                "removal",
                f"This run would remove {removed:,} of the {len(self._previous):,} samples in "
                f"{self._job.storage.root}.{left_out} Check {suspect}.",
                by_name=self._previous.snapshot.options.forced,
            )

    def _write(self, snapshot: Snapshot, latents: Build[LatentColumn], columns: ColumnUpdate) -> None:
        """Complete each column, and publish them together."""
        commit, previous, table, summary = self._commit, self._previous, latents.plan.column.table, self._summary
        if not previous:
            claim(self._job.storage)
        with stop_on_signals(self._executors.stop):
            kept = self._complete_latents(latents)
            shards = [shard.samples for shard in kept]
            encoded_with = summary.encoder or (previous.snapshot.encoded_with if previous else {})
            sources = [naming.labels[0] or naming.name for naming in self._sources.namings]
            header, rows = _with_shards(replace(snapshot, encoded_with=encoded_with), table, kept, sources)
            carry = FieldSources(lambda position: _shard_rows(table, shards[position]), renew=True)
            change = Change(header, rows, _in_order(table.skips), {}, carry)
            fields, summary.fields_dropped = commit.fields_of(change)
            change = replace(change, column_tables=columns.write(latents, shards, fields))
            if previous and fields is not previous.fields:
                summary.gaps += field_gaps(self._job.storage.root, previous.fields, fields, summary.gaps)
            self._executors.check_stop()
            summary.snapshot, summary.published = commit.publish(change, self._job.run.tag, self._job.run.consent)
            if summary.published:
                with suppress(LatentCacheError):  # gc removes what is left
                    latents.retire()
                    columns.writer.retire()

    def _complete_latents(self, build: Build[LatentColumn]) -> list[Kept]:
        """Write the latents, and return their shards in the snapshot's order."""
        column, table, summary = build.plan.column, build.plan.column.table, self._summary
        skips_known = len(table.skips)
        shards = sorted(build.complete(), key=lambda kept: kept.shard.tar)
        summary.encoded = len(column.through_model(*build.made(column)))
        summary.encode_seconds = build.making_seconds
        summary.stage_seconds = dict(build.outcome.seconds)
        summary.encoder, summary.races = build.outcome.encoder, build.outcome.races
        if len(table.skips) > skips_known:
            guards.require_samples(table, self._job.run.strict)
            self._guard_removal(build.plan)
        return shards

    def _finished(self) -> Summary:
        self._summary.seconds = time.perf_counter() - self._started
        return self._summary


def _with_shards(
    header: Snapshot, table: SampleTable, shards: list[Kept], sources: list[str]
) -> tuple[Snapshot, np.ndarray]:
    """Return the header with its tensors and the subsets that have a shard, and the shard table."""
    firsts = table.samples[[shard.samples[0] for shard in shards]]
    origins = zip(firsts["subset"].tolist(), table.catalogue.row_sources[firsts["item"]].tolist(), strict=True)
    subsets = [replace(table.subsets[subset], source=sources[source]) for subset, source in origins]
    by_name = sorted(set(subsets), key=lambda subset: subset.name)
    numbers = {subset: number for number, subset in enumerate(by_name)}
    rows = [
        tables.shard_row(kept.shard, numbers[subset], table.bucket(kept.samples[0]))
        for kept, subset in zip(shards, subsets, strict=True)
    ]
    names = {slot.name for slot in table.variants.slots}
    kinds = tuple(kind for kind in KINDS if kind in names)
    header = replace(header, subsets=tuple(by_name), kinds=kinds, variants=table.variants.count)
    return header, tables.shard_table(rows)


def _in_order(skips: list[Skip]) -> list[Skip]:
    return sorted(skips, key=lambda skip: (skip.path, skip.reason))


def _shard_rows(table: SampleTable, samples: np.ndarray) -> "ShardRows":
    """Describe a shard's samples from the scan, so that no tar is read back for their fields."""
    from latentcache.cache.fields.writing import ShardRows  # it imports pyarrow

    items = table.samples["item"][samples]
    paths, captions, metadata, _ = zip(*map(ItemText.parse, table.catalogue.records(items)), strict=True)
    keys, ids = table.samples["key"][samples], table.catalogue.rows["content"][items]
    return ShardRows(keys, ids, list(paths), list(captions), list(metadata))
