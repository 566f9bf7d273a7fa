"""The one driver: scan, plan, encode, pack, publish."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latentcache.buckets import BucketOptions, Buckets, choose_buckets
from latentcache.cache import Cache, Shard, Snapshot, Text, layout, tables
from latentcache.cache.cache import count_by_bucket
from latentcache.cache.maintenance.gc import superseded_bytes
from latentcache.cache.snapshot import claim, publish, read_tag, write_tag
from latentcache.cache.text_identity import TextIdentity
from latentcache.checks import boolean
from latentcache.errors import LatentCacheError
from latentcache.executors import Executors
from latentcache.executors.job import Job
from latentcache.models.families import FAMILIES
from latentcache.models.vae.identity import VaeIdentity
from latentcache.options import Options, same_json
from latentcache.pipeline import guards
from latentcache.pipeline.build import Build
from latentcache.pipeline.plan.samples import SampleTable
from latentcache.pipeline.plan.shards import Kept, Plan
from latentcache.pipeline.roster import Roster
from latentcache.pipeline.scan.catalogue import Catalogue
from latentcache.pipeline.scan.memo import Memo
from latentcache.pipeline.scan.scanning import scan, with_supplied_partners
from latentcache.pipeline.summary import Summary
from latentcache.signals import stop_on_signals
from latentcache.storage import Storage

log = logging.getLogger(__name__)

_NAMED = 3  # of the sources that have gone, in a refusal


@dataclass(frozen=True)
class Flags:
    """What applies to this run alone."""

    force: bool = False
    rehash: bool = False
    refit: bool = False
    strict: bool = False
    dry_run: bool = False
    tag: str | None = None

    def __post_init__(self) -> None:
        for name in ("force", "rehash", "refit", "strict", "dry_run"):
            object.__setattr__(self, name, boolean(name, getattr(self, name)))


class Driver:
    def __init__(self, job: Job, executors: Executors, previous: Cache | None, flags: Flags, roster: Roster) -> None:
        self._job, self._executors, self._previous, self._flags, self._roster = job, executors, previous, flags, roster
        self._started = time.perf_counter()
        self.summary = Summary(dry_run=flags.dry_run, snapshot=previous.snapshot.number if previous else None)

    def scan(self, memo: Memo) -> Catalogue:
        catalogue = scan(self._job, self._executors, memo, self._flags.rehash)
        catalogue.labels = [naming.labels for naming in self._roster.namings]
        guards.require_images(catalogue, self._roster.places)
        rows, summary = catalogue.rows, self.summary
        summary.scanned, summary.warnings = len(rows), catalogue.warnings()
        summary.missing_captions = int((rows["ok"] & ~rows["captioned"]).sum())
        return catalogue

    def scan_only(self) -> Summary:
        memo = Memo(self._job.storage, writable=not self._flags.dry_run, required=True)
        catalogue = self.scan(memo)
        self.summary.skipped = [tables.Skip(*problem) for problem in catalogue.problems()]
        memo.tidy(catalogue, self._flags.rehash)
        self.summary.seconds = time.perf_counter() - self._started
        return self.summary

    def run(self, draft: Snapshot, text: TextIdentity | None, reuse: list[Storage], stored: dict[str, Any]) -> Summary:
        """`stored` holds the options of this cache, or for a new one those of the first cache to reuse."""
        job, flags, previous, summary = self._job, self._flags, self._previous, self.summary
        # A cache that may be up to date may be read-only too. A new one must fail before the work, not after it.
        memo = Memo(job.storage, writable=not flags.dry_run, required=previous is None)
        catalogue = self.scan(memo)
        job = self._job = replace(job, options=with_supplied_partners(job.options, catalogue))
        draft = replace(draft, options=draft.options | {"masks": job.options.masks, "pairs": job.options.pairs})
        buckets = self._buckets(catalogue, stored)
        wanted = SampleTable(job, catalogue, buckets)
        if previous and previous.snapshot.recipe_id == job.recipe_id and not flags.rehash:
            wanted.fail_again(previous.skipped())
        guards.require_samples(wanted, flags.strict)
        build = Build(job, wanted, reuse, previous, self._executors, summary)
        self._announce(build)
        if not flags.dry_run:
            if not previous:
                claim(job.storage)
            options = draft.options | {"bucket_lists": {str(r): b.to_json() for r, b in buckets.items()}}
            with stop_on_signals(self._executors.stop):
                skips_known = len(wanted.skips)
                kept = sorted(build.latents(), key=lambda k: k.donor.shard.tar)
                if len(wanted.skips) > skips_known:
                    guards.require_samples(wanted, flags.strict)
                    self._guard_removal(build.plan)
                self._publish(replace(draft, options=options, encoded_with=summary.encoder), text, build, wanted, kept)
            with suppress(LatentCacheError):  # the snapshot stands without these
                summary.reclaimable_bytes = superseded_bytes(job.storage)
                memo.tidy(catalogue, flags.rehash)
        bucket = wanted.samples["bucket"][wanted.live]
        summary.samples, summary.buckets = len(wanted), count_by_bucket(bucket[:, 0], bucket[:, 1])
        summary.reused, summary.skipped = summary.samples - summary.encoded, _sorted(wanted.skips)
        summary.seconds = time.perf_counter() - self._started
        return summary

    def _buckets(self, catalogue: Catalogue, stored: dict[str, Any]) -> dict[int, Buckets]:
        """A fitted list stays as it is, or else each added image could move all the others."""
        options, rows = self._job.options, catalogue.rows
        same = options.unchanged_since(stored, BucketOptions)
        keep = options.fitted and same and self._same_multiple(stored) and not self._flags.refit
        lists = dict(stored.get("bucket_lists", {})) if keep else {}
        sizes = np.stack([rows["width"][rows["ok"]], rows["height"][rows["ok"]]], axis=1)
        return {
            resolution: Buckets.from_json(lists[str(resolution)])
            if str(resolution) in lists
            else choose_buckets(options, resolution, options.family.multiple, sizes)
            for resolution in options.resolutions
        }

    def _same_multiple(self, stored: dict[str, Any]) -> bool:
        family = FAMILIES.get(str(stored.get("model")))
        return family is not None and family.multiple == self._job.options.family.multiple

    def _announce(self, build: Build) -> None:
        plan, summary = build.plan, self.summary
        kept, built = plan.pack()
        summary.encoded = len(plan.through_vae)
        summary.bytes_to_encode = plan.size(plan.makers)
        # A shard of new samples alone is written once, by the encoder.
        whole = np.zeros(len(plan.wanted.samples), bool)
        whole[plan.makers[plan.made.all(axis=1)]] = True
        summary.bytes_to_rewrite = sum(plan.size(samples) for samples in built if not whole[samples].all())
        summary.bytes_needed = summary.bytes_to_encode + max(summary.bytes_to_rewrite, plan.merging_allowance())
        if self._flags.dry_run and self._job.text_recipe:
            summary.captions_encoded = int((build.text_plan([k.samples for k in kept] + built).makers >= 0).sum())
        summary.vanished_sources = self._roster.vanished
        for place in summary.vanished_sources:
            log.warning("The source %s is not among those given, so its samples are left out.", place)
        self._guard_removal(plan)
        log.info(
            f"{len(plan.wanted):,} samples: {summary.encoded:,} to encode, {len(plan.wanted) - summary.encoded:,} to "
            f"reuse; {summary.removed:,} to remove, {len(plan.wanted.skips):,} skipped."
        )

    def _guard_removal(self, plan: Plan) -> None:
        if self._previous is None:
            return
        removed = self.summary.removed = guards.count_removed(self._previous, plan)
        if 2 * removed > len(self._previous) and not self._flags.force:
            left_out = "".join(f" The source {place} is not given." for place in self._roster.vanished[:_NAMED])
            need_force(
                self._flags,
                f"This run would remove {removed:,} of the {len(self._previous):,} samples in "
                f"{self._job.storage.root}.{left_out} Check the source's path, and that its disk is mounted.",
            )

    def _publish(
        self, draft: Snapshot, text: TextIdentity | None, build: Build, wanted: SampleTable, kept: list[Kept]
    ) -> None:
        job, previous, summary, tag = self._job, self._previous, self.summary, self._flags.tag
        companions: Sequence[Shard | None] = [None] * len(kept)
        if text:
            *companions, empty = build.companions(kept)
            draft = replace(draft, text=Text(text.recipe, empty, text.record()))
        used = [wanted.subsets[wanted.samples["subset"][k.samples[0]]] for k in kept]
        numbers = {subset: n for n, subset in enumerate(sorted(set(used), key=lambda subset: subset.name))}
        draft = replace(draft, subsets=tuple(numbers))
        rows = [tables.shard_row(k.donor.shard, numbers[s], c) for k, s, c in zip(kept, used, companions, strict=True)]
        table, skips = np.array(rows, tables.SHARDS), _sorted(wanted.skips)
        lost = not job.storage.exists(layout.snapshot_file(job.generation))  # readers warn until there is a newer one
        changed = previous is None or lost or _differs(previous, job.options, draft, table, skips)
        number = previous.snapshot.number if previous and not changed else job.generation + 1
        tagged = read_tag(job.storage, tag) if tag else None
        if tagged not in (None, number):
            need_force(self._flags, f"The tag {tag!r} already names snapshot {tagged}. The work is kept.")
        if changed:
            self._executors.check_stop()
            if previous and not draft.encoded_with:
                draft = replace(draft, encoded_with=previous.snapshot.encoded_with)
            publish(job.storage, job.generation, draft, table, skips)
            shards = [*(k.donor.shard for k in kept), *companions, draft.text.empty if draft.text else None]
            with suppress(LatentCacheError):  # gc removes what is left
                build.retire({shard.tar for shard in shards if shard})
        if tag and tagged != number:
            write_tag(job.storage, tag, number)
        summary.snapshot, summary.published = number, changed


def need_force(flags: Flags, message: str) -> None:
    if not (flags.force or flags.dry_run):
        raise LatentCacheError(f"{message} If this is what you want, add --force.")
    log.warning(message if flags.force else f"{message} A real run needs --force.")


def _differs(previous: Cache, options: Options, draft: Snapshot, table: np.ndarray, skips: list[tables.Skip]) -> bool:
    """Where the dataset lies is a record only: moving it changes nothing."""
    old = previous.snapshot
    return not (
        options.unchanged_since(old.options, Options)
        and (old.subsets, old.text and old.text.empty) == (draft.subsets, draft.text and draft.text.empty)
        and previous.shards.tobytes() == table.tobytes()
        and list(previous.skipped()) == skips
        and same_json(_respelled(old), _respelled(draft))
    )


def _respelled(snapshot: Snapshot) -> list[Any] | None:
    """Its VAE and its bucket lists as this release writes them, so that an upgrade is no difference."""
    try:
        lists = {side: Buckets.from_json(each).to_json() for side, each in snapshot.options["bucket_lists"].items()}
        vae = VaeIdentity.from_json(snapshot.vae)
    except (LookupError, TypeError, ValueError, AttributeError, LatentCacheError):
        return None
    return [lists, vae.to_json() | {"config": None}]  # the recipe answers for the VAE's configuration


def _sorted(skips: list[tables.Skip]) -> list[tables.Skip]:
    return sorted(skips, key=lambda skip: (skip.path, skip.reason))
