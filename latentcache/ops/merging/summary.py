"""What a merge did."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from latentcache.cache import Cache, Column, Shard
from latentcache.cache.column import CAPTION, FEATURE
from latentcache.ops.merging.plan import MergePlan
from latentcache.phrases import counted

log = logging.getLogger(__name__)


@dataclass
class MergeSummary:
    """The result of `merge`."""

    snapshot: int
    published: bool  # False if the destination held this very merge already
    samples: int
    left_out: int  # by `where`
    rekeyed: int  # samples whose key an earlier input has
    means_only: int  # samples that left their log-variance behind
    subsets: dict[str, int]
    buckets: dict[str, int]
    shards_copied: int  # these three count column shards too
    shards_packed: int
    shards_present: int
    bytes_written: int
    lacking: dict[str, int]  # samples without a value, by column or added field
    held_out: int  # training samples that were left out, since an input holds out the same file
    relabelled: list[str]  # the inputs whose classes got other numbers


def summarise(
    merged: Cache, published: bool, plan: MergePlan, outcomes: Mapping[Shard, str], held_out: int
) -> MergeSummary:
    """It also warns of each column and field that only some inputs have."""
    snapshot, tars = merged.snapshot, Counter(outcomes.values())
    subsets = Counter[str]()
    for number, count in merged.shards[["subset", "count"]].tolist():
        subsets[snapshot.subsets[number].name] += count
    had_logvar = sum(planned.count for planned in plan.shards if planned.input.snapshot.recipe.get("logvar"))
    return MergeSummary(
        snapshot=snapshot.number,
        published=published,
        samples=len(merged),
        left_out=sum(len(each.cache) for each in plan.inputs) - len(merged) - held_out,
        rekeyed=sum(plan.rekeyed.values()),
        means_only=0 if snapshot.recipe.get("logvar") else had_logvar,
        subsets=dict(sorted(subsets.items())),
        buckets=merged.buckets,
        shards_copied=tars["copied"],
        shards_packed=tars["packed"],
        shards_present=tars["present"],
        bytes_written=sum(shard.size for shard, outcome in outcomes.items() if outcome != "present"),
        lacking=_lacking_fields(merged, plan) | _lacking_columns(merged),
        held_out=held_out,
        relabelled=[each.root for each in plan.inputs if each.edit],
    )


def _lacking_fields(merged: Cache, plan: MergePlan) -> dict[str, int]:
    lacking = {name: facts.lacking for name, facts in merged.fields.added.items() if facts.lacking}
    for name in lacking:
        if roots := [each.root for each in plan.inputs if name not in each.cache.fields.names]:
            log.warning("The field %s is null for the samples of %s. `add-table` fills it.", name, ", ".join(roots))
    return lacking


def _lacking_columns(merged: Cache) -> dict[str, int]:
    lacking = {column: count for column in merged.column_tables if (count := merged.lacking(column))}
    for column, count in lacking.items():
        log.warning("The column %s has no value for %s. %s", column.label, counted(count, "sample"), _remedy(column))
    return {column.label: count for column, count in lacking.items()}


def _remedy(column: Column) -> str:
    if column.kind == FEATURE:
        return f"Encode their cache with --features {column.name}=MODEL, and merge again."
    of = "" if column.of == CAPTION else f" --of {column.of}"
    return f"`latentcache add-text DEST {column.name}{of}` fills it."
