"""What a stream refuses or warns of: when it is made, when it resumes, and as it hands out each batch."""

import logging
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches

import numpy as np

from latentcache.cache import Cache
from latentcache.cache.history import usable_numbers
from latentcache.cache.layout import require_not_removed
from latentcache.errors import DamageError, UsageError
from latentcache.phrases import shell_words
from latentcache.stream.batches.load import DamagedSample
from latentcache.stream.batches.prefetch import Ready
from latentcache.stream.options import SelectionOptions
from latentcache.stream.order.mix import Mix, MixedSubset, rates_of
from latentcache.stream.order.schedule import Schedule

logger = logging.getLogger(__name__)

_MUCH_PADDING = 0.1
_SAMPLES_BEFORE_WARNING = 1000  # after which a metadata column that none had is taken for a typing error
_ALIKE = 0.75
_LISTED = 20
_CALLER = 4  # the frame that made the stream
_OLDER = "Resuming on snapshot %d of %s rather than the newest, %d, %s.%s"
_NULL = "A field that a sample lacks is NULL, which meets no comparison: add `OR field IS NULL` to keep those."
_MOVE = " To move on, open the newest with new_snapshot='now' or 'next_epoch'."


def warn_of_rate_limits(caches: Iterable[Cache]) -> None:
    """Warn of caches that are streamed from the Hugging Face Hub, which rations requests."""
    for root in (cache.storage.root for cache in caches):
        if root.startswith("hf://"):
            logger.warning(
                "Streaming from the Hugging Face Hub takes up to two requests for each sample, and the Hub allows a "
                "few thousand in five minutes. To train from this cache, fetch it first: latentcache copy %s FOLDER",
                shell_words(root),
            )


def check_labels(caches: Sequence[Cache], metadata: Sequence[str], where: str | None) -> None:
    """Refuse to use `label` if the caches number their classes differently.

    The stream does not renumber them: a new class in one cache would then move those of another under a trained model.
    """
    longest = max(caches, key=lambda cache: len(cache.snapshot.classes))
    for cache in caches:
        for label, (ours, theirs) in enumerate(zip(longest.snapshot.classes, cache.snapshot.classes, strict=False)):
            if ours != theirs:
                if "label" not in metadata and not _filters_by_label(where):
                    return
                raise UsageError(
                    f"The label {label} is {ours!r} in {longest.storage.root} and {theirs!r} in {cache.storage.root}.",
                    "Use the field class_name, or give them one numbering with `latentcache merge`.",
                )


def _filters_by_label(where: str | None) -> bool:
    if where is None:
        return False
    from latentcache.cache.fields.sql import Condition  # it imports DuckDB

    return Condition(where).uses("label")


def check_filter(mix: Mix, options: SelectionOptions) -> None:
    """Refuse a filter that defeats a weight, or empties a cache that it cannot judge. Warn of other empty caches."""
    if not mix.matches:
        return
    rates = rates_of(mix.subsets, np.zeros(len(mix.subsets)), replace(options, weights=None))
    wanted = [subset for subset, rate in zip(mix.subsets, rates, strict=True) if rate]
    read = [mix.subsets[subset] for subset in np.unique(mix.subset_of)]
    fault = None
    if options.weights:
        names = [name for name, weight in options.weights.items() if weight]
        emptied = [repr(name) for name in names if _has(wanted, name) and not _has(read, name)]
        if emptied:
            fault = f"so the weights cannot hold. {_NULL} To leave a subset out, give it the weight 0."
    else:
        labels = dict.fromkeys(subset.label for subset in mix.subsets)
        wanted_labels = {subset.label for subset in wanted}
        caches = zip(labels, mix.caches, mix.matches.bits(), strict=True)
        empty_caches = [cache for label, cache, bits in caches if label in wanted_labels and not bits.any()]
        emptied = [cache.storage.root for cache in empty_caches]
        if empty_caches and options.where and (absent := _absent_fields(empty_caches, mix, options.where)):
            emptied = list(absent)
            fault = (
                f"where the field {absent[emptied[0]]!r} is missing. {_NULL} "
                "Or add the field with `latentcache add-table`, or name the other caches in subsets=."
            )
    message = f"The filter keeps no sample of {' or '.join(emptied)}"
    if fault and not options.validation:  # a few held-out samples may well all fail it
        raise UsageError(f"{message}, {fault}")
    if emptied:
        warnings.warn(f"{message}, so the others fill the epoch. {_NULL}", stacklevel=_CALLER - 1)


def _has(subsets: Iterable[MixedSubset], name: str) -> bool:
    return any(subset.has_name(name) for subset in subsets)


def _absent_fields(caches: Iterable[Cache], mix: Mix, where: str) -> dict[str, str]:
    """Return, by each cache's location, a field of the condition that only other caches have."""
    from latentcache.cache.fields.sql import Condition  # it imports DuckDB

    used = list(filter(Condition(where).uses, (name for cache in mix.caches for name in cache.fields.names)))
    return {
        cache.storage.root: name
        for cache in caches
        for name in used
        if name.lower() not in map(str.lower, cache.fields.names)
    }


def warn_of_old_snapshots(opened: Mix, resumed: Mix) -> None:
    """Warn if a state resumes on an older snapshot, whose cache has since gained samples that it will not see."""
    for label, saved in zip(resumed.labels, resumed.caches, strict=True):
        cache = opened.caches[opened.labels.index(label)]
        newest = max(usable_numbers(cache.storage), default=0)
        if saved.snapshot.number < newest:
            until = "until this epoch ends" if cache.snapshot.number == newest else "so its changes are not seen"
            advice = "" if cache.snapshot.number == newest else _MOVE
            logger.warning(_OLDER, saved.snapshot.number, cache.storage.root, newest, until, advice)


def check_schedule(schedule: Schedule) -> None:
    """Refuse an epoch without steps. Warn of buckets that are never shown, and of much padding."""
    smaller = "a smaller batch, or encode with --min-bucket-size or --max-buckets"
    if schedule.options.pack:
        remedy = "Use a smaller token_budget, or fewer ranks."
    elif schedule.options.same_bucket and schedule.world_size > 1:
        remedy = f"same_bucket=False lets each rank take its own bucket. Or use {smaller}."
    else:
        remedy = f"Use {smaller}."
    excluded, padding = schedule.excluded(), schedule.padding()
    if excluded:
        if len(excluded) == len(schedule.totals):
            is_shared = schedule.options.same_bucket and not schedule.options.pack
            cause = "no bucket fills a global batch" if is_shared else "the samples do not fill one step"
            raise UsageError(f"leftovers='drop' leaves nothing: {cause}.", remedy)
        listed = ", ".join(schedule.mix.buckets[bucket].name for bucket in excluded[:10])
        samples = sum(schedule.totals[bucket] for bucket in excluded)
        message = f"leftovers='drop' never shows {samples} of the samples: their buckets are too small ({listed})."
        warnings.warn(f"{message} {remedy}", stacklevel=_CALLER)
    if padding > _MUCH_PADDING:
        warnings.warn(f"{padding:.0%} of each epoch is padding, with weight 0. {remedy}", stacklevel=_CALLER)


class BatchChecker:
    """Checks each batch as it is handed out, so that nothing is said about one that was only read ahead."""

    def __init__(self, max_damaged: int, columns: tuple[str, ...]) -> None:
        self._max_damaged = max_damaged
        self._damaged: set[tuple[int, int]] = set()  # by shard and row
        self._asked, self._unseen, self._samples = set(columns), set(columns), 0
        self._others: set[str] = set()  # columns that samples had, and nobody asked for

    def inspect(self, ready: Ready, mix: Mix) -> None:
        """Count a batch's damaged samples against `max_damaged`, and note which metadata it has."""
        for sample in ready.damaged:
            if (sample.shard, sample.row) not in self._damaged:
                cache = mix.caches[mix.cache_of[sample.shard]]
                require_not_removed(cache.storage, cache.snapshot.number)
                self._tolerate(sample)
        if self._unseen:
            self._look_for_columns(ready)

    def report_missing_columns(self) -> None:
        """Warn, once, of metadata that was asked for and that no sample has had."""
        if self._unseen and self._samples:
            known = sorted(self._others | (self._asked - self._unseen))
            likely = [name for missing in sorted(self._unseen) for name in self._spellings(missing)]
            names = [*dict.fromkeys(likely + known)]
            logger.warning(
                "No sample so far has the metadata %s, so it is None. They have %s%s.",
                ", ".join(map(repr, sorted(self._unseen))),
                ", ".join(map(repr, names[:_LISTED])) or "no metadata",
                ", ..." * (len(names) > _LISTED),
            )
            self._unseen.clear()

    def _tolerate(self, sample: DamagedSample) -> None:
        shard, row, error = sample
        if not self._max_damaged:
            raise error
        if len(self._damaged) >= self._max_damaged:
            raise DamageError(f"{error} That is more than max_damaged={self._max_damaged}.")
        self._damaged.add((shard, row))
        logger.warning("%s It has weight 0 (%d of at most %d).", error, len(self._damaged), self._max_damaged)

    def _look_for_columns(self, ready: Ready) -> None:
        self._unseen -= ready.columns
        self._others |= ready.columns - self._asked
        self._samples += ready.step.size
        # A column may be rare, so only one that looks like a misspelling is reported before many samples lack it.
        if ready.step.last or self._samples >= _SAMPLES_BEFORE_WARNING or any(map(self._spellings, self._unseen)):
            self.report_missing_columns()

    def _spellings(self, name: str) -> list[str]:
        return get_close_matches(name, self._others, cutoff=_ALIKE)
