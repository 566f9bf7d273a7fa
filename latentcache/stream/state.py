"""A stream's saved state, and the snapshots on which it resumes.

The state is plain JSON. Its keys never vary, because distributed checkpoints load only those they know.
"""

import logging
from collections.abc import Callable, Mapping
from operator import le
from typing import Any, NamedTuple

import numpy as np

from latentcache.cache import Cache
from latentcache.errors import LatentCacheError, MissingError, UsageError
from latentcache.hashing import ID, digest
from latentcache.stream.order.mix import Mix
from latentcache.stream.order.schedule import PackPosition, Position

logger = logging.getLogger(__name__)

VERSION = 1
_MAX_LANES = 1 << 31
_NEW_MIX = "new_mix='restart' or 'continue' to go on with the new ones"

_SKIPPED = "Snapshot %d of %s is gone, so the rest of its epoch is skipped."


class Pin(NamedTuple):
    """The snapshot that one of a stream's caches was on."""

    number: int
    checksum: str  # of its shards
    lineage: str


class State(NamedTuple):
    """What `state_dict` saves: a position, and enough to tell whether a stream has the same epoch."""

    position: Position
    just_finished: bool  # saved during the last step of the epoch before `position`
    seed: int
    shuffle: bool
    pins: list[Pin]
    selection: str  # the mix's fingerprint
    matches: str  # the fingerprint of a filter's matches; empty if it left nothing out

    def to_json(self, *, packed: bool) -> dict[str, object]:
        """Return the state as plain JSON. Only a stream of packs has the key `packs`."""
        of_packs: dict[str, object] = {}
        if packed:
            packs = self.position.packs
            of_packs["packs"] = [*packs.limits, packs.taken, *packs.origin] if packs else []
        return of_packs | {
            "version": VERSION,
            "epoch": self.position.epoch,
            "step": self.position.step,
            "cursors": list(self.position.cursors),
            "lanes": list(self.position.lanes),
            "bucket": self.position.bucket,
            "run_left": self.position.run_left,
            "just_finished": self.just_finished,
            "seed": self.seed,
            "shuffle": self.shuffle,
            "snapshots": [pin.number for pin in self.pins],
            "checksums": [pin.checksum for pin in self.pins],
            "lineages": [pin.lineage for pin in self.pins],
            "selection": f"{self.selection}-{self.matches}" if self.matches else self.selection,
        }

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "State":
        try:
            version = value["version"]
            if version == VERSION:
                return cls._parse(value)
        except (LookupError, TypeError, ValueError):
            raise _invalid() from None
        raise UsageError(f"This state has version {version!r}, not {VERSION}. Upgrade latentcache.")

    @classmethod
    def _parse(cls, value: Mapping[str, Any]) -> "State":
        position = Position(
            epoch=_count(value["epoch"]),
            step=_count(value["step"]),
            cursors=tuple(map(_count, value["cursors"])),
            lanes=tuple(map(_count, value["lanes"])),
            bucket=_count(value["bucket"]),
            run_left=_count(value["run_left"]),
            packs=_parse_packs(value["packs"]) if value.get("packs") else None,
        )
        pins = zip(value["snapshots"], value["checksums"], value["lineages"], strict=True)
        selection, _, matches = str(value["selection"]).partition("-")
        return cls(
            position=position,
            just_finished=bool(value["just_finished"]),
            seed=_count(value["seed"]),
            shuffle=bool(value["shuffle"]),
            pins=[Pin(_count(number), str(checksum), str(lineage)) for number, checksum, lineage in pins],
            selection=selection,
            matches=matches,
        )

    def has_other_matches(self, mix: Mix) -> bool:
        """Return whether an epoch is under way whose filter kept other samples."""
        return bool(self.position.step) and self.matches != mix.matches_fingerprint

    def has_other_mix(self, mix: Mix) -> bool:
        """Return whether an epoch is under way that was made of other samples."""
        return self.has_other_matches(mix) or (bool(self.position.step) and self.selection != mix.fingerprint)

    def check(self, mix: Mix) -> None:
        """Raise unless the position is one in an epoch of these samples."""
        _, step, cursors, lanes, bucket, run_left, packs = self.position
        if not step:
            if cursors or lanes or bucket or run_left or packs:
                raise _invalid()
            return
        if self.has_other_matches(mix):
            raise UsageError(self._explain_other_matches(mix))
        if self.selection != mix.fingerprint:
            raise UsageError(
                "This state was saved in the middle of an epoch with other subsets, repeats or weights. "
                f"Pass the same ones, or {_NEW_MIX}."
            )
        if not (
            len(cursors) == len(lanes) == len(mix.buckets)
            and bucket < len(cursors) + bool(run_left)
            and (packs is None or (len(packs.origin) == len(cursors) and all(map(le, packs.origin, cursors))))
            and all(cursor <= total for cursor, total in zip(cursors, mix.totals.tolist(), strict=True))
            and all(0 < count < _MAX_LANES for count in lanes)
        ):
            raise _invalid()

    def refuse_mix(self, error: UsageError) -> UsageError:
        """Return the error for options that select nothing in the older snapshots of the epoch."""
        return self._refuse(error, f"Pass the subsets and filter that it had, or {_NEW_MIX}.")

    def refuse_batches(self, error: UsageError) -> UsageError:
        """Return the error for older snapshots that lack a column or a field that batches are to hold."""
        following = f"set_epoch({self.position.epoch + 1})"
        return self._refuse(error, f"Finish the epoch without that, or call {following} in place of loading the state.")

    def _refuse(self, error: UsageError, remedy: str) -> UsageError:
        """Replace an error's own remedy, which is for the newest snapshot."""
        numbers = " and ".join(str(pin.number) for pin in self.pins)
        return UsageError(
            f"This state was saved in the middle of an epoch of snapshot {numbers}, "
            f"which the options do not fit ({error.cause}). {remedy}"
        )

    def _explain_other_matches(self, mix: Mix) -> str:
        if not mix.matches:
            then, remedy = "a filter", "Pass the same where or selection"
        else:
            then, remedy = "other samples than the filter now selects", "Pass the same filter and subsets"
            pairs = zip(self.pins, mix.caches, strict=True)
            if moved := [str(pin.number) for pin, cache in pairs if pin.number != cache.snapshot.number]:
                remedy += f" (and if the fields have changed, open snapshot {' and '.join(moved)}"
                remedy += " or pass new_snapshot='next_epoch')"
        return f"This state was saved in the middle of an epoch with {then}. {remedy}, or {_NEW_MIX}."


def _parse_packs(values: list[object]) -> PackPosition:
    budget, most, patch, taken, *origin = map(_count, values)
    return PackPosition((budget, most, patch), tuple(origin), taken)


def _count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError
    return value


def _invalid() -> UsageError:
    return UsageError("This is not a stream's state. Pass what its state_dict() returned, unchanged.")


def pin_of(cache: Cache) -> Pin:
    return Pin(cache.snapshot.number, shards_checksum(cache), cache.snapshot.lineage)


def caches_for(saved: State, caches: Mapping[str, Cache], *, may_move: bool) -> dict[str, Cache] | None:
    """Return the open caches where they fit the state, and older snapshots where not.

    Return None if those are gone and the stream may move on.
    """
    if len(saved.pins) != len(caches):
        raise UsageError(f"This state is for {len(saved.pins)} caches, but the stream reads {len(caches)}.")
    found = {}
    for (label, cache), pin in zip(caches.items(), saved.pins, strict=True):
        found[label] = _cache_for(cache, pin, may_move=may_move, mid_epoch=bool(saved.position.step))
    present = {label: cache for label, cache in found.items() if cache is not None}
    return present if len(present) == len(caches) else None


def pinned_caches(saved: State, caches: Mapping[str, Cache]) -> dict[str, Cache] | None:
    """Return the very snapshots that a state names, with the fields that they had, or None if one is gone."""
    found = dict(caches)
    for (label, cache), pin in zip(caches.items(), saved.pins, strict=True):
        if pin.lineage == cache.snapshot.lineage and pin.number != cache.snapshot.number:
            try:
                found[label] = Cache(cache.storage, pin.number)
            except MissingError:
                logger.warning(_SKIPPED, pin.number, cache.storage.root)
                return None
            if not _is_named_by(pin.checksum, found[label]):  # a copy that has gone its own way since
                found[label] = cache
    return found


def _cache_for(cache: Cache, pin: Pin, *, may_move: bool, mid_epoch: bool) -> Cache | None:
    number, checksum, lineage = pin
    if _is_named_by(checksum, cache):
        return cache
    root = cache.storage.root
    foreign = LatentCacheError(f"This state is for snapshot {number} of another cache than {root}. Check the path.")
    if lineage != cache.snapshot.lineage or number == cache.snapshot.number:
        raise foreign
    if may_move and not mid_epoch:
        return cache
    moved = f"This state is for snapshot {number}, but the stream reads snapshot {cache.snapshot.number} of {root}."
    try:
        older = Cache(cache.storage, number)
    except MissingError:
        if not may_move:
            remedy = "Pass new_snapshot='next_epoch' to begin the next epoch at once."
            raise LatentCacheError(f"{moved} Snapshot {number} is gone. {remedy}") from None
        logger.warning(_SKIPPED, number, root)
        return None
    if not _is_named_by(checksum, older):
        raise foreign
    if shards_checksum(older) == shards_checksum(cache):
        return cache
    if not may_move:
        raise LatentCacheError(
            f"{moved} Open snapshot {number} to stay on it, "
            "or pass new_snapshot='next_epoch' to move once its epoch ends."
        )
    return older


def _is_named_by(checksum: str, cache: Cache) -> bool:
    """Tell whether a saved checksum is this snapshot's."""
    return checksum == shards_checksum(cache) or checksum in _older_checksums(cache)


def shards_checksum(cache: Cache, reserved: np.ndarray | None = None) -> str:
    """Hash a snapshot's shards and their repeats, leaving out its fields and columns.

    Saved states hold it, so what goes into it must never change. That includes an id of zeros for each shard.
    """
    shards = cache.shards
    roles = np.array([(subset.repeats, subset.validation) for subset in cache.snapshot.subsets], "<i8")
    reserved = np.zeros(len(shards), ID) if reserved is None else reserved
    columns = (shards["hash"], reserved, shards["subset"].astype("<i8"), roles)
    return digest(b"".join(column.tobytes() for column in columns)).hex()


# The stream knows of earlier releases' states only through the two functions below.


def _older_checksums(cache: Cache) -> list[str]:
    """Return what earlier releases saved for a snapshot: its header's checksum, then one with the column `text`."""
    text = cache.snapshot.column("text")
    with_text = [shards_checksum(cache, cache.column_tables[text]["hash"])] if text else []
    return [cache.snapshot.checksum, *with_text]


def mix_as_begun(saved: State, mix: Mix, with_held_out: Callable[[], Mix]) -> Mix:
    """Return the samples that a saved epoch began with. Release 0.1 kept the files that another cache holds out."""
    if len(mix.caches) == 1 or not saved.has_other_matches(mix):
        return mix
    older = with_held_out()
    return mix if saved.has_other_matches(older) else older
