"""What a stream tells its user about: batches too large for the buckets, damage, and columns that never come."""

import logging
import warnings

from latentcache.errors import DamageError, UsageError
from latentcache.stream.feed import Ready
from latentcache.stream.schedule import Schedule

logger = logging.getLogger(__name__)

_MUCH_PADDING = 0.1
_PATIENT_SAMPLES = 1000  # after which a metadata column that none had is taken for a typing error
_CALLER = 4  # the frame that made the stream


def review(schedule: Schedule) -> None:
    remedy = "Use a smaller batch, or encode with --min-bucket-size or --max-buckets."
    if excluded := schedule.excluded():
        if len(excluded) == len(schedule.totals):
            raise UsageError(f"leftovers='drop' leaves nothing: no bucket fills a global batch. {remedy}")
        listed = ", ".join("{}x{}".format(*schedule.mix.buckets[bucket]) for bucket in excluded[:10])
        samples = sum(schedule.totals[bucket] for bucket in excluded)
        message = f"leftovers='drop' never shows {samples} of the samples: their buckets are too small ({listed})."
        warnings.warn(f"{message} {remedy}", stacklevel=_CALLER)
    if (padding := schedule.padding()) > _MUCH_PADDING:
        warnings.warn(f"{padding:.0%} of each epoch is padding, with weight 0. {remedy}", stacklevel=_CALLER)


class Inspector:
    """Looks at each batch as it is handed out, so that nothing is said about one that was only read ahead."""

    def __init__(self, max_damaged: int, columns: tuple[str, ...]) -> None:
        self._max_damaged = max_damaged
        self._damaged: set[tuple[int, int]] = set()
        self._awaited, self._samples = set(columns), 0

    def inspect(self, ready: Ready) -> None:
        for sample, error in ready.problems:
            if sample not in self._damaged:
                self._tolerate(sample, error)
        if self._awaited:
            self._look_for_columns(ready)

    def _tolerate(self, sample: tuple[int, int], error: DamageError) -> None:
        if not self._max_damaged:
            raise error
        if len(self._damaged) >= self._max_damaged:
            raise DamageError(f"{error} That is more than max_damaged={self._max_damaged}.")
        self._damaged.add(sample)
        logger.warning("%s It has weight 0 (%d of at most %d).", error, len(self._damaged), self._max_damaged)

    def _look_for_columns(self, ready: Ready) -> None:
        self._awaited -= ready.columns
        self._samples += ready.step.size
        if self._awaited and (ready.step.last or self._samples >= _PATIENT_SAMPLES):
            logger.warning(
                "No sample so far has the metadata %s, so it is None. The last ones had %s.",
                *(sorted(self._awaited), sorted(ready.columns)[:20]),
            )
            self._awaited.clear()
