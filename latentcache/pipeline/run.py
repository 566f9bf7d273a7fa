"""The one driver: scan, plan, encode, pack, publish."""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from latentcache.buckets import BucketOptions, Buckets
from latentcache.cache import Cache, Skip, Snapshot, Text, layout
from latentcache.cache.cache import count_by_bucket
from latentcache.cache.history import claim, publish, read_tag, write_tag
from latentcache.cache.maintenance.gc import superseded_bytes
from latentcache.cache.text_identity import TextIdentity
from latentcache.declarations import RunOptions
from latentcache.errors import LatentCacheError
from latentcache.executors import Executors
from latentcache.executors.job import Job
from latentcache.models.families import FAMILIES
from latentcache.pipeline import guards
from latentcache.pipeline.build import Build
from latentcache.pipeline.plan.columns import Kept, Plan
from latentcache.pipeline.plan.companions import TextColumn
from latentcache.pipeline.plan.latents import LatentColumn
from latentcache.pipeline.plan.listed import Listed
from latentcache.pipeline.plan.samples import SampleTable
from latentcache.pipeline.plan.selection import bucket_lists
from latentcache.pipeline.publishing import Publication, in_order
from latentcache.pipeline.roster import Roster
from latentcache.pipeline.scan.catalogue import Catalogue
from latentcache.pipeline.scan.memo import Memo
from latentcache.pipeline.scan.scanning import scan, with_supplied_partners
from latentcache.pipeline.summary import Summary
from latentcache.pipeline.write.captions import FROM_CAPTIONS
from latentcache.pipeline.write.feed import FROM_PIXELS
from latentcache.signals import stop_on_signals
from latentcache.storage import Storage

log = logging.getLogger(__name__)

_NAMED = 3  # of the sources that have gone, in a refusal


class Driver:
    """Takes one run through its steps. It alone writes the run's summary."""

    def __init__(self, job: Job, executors: Executors, previous: Cache | None, roster: Roster) -> None:
        self._job, self._executors, self._previous, self._roster = job, executors, previous, roster
        self._started = time.perf_counter()
        self._summary = Summary(dry_run=job.run.dry_run, snapshot=previous.snapshot.number if previous else None)

    def scan_only(self) -> Summary:
        memo = Memo(self._job.storage, writable=not self._job.run.dry_run, required=True)
        catalogue = self._scan(memo)
        self._summary.skipped = [Skip(*problem) for problem in catalogue.problems()]
        memo.tidy(catalogue, self._job.run.rehash)
        return self._finished()

    def run(
        self, snapshot: Snapshot, text: TextIdentity | None, reuse: list[Storage], stored: Mapping[str, object]
    ) -> Summary:
        """`snapshot` is what is known so far of the next one.

        `stored` holds the options of this cache, or for a new one those of the first cache to reuse.
        """
        run, summary = self._job.run, self._summary
        # A cache that may be up to date may be read-only too. A new one must fail before the work, not after it.
        memo = Memo(self._job.storage, writable=not run.dry_run, required=self._previous is None)
        catalogue = self._scan(memo)
        job = self._job = replace(self._job, options=with_supplied_partners(self._job.options, catalogue))
        buckets = self._buckets(catalogue, stored)
        table = self._sample_table(catalogue, buckets)
        column = LatentColumn(job, table, Listed.of(self._previous, job), reuse)
        latents = Build(column, FROM_PIXELS, self._executors)
        self._announce(latents.plan)
        if not run.dry_run:
            lists = {str(resolution): each.to_json() for resolution, each in buckets.items()}
            settled = {"masks": job.options.masks, "pairs": job.options.pairs, "bucket_lists": lists}
            self._write(replace(snapshot, options=snapshot.options | settled), latents, text, reuse)
            with suppress(LatentCacheError):  # the snapshot stands without these
                summary.reclaimable_bytes = superseded_bytes(job.storage)
                memo.tidy(catalogue, run.rehash)
        elif text:
            kept, built = latents.plan.pack()
            shards = [shard.samples for shard in kept] + built
            summary.captions_encoded = len(self._text_build(column, shards, reuse).plan.encoded)
        widths, heights = table.samples["bucket"][table.live].T
        summary.samples, summary.buckets = len(table), count_by_bucket(widths, heights)
        summary.reused, summary.skipped = summary.samples - summary.encoded, in_order(table.skips)
        return self._finished()

    def _scan(self, memo: Memo) -> Catalogue:
        catalogue = scan(self._job, self._executors, memo, self._job.run.rehash)
        catalogue.labels = [naming.labels for naming in self._roster.namings]
        guards.require_images(catalogue, self._roster.places)
        rows, summary = catalogue.rows, self._summary
        summary.scanned, summary.warnings = len(rows), catalogue.warnings()
        summary.missing_captions = int((rows["ok"] & ~rows["captioned"]).sum())
        return catalogue

    def _buckets(self, catalogue: Catalogue, stored: Mapping[str, object]) -> dict[int, Buckets]:
        """A fitted list stays as it is, or else each added image could move all the others."""
        options, stored_family = self._job.options, FAMILIES.get(str(stored.get("model")))
        same_multiple = stored_family is not None and stored_family.multiple == options.family.multiple
        still_fits = same_multiple and options.unchanged_since(dict(stored), BucketOptions)
        lists = stored.get("bucket_lists") if options.fitted and still_fits and not self._job.run.refit else None
        return bucket_lists(options, catalogue, lists if isinstance(lists, dict) else {})

    def _sample_table(self, catalogue: Catalogue, buckets: dict[int, Buckets]) -> SampleTable:
        table, previous = SampleTable(self._job, catalogue, buckets), self._previous
        if previous and previous.snapshot.recipe_id == self._job.recipe_id and not self._job.run.rehash:
            table.fail_again(previous.skipped())
        guards.require_samples(table, self._job.run.strict)
        return table

    def _announce(self, plan: Plan[LatentColumn]) -> None:
        column, table, summary = plan.column, plan.table, self._summary
        summary.encoded = len(plan.encoded)
        summary.bytes_to_encode = column.size(plan.makers)
        # A shard of new samples alone is written once, by the encoder.
        is_new = np.zeros(len(table.samples), bool)
        is_new[plan.makers[plan.made.all(axis=1)]] = True
        summary.bytes_to_rewrite = sum(column.size(shard) for shard in plan.pack().built if not is_new[shard].all())
        room_to_pack = max(summary.bytes_to_rewrite, column.merging_allowance(plan.makers))
        summary.bytes_needed = summary.bytes_to_encode + room_to_pack
        summary.vanished_sources = self._roster.vanished
        for place in summary.vanished_sources:
            log.warning("The source %s is not among those given, so its samples are left out.", place)
        self._guard_removal(plan)
        log.info(
            f"{len(table):,} samples: {summary.encoded:,} to encode, {len(table) - summary.encoded:,} to reuse; "
            f"{summary.removed:,} to remove, {len(table.skips):,} skipped."
        )

    def _guard_removal(self, plan: Plan[LatentColumn]) -> None:
        if self._previous is None:
            return
        removed = self._summary.removed = guards.count_removed(self._previous, plan)
        if 2 * removed > len(self._previous) and not self._job.run.force:
            left_out = "".join(f" The source {place} is not given." for place in self._roster.vanished[:_NAMED])
            need_force(
                self._job.run,
                f"This run would remove {removed:,} of the {len(self._previous):,} samples in "
                f"{self._job.storage.root}.{left_out} Check the source's path, and that its disk is mounted.",
            )

    def _write(
        self, snapshot: Snapshot, latents: Build[LatentColumn], text: TextIdentity | None, reuse: list[Storage]
    ) -> None:
        """Complete each column, and publish them together."""
        if not self._previous:
            claim(self._job.storage)
        column, summary = latents.plan.column, self._summary
        with stop_on_signals(self._executors.stop):
            shards = self._complete_latents(latents)
            completed: list[Build[LatentColumn] | Build[TextColumn]] = [latents]
            companions = []
            if text:
                embeddings = self._text_build(column, [shard.samples for shard in shards], reuse)
                *companions, empty = (companion.donor.shard for companion in embeddings.complete())
                completed.append(embeddings)
                summary.captions_encoded, summary.captions_truncated = embeddings.encoded, embeddings.outcome.truncated
                snapshot = replace(snapshot, text=Text(text.recipe, empty, text.record()))
            encoded_with = summary.encoder or (self._previous.snapshot.encoded_with if self._previous else {})
            snapshot = replace(snapshot, encoded_with=encoded_with)
            self._publish(Publication.of(snapshot, column.table, shards, companions))
            if summary.published:
                with suppress(LatentCacheError):  # gc removes what is left
                    for build in completed:
                        build.retire()

    def _complete_latents(self, build: Build[LatentColumn]) -> list[Kept]:
        """Their shards, in the snapshot's order."""
        table, summary = build.plan.table, self._summary
        skips_known = len(table.skips)
        shards = sorted(build.complete(), key=lambda shard: shard.donor.shard.tar)
        summary.encoded, summary.encode_seconds = build.encoded, build.making_seconds
        summary.stage_seconds = dict(build.outcome.seconds)
        summary.encoder, summary.races = build.outcome.encoder, build.outcome.races
        if len(table.skips) > skips_known:
            guards.require_samples(table, self._job.run.strict)
            self._guard_removal(build.plan)
        return shards

    def _text_build(self, latents: LatentColumn, shards: list[np.ndarray], reuse: list[Storage]) -> Build[TextColumn]:
        column = TextColumn(self._job, latents.table, latents.listed, reuse, shards)
        return Build(column, FROM_CAPTIONS, self._executors)

    def _publish(self, publication: Publication) -> None:
        job, previous, tag = self._job, self._previous, self._job.run.tag
        lost = not job.storage.exists(layout.snapshot_file(job.generation))  # readers warn until there is a newer one
        changed = previous is None or lost or publication.differs_from(previous, job.options)
        number = previous.snapshot.number if previous and not changed else job.generation + 1
        tagged = read_tag(job.storage, tag) if tag else None
        if tagged not in (None, number):
            need_force(self._job.run, f"The tag {tag!r} already names snapshot {tagged}. The work is kept.")
        if changed:
            self._executors.check_stop()
            publish(job.storage, job.generation, publication.snapshot, publication.shards, publication.skips)
        if tag and tagged != number:
            write_tag(job.storage, tag, number)
        self._summary.snapshot, self._summary.published = number, changed

    def _finished(self) -> Summary:
        self._summary.seconds = time.perf_counter() - self._started
        return self._summary


def need_force(run: RunOptions, message: str) -> None:
    if not (run.force or run.dry_run):
        raise LatentCacheError(f"{message} If this is what you want, add --force.")
    log.warning(message if run.force else f"{message} A real run needs --force.")
